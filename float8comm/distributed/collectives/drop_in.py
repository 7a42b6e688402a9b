"""The collectives of ``torch.distributed``, with a ``format``.

Each has PyTorch's arguments and in-place results. With ``PerGroup``, a rank's part counts as flat.
A ``format`` of ``None`` calls PyTorch's own function.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from float8comm.distributed.collectives import forms
from float8comm.distributed.collectives.arguments import DEFAULT_FORMAT
from float8comm.distributed.collectives.routing import route
from float8comm.format import WireFormat

Group = dist.ProcessGroup | None
_SUM = dist.ReduceOp.SUM


def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Gives every rank every rank's input, rounded once, its own included.

    Args:
        output_tensor: the inputs, joined or stacked along dimension 0.
        input_tensor: this rank's part.
        group: the default group if ``None``.
        async_op: return a ``Work`` instead of waiting.
        format: the same on every rank; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the shapes, dtypes or devices do not fit; or, on gloo, the ranks' sizes differ.
    """
    return route(forms.AllGather, group, async_op, format, output_tensor, input_tensor)


def all_gather(
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Gathers as ``all_gather_into_tensor`` does, into one tensor for each rank.

    Args:
        tensor_list: the outputs.
        tensor: this rank's part.
        group: the default group if ``None``.
        async_op: return a ``Work`` instead of waiting.
        format: the same on every rank; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the shapes, dtypes or devices do not fit; or, on gloo, the ranks' sizes differ.
    """
    return route(forms.AllGatherList, group, async_op, format, tensor_list, tensor)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Any = _SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Gives rank i the fp32 sum of all ranks' i-th parts.

    Args:
        output: this rank's part of the sum.
        input: a part for each rank, joined or stacked along dimension 0.
        op: SUM, AVG or PREMUL_SUM.
        group: the default group if ``None``.
        async_op: return a ``Work`` instead of waiting.
        format: the same on every rank; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the op, shapes, dtypes or devices do not fit; or, on gloo, the ranks' sizes
            differ.
    """
    return route(forms.ReduceScatter, group, async_op, format, output, input, op=op)


def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: Any = _SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Reduces as ``reduce_scatter_tensor`` does, from one tensor for each rank.

    Args:
        output: this rank's part of the sum.
        input_list: a part for each rank.
        op: SUM, AVG or PREMUL_SUM.
        group: the default group if ``None``.
        async_op: return a ``Work`` instead of waiting.
        format: the same on every rank; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the op, shapes, dtypes or devices do not fit; or, on gloo, the ranks' sizes
            differ.
    """
    return route(forms.ReduceScatterList, group, async_op, format, output, input_list, op=op)


def all_reduce(
    tensor: Tensor,
    op: Any = _SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Gives every rank the same bits: an fp32 sum of rounded terms, rounded at most once more.

    Args:
        tensor: this rank's term, and then the sum.
        op: SUM, AVG or PREMUL_SUM.
        group: the default group if ``None``.
        async_op: return a ``Work`` instead of waiting.
        format: the same on every rank; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the op is another; or, on gloo, the ranks' sizes differ.
    """
    return route(forms.AllReduce, group, async_op, format, tensor, op=op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Gives rank i each rank's i-th run of rows. The run that stays is rounded too.

    Args:
        output: the runs that arrive, in rank order.
        input: a run for each rank.
        output_split_sizes: the rows from each rank; even if ``None``.
        input_split_sizes: the rows to each rank; even if ``None``.
        group: the default group if ``None``.
        async_op: return a ``Work`` instead of waiting.
        format: the same on every rank; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the splits, shapes, dtypes or devices do not fit; or, on gloo, the ranks' sizes
            differ.
    """
    return route(
        forms.AllToAll,
        group,
        async_op,
        format,
        output,
        input,
        output_split_sizes,
        input_split_sizes,
    )


def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Exchanges as ``all_to_all_single`` does, with one tensor of any shape for each rank.

    Args:
        output_tensor_list: a tensor from each rank.
        input_tensor_list: a tensor for each rank.
        group: the default group if ``None``.
        async_op: return a ``Work`` instead of waiting.
        format: the same on every rank; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the lists, dtypes or devices do not fit; or, on gloo, the ranks' sizes differ.
    """
    return route(forms.AllToAllList, group, async_op, format, output_tensor_list, input_tensor_list)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Gives every rank the source's tensor rounded once. The source gets that too, in place.

    Args:
        tensor: sent by the source, and overwritten on every rank.
        src: the source's global rank.
        group_src: or else its rank in the group.
        group: the default group if ``None``.
        async_op: return a ``Work`` instead of waiting.
        format: the same on every rank; ``None`` for no compression.

    Raises:
        TypeError: a tensor is not a plain, dense fp32, bf16 or fp16 one.
        ValueError: the source is not given once, or is not in the group; or, on gloo, the ranks'
            sizes differ.
    """
    return route(forms.Broadcast, group, async_op, format, tensor, src=src, group_src=group_src)
