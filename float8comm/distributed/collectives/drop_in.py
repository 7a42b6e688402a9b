"""The collectives of ``torch.distributed``, with a ``format``.

Each has PyTorch's arguments and in-place results. With ``PerGroup``, a rank's part counts as flat.
A ``format`` of ``None`` calls PyTorch's own function.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from float8comm import _compat, hardware, switch
from float8comm.distributed.collectives.arguments import (
    DEFAULT_FORMAT,
    check_whole,
    compressible,
    group_rank,
    member_group,
    one_for_each_rank,
)
from float8comm.distributed.collectives.request import Request, prepare
from float8comm.distributed.transport.agreement import check_same, check_splits, is_debugging
from float8comm.distributed.transport.launch import launch, sending_exact
from float8comm.format import WireFormat, check_format, name_of, narrows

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
    return run(Request("all_gather", [output_tensor], [input_tensor], group, async_op, format))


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
    return run(
        Request("all_gather", tensor_list, [tensor], group, async_op, format, is_listed=True)
    )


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
    return run(Request("reduce_scatter", [output], [input], group, async_op, format, op=op))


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
    tensors = [output], input_list
    return run(Request("reduce_scatter", *tensors, group, async_op, format, is_listed=True, op=op))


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
    tensors = [tensor]
    return run(Request("all_reduce", tensors, tensors, group, async_op, format, op=op))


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
    request = Request("all_to_all", [output], [input], group, async_op, format)
    request.output_splits = () if output_split_sizes is None else list(output_split_sizes)
    request.input_splits = () if input_split_sizes is None else list(input_split_sizes)
    return run(request)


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
    tensors = output_tensor_list, input_tensor_list
    return run(Request("all_to_all", *tensors, group, async_op, format, is_listed=True))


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
    tensors = [tensor]
    request = Request("broadcast", tensors, tensors, group, async_op, format)
    request.src, request.group_src = src, group_src
    return run(request)


all_gather_single = all_gather_into_tensor
reduce_scatter_single = reduce_scatter_tensor


@_compat.compiled_only_inline
def run(request: Request) -> dist.Work | None:
    """Traces a call, hands it to PyTorch, or checks it and sends it compressed."""
    check_format("format", request.format)
    if is_dynamo_compiling():
        if not _fits_in_graph(request):
            return _run_outside_graph(request)
        _trace(request)
        return None
    if _compat.is_torchft(wrapper := request.group):
        return _compat.call_inner_group(
            wrapper, lambda inner: run(replace(request, group=inner)), request.async_op
        )
    if (group := member_group(request.group)) is None:
        return None
    request.group = group
    if is_checked_across_ranks := is_debugging():
        check_same(group, "call", _facts(request))
    if request.kind == "broadcast":
        request.group_src = group_rank("src", group, request.src, request.group_src)
    dtype = getattr(request.inputs[0], "dtype", None) if request.inputs else None
    if not narrows(request.format, dtype) or switch.state.is_off:
        with sending_exact(request.kind, group, request.device, *request.exact_transfer()):
            return _run_exact(request)
    request.outputs, request.inputs = outputs, inputs = _checked_tensors(request)
    if is_checked_across_ranks and request.kind == "all_to_all":
        _compare_splits(request)
    return launch(request.kind, group, prepare(request), inputs, outputs, request.async_op)


def _run_exact(request: Request) -> dist.Work | None:
    outputs, inputs, op = request.outputs, request.inputs, request.op
    group, async_op = request.group, request.async_op
    match request.kind, request.is_listed:
        case "all_gather", False:
            return _compat.all_gather_single(outputs[0], inputs[0], group, async_op)
        case "all_gather", True:
            return dist.all_gather(outputs, inputs[0], group, async_op)
        case "reduce_scatter", False:
            return _compat.reduce_scatter_single(outputs[0], inputs[0], op, group, async_op)
        case "reduce_scatter", True:
            return dist.reduce_scatter(outputs[0], inputs, op, group, async_op)
        case "all_to_all", False:
            sent, received = request.splits(group.size())
            return dist.all_to_all_single(outputs[0], inputs[0], received, sent, group, async_op)
        case "all_to_all", True:
            return dist.all_to_all(outputs, inputs, group, async_op)
        case "all_reduce", _:
            tensor = outputs[0] if inputs is outputs else outputs[0].copy_(inputs[0])
            return dist.all_reduce(tensor, op, group, async_op)
    return dist.broadcast(outputs[0], None, group, async_op, request.group_src)


def _checked_tensors(request: Request) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the outputs and the inputs, detached. An error names the public argument."""
    outputs, inputs, ranks = request.outputs, request.inputs, request.group.size()
    match request.kind, request.is_listed:
        case "all_gather", False:
            x = compressible("input_tensor", inputs[0])
            out = compressible("output_tensor", outputs[0])
            check_whole("output_tensor", out, x, ranks)
        case "all_gather", True:
            x = compressible("tensor", inputs[0])
            return one_for_each_rank("tensor_list", outputs, ranks, x), [x]
        case "reduce_scatter", False:
            x, out = compressible("input", inputs[0]), compressible("output", outputs[0])
            check_whole("input", x, out, ranks)
        case "reduce_scatter", True:
            out = compressible("output", outputs[0])
            return [out], one_for_each_rank("input_list", inputs, ranks, out)
        case "all_to_all", False:
            x, out = compressible("input", inputs[0]), compressible("output", outputs[0])
            if out.ndim and x.ndim and out.shape[1:] != x.shape[1:]:
                raise ValueError(
                    f"output {tuple(out.shape)} and input {tuple(x.shape)} must have the same "
                    "shape after dimension 0"
                )
        case "all_to_all", True:
            inputs = one_for_each_rank("input_tensor_list", inputs, ranks)
            return one_for_each_rank("output_tensor_list", outputs, ranks), inputs
        case _:
            checked = [compressible("tensor", inputs[0])]
            return checked if inputs is outputs else outputs, checked
    return [out], [x]


