"""The collectives of ``torch.distributed``, with a ``format``.

Each has PyTorch's arguments and in-place results. With ``PerGroup``, a rank's part counts as flat.
A ``format`` of ``None`` calls PyTorch's own function.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchao.quantization import PerRow

from float8comm import _compat, switch
from float8comm.distributed.algorithms import Runs
from float8comm.distributed.collectives import staging, traced
from float8comm.distributed.collectives.arguments import (
    DEFAULT_FORMAT,
    check_own_run,
    check_whole,
    compressible,
    group_rank,
    member_group,
    one_for_each_rank,
    split_sizes,
)
from float8comm.distributed.transport.agreement import check_same, check_splits, is_debugging
from float8comm.distributed.transport.own_calls import sending_exact
from float8comm.format import WireFormat, check_format
from float8comm.tracking import all_reduce_bytes

Group = dist.ProcessGroup | None
_SUM = dist.ReduceOp.SUM
_op_name = _compat.reduce_op_name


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
    if is_dynamo_compiling():
        if not traced.fits_in_graph(group, async_op):
            return traced.outside_graph(
                all_gather_into_tensor, output_tensor, input_tensor, group, async_op, format=format
            )
        traced.run("all_gather", [output_tensor], input_tensor[None], group=group, format=format)
        return None
    group = _member_of(group, "all_gather", format, input_tensor)
    if group is None:
        return None
    if format is None or switch.state.is_off:
        with sending_exact("all_gather", input_tensor.nbytes * (group.size() - 1)):
            return _compat.all_gather_single(output_tensor, input_tensor, group, async_op)
    own, out = (
        compressible("input_tensor", input_tensor),
        compressible("output_tensor", output_tensor),
    )
    check_whole("output_tensor", out, own, group.size())
    return staging.all_gather([out], own, group, async_op, format)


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
    if is_dynamo_compiling():
        if not traced.fits_in_graph(group, async_op):
            return traced.outside_graph(
                all_gather, tensor_list, tensor, group, async_op, format=format
            )
        traced.run("all_gather", tensor_list, tensor[None], group=group, format=format)
        return None
    group = _member_of(group, "all_gather", format, tensor)
    if group is None:
        return None
    if format is None or switch.state.is_off:
        with sending_exact("all_gather", tensor.nbytes * (group.size() - 1)):
            return dist.all_gather(tensor_list, tensor, group, async_op)
    own = compressible("tensor", tensor)
    outputs = one_for_each_rank("tensor_list", tensor_list, group.size(), own)
    return staging.all_gather(outputs, own, group, async_op, format)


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
    if is_dynamo_compiling():
        if not traced.fits_in_graph(group, async_op, op):
            return traced.outside_graph(
                reduce_scatter_tensor, output, input, op, group, async_op, format=format
            )
        parts = input.reshape(_compat.group_size(traced.group_name(group)), *output.shape)
        traced.run(
            "reduce_scatter", [output], parts, traced.op_name(op), group=group, format=format
        )
        return None
    group = _member_of(group, "reduce_scatter", format, output, op=op)
    if group is None:
        return None
    if format is None or switch.state.is_off:
        with sending_exact("reduce_scatter", output.nbytes * (group.size() - 1)):
            return _compat.reduce_scatter_single(output, input, op, group, async_op)
    parts, out = compressible("input", input), compressible("output", output)
    check_whole("input", parts, out, group.size())
    return staging.reduce_scatter(out, [parts], op, group, async_op, format)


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
    if is_dynamo_compiling():
        if not traced.fits_in_graph(group, async_op, op):
            return traced.outside_graph(
                reduce_scatter, output, input_list, op, group, async_op, format=format
            )
        parts = torch.stack(input_list)
        traced.run(
            "reduce_scatter", [output], parts, traced.op_name(op), group=group, format=format
        )
        return None
    group = _member_of(group, "reduce_scatter", format, output, op=op)
    if group is None:
        return None
    if format is None or switch.state.is_off:
        with sending_exact("reduce_scatter", output.nbytes * (group.size() - 1)):
            return dist.reduce_scatter(output, input_list, op, group, async_op)
    out = compressible("output", output)
    inputs = one_for_each_rank("input_list", input_list, group.size(), out)
    return staging.reduce_scatter(out, inputs, op, group, async_op, format)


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
    if is_dynamo_compiling():
        if not traced.fits_in_graph(group, async_op, op):
            return traced.outside_graph(all_reduce, tensor, op, group, async_op, format=format)
        traced.run("all_reduce", [tensor], tensor, traced.op_name(op), group=group, format=format)
        return None
    group = _member_of(group, "all_reduce", format, tensor, op=op)
    if group is None:
        return None
    if format is None or switch.state.is_off:
        with sending_exact("all_reduce", all_reduce_bytes(tensor.nbytes, group.size())):
            return dist.all_reduce(tensor, op, group, async_op)
    return staging.all_reduce(compressible("tensor", tensor), None, op, group, async_op, format)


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
    if is_dynamo_compiling():
        if not traced.fits_in_graph(group, async_op):
            return traced.outside_graph(
                all_to_all_single,
                output,
                input,
                output_split_sizes,
                input_split_sizes,
                group,
                async_op,
                format=format,
            )
        ranks = _compat.group_size(traced.group_name(group))
        sent = split_sizes("input_split_sizes", input_split_sizes, input.shape, ranks)
        received = split_sizes("output_split_sizes", output_split_sizes, output.shape, ranks)
        traced.run("all_to_all", [output], input, received, sent, group=group, format=format)
        return None
    group = _member_of(group, "all_to_all", format, input, any_shape=True)
    if group is None:
        return None
    ranks, rank = group.size(), group.rank()
    sent = split_sizes("input_split_sizes", input_split_sizes, input.shape, ranks)
    received = split_sizes("output_split_sizes", output_split_sizes, output.shape, ranks)
    if format is None or switch.state.is_off:
        with sending_exact("all_to_all", input.nbytes - input[: sent[rank]].nbytes):
            return dist.all_to_all_single(output, input, received, sent, group, async_op)
    values, out = compressible("input", input), compressible("output", output)
    row = values.shape[1:]
    if out.shape[1:] != row:
        raise ValueError(
            f"output {tuple(out.shape)} and input {tuple(values.shape)} must have the same shape "
            "after dimension 0"
        )
    if is_debugging():
        check_same(group, "rows", {"the shape after dimension 0": tuple(row)})
        check_splits(group, *([n * row.numel() for n in side] for side in (sent, received)))
    check_own_run(rank, (sent[rank], *row), (received[rank], *row))
    form = row.numel(), row[-1] if row else 0
    if input_split_sizes is None and output_split_sizes is None:
        runs = Runs(sent[0], *form), Runs(received[0], *form)
    else:
        runs = Runs(tuple(sent), *form), Runs(tuple(received), *form)
    return staging.all_to_all([out], [values], *runs, group, async_op, format)


@torch.compiler.disable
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
    group = _member_of(group, "all_to_all", format, None, any_shape=True)
    if group is None:
        return None
    if format is None or switch.state.is_off:
        own = input_tensor_list[group.rank()].nbytes
        with sending_exact("all_to_all", sum(tensor.nbytes for tensor in input_tensor_list) - own):
            return dist.all_to_all(output_tensor_list, input_tensor_list, group, async_op)
    inputs = one_for_each_rank("input_tensor_list", input_tensor_list, group.size())
    outputs = one_for_each_rank("output_tensor_list", output_tensor_list, group.size())
    sent, received = (
        Runs(tuple(t.numel() for t in side), 1, tuple(t.size(-1) if t.ndim else 1 for t in side))
        for side in (inputs, outputs)
    )
    if is_debugging():
        check_splits(group, sent.rows, received.rows)
    rank, by_rows = group.rank(), isinstance(format.granularity, PerRow)
    staying, arriving = inputs[rank].shape, outputs[rank].shape
    if staying.numel() != arriving.numel() or (by_rows and staying[-1:] != arriving[-1:]):
        check_own_run(rank, tuple(staying), tuple(arriving))
    return staging.all_to_all(outputs, inputs, sent, received, group, async_op, format)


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
    if is_dynamo_compiling():
        if not traced.fits_in_graph(group, async_op):
            return traced.outside_graph(
                broadcast, tensor, src, group, async_op, group_src, format=format
            )
        root = traced.root(traced.group_name(group), src, group_src)
        traced.run("broadcast", [tensor], tensor, root, group=group, format=format)
        return None
    group = _member_of(group, "broadcast", format, tensor, src=(src, group_src))
    if group is None:
        return None
    root = group_rank("src", group, src, group_src)
    if format is None or switch.state.is_off:
        with sending_exact(
            "broadcast", tensor.nbytes * (group.rank() == root and group.size() > 1)
        ):
            return dist.broadcast(tensor, group=group, async_op=async_op, group_src=root)
    return staging.broadcast(compressible("tensor", tensor), root, group, async_op, format)


def _member_of(
    group: Group, call: str, format: object, part: Any, *, any_shape: bool = False, **facts: Any
) -> Group:
    """Returns the group, if this rank is in it.

    When debugging, it compares the call with the others'.
    """
    check_format("format", format)
    group = member_group(group)
    if group is not None and is_debugging():
        facts = {"the call": call, "format": format, "dtype": getattr(part, "dtype", None)} | facts
        facts |= {"op": _op_name(facts["op"])} if "op" in facts else {}
        facts["shape"] = None if any_shape else tuple(getattr(part, "shape", ()))
        check_same(group, "call", facts)
    return group