def _facts(request: Request) -> dict[str, object]:
    """Returns what ``FLOAT8COMM_DEBUG`` compares between ranks, before any other check."""
    part = None if request.is_listed and request.kind == "all_to_all" else request.part
    device = getattr(part, "device", hardware.likely_device())
    return {
        "the call": request.kind,
        "format": hardware.resolved(request.format, device),
        "dtype": getattr(part, "dtype", None),
        "op": _compat.reduce_op_name(request.op),
        "src": request.src,
        "group_src": request.group_src,
        "shape": None if request.kind == "all_to_all" else tuple(getattr(part, "shape", ())),
    }


def _compare_splits(request: Request) -> None:
    if request.is_listed:
        sizes = [[t.numel() for t in side] for side in (request.inputs, request.outputs)]
    else:
        row = request.inputs[0].shape[1:]
        sizes = [[n * row.numel() for n in side] for side in request.splits(request.group.size())]
        check_same(request.group, "rows", {"the shape after dimension 0": tuple(row)})
    check_splits(request.group, *sizes)


def _fits_in_graph(request: Request) -> bool:
    """Returns whether an operator can express the call. None can give a ``Work``, for example."""
    is_member = not isinstance(request.group, int)
    has_operator = not (request.kind == "all_to_all" and request.is_listed)
    is_linear = "reduce" not in request.kind or _op_name(request.op) in ("sum", "avg")
    return is_member and has_operator and is_linear and not request.async_op


_run_outside_graph = torch.compiler.disable(run)


def _trace(request: Request) -> None:
    """Puts an operator of ``operators.py`` in the graph, and a copy. Autograd sees neither."""
    group = _compat.group_name(dist.group.WORLD if request.group is None else request.group)
    outputs, x, ranks = request.outputs, request.inputs[0], _compat.group_size(group)
    options: tuple[Any, ...]
    if request.kind == "all_gather":
        x, options = x[None], ()
    elif request.kind == "reduce_scatter":
        parts = torch.stack(request.inputs) if request.is_listed else x
        x, options = parts.reshape(ranks, *outputs[0].shape), (_op_name(request.op),)
    elif request.kind == "all_reduce":
        options = (_op_name(request.op),)
    elif request.kind == "all_to_all":
        sent, received = request.splits(ranks)
        options = received, sent
    else:
        options = (_root(group, request.src, request.group_src),)
    result = _operator(request.kind, x.detach(), *options, group, name_of(request.format))
    pieces = result.view(len(outputs), result.numel() // len(outputs))
    for out, piece in zip(outputs, pieces, strict=True):
        out.detach().copy_(piece.view(out.shape))


def _op_name(op: Any) -> str:
    """Returns an op's name, since not every Dynamo compares ops, or recompiles for another."""
    return getattr(op, "name", "").lower()


@torch.compiler.assume_constant_result
def _root(group: str, src: int | None, group_src: int | None) -> int:
    return group_rank("src", _compat.group_named(group), src, group_src)


@torch.compiler.allow_in_graph
def _operator(name: str, x: Tensor, *args: Any) -> Tensor:
    return _compat.call_once(getattr(torch.ops.float8comm, name), _compat.awaited(x), *args)
