"""The collectives of ``torch.distributed``, with a ``format``.

Each has PyTorch's arguments and in-place results. With ``PerGroup``, a rank's part counts as flat.
A ``format`` of ``None`` calls PyTorch's own function.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchao.quantization import PerRow

from float8comm import _compat
from float8comm.codec.segment import Segment
from float8comm.distributed import algorithms
from float8comm.distributed.algorithms import Runs
from float8comm.distributed.collectives import traced
from float8comm.distributed.collectives.arguments import (
    DEFAULT_FORMAT,
    group_rank,
    member_group,
    plain,
    reduction_factor,
    split_sizes,
)
from float8comm.distributed.transport.agreement import check_same, check_splits, is_debugging
from float8comm.distributed.transport.launch import Call, launch
from float8comm.format import WireFormat, check_format
from float8comm.tracking import TrafficMeter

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
    """Every rank gets every rank's input, rounded once, its own included."""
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
    if format is None:
        _count("all_gather", input_tensor.nbytes * (group.size() - 1))
        return _compat.all_gather_single(output_tensor, input_tensor, group, async_op)
    own, out = plain("input_tensor", input_tensor), plain("output_tensor", output_tensor)
    _check_whole("output_tensor", out, own, group.size())
    return _all_gather([out], own, group, async_op, format)


def all_gather(
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """As ``all_gather_into_tensor``, into one tensor for each rank, all of the input's shape."""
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
    if format is None:
        _count("all_gather", tensor.nbytes * (group.size() - 1))
        return dist.all_gather(tensor_list, tensor, group, async_op)
    own = plain("tensor", tensor)
    outputs = _one_for_each_rank("tensor_list", tensor_list, group.size(), own)
    return _all_gather(outputs, own, group, async_op, format)


def _all_gather(
    outputs: list[Tensor], own: Tensor, group: dist.ProcessGroup, async_op: bool, format: WireFormat
) -> dist.Work | None:
    segments = _segments(own.shape, format, own.dtype, own.device)

    def run(call: Call, values: Tensor, out: Tensor) -> None:
        algorithms.all_gather(call, segments, values, out.view(call.size, segments[0].numel))

    return _launch("all_gather", group, run, [own], outputs, async_op)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Any = _SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Rank i gets the fp32 sum of all ranks' i-th parts. ``op`` is SUM, AVG or PREMUL_SUM."""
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
    if format is None:
        _count("reduce_scatter", output.nbytes * (group.size() - 1))
        return _compat.reduce_scatter_single(output, input, op, group, async_op)
    parts, out = plain("input", input), plain("output", output)
    _check_whole("input", parts, out, group.size())
    return _reduce_scatter(out, [parts], op, group, async_op, format)


def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: Any = _SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """As ``reduce_scatter_tensor``, from one tensor for each rank, all of the output's shape."""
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
    if format is None:
        _count("reduce_scatter", output.nbytes * (group.size() - 1))
        return dist.reduce_scatter(output, input_list, op, group, async_op)
    out = plain("output", output)
    inputs = _one_for_each_rank("input_list", input_list, group.size(), out)
    return _reduce_scatter(out, inputs, op, group, async_op, format)


def _reduce_scatter(
    output: Tensor,
    inputs: list[Tensor],
    op: Any,
    group: dist.ProcessGroup,
    async_op: bool,
    format: WireFormat,
) -> dist.Work | None:
    segments = _segments(output.shape, format, output.dtype, output.device)
    weight, factor = _weight_and_factor(op, group.size())

    def run(call: Call, values: Tensor, out: Tensor) -> None:
        values = values if weight is None else _weighted(call, values, weight)
        parts = values.view(call.size, segments[0].numel)
        algorithms.reduce_scatter(call, segments, parts, out, factor)

    return _launch("reduce_scatter", group, run, inputs, [output], async_op)


def all_reduce(
    tensor: Tensor,
    op: Any = _SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Every rank gets the same bits: an fp32 sum of rounded terms, rounded at most once more."""
    if is_dynamo_compiling():
        if not traced.fits_in_graph(group, async_op, op):
            return traced.outside_graph(all_reduce, tensor, op, group, async_op, format=format)
        traced.run("all_reduce", [tensor], tensor, traced.op_name(op), group=group, format=format)
        return None
    group = _member_of(group, "all_reduce", format, tensor, op=op)
    if group is None:
        return None
    if format is None:
        _count("all_reduce", 2 * tensor.nbytes * (group.size() - 1) // group.size())
        return dist.all_reduce(tensor, op, group, async_op)
    return all_reduce_into(plain("tensor", tensor), None, op, group, async_op, format)


def all_reduce_into(
    out: Tensor,
    x: Tensor | None,
    op: Any,
    group: dist.ProcessGroup,
    async_op: bool,
    format: WireFormat,
) -> dist.Work | None:
    """Of ``x``, or else of ``out`` in place."""
    segments = _segments(out.shape, format, out.dtype, out.device)
    weight, factor = (None, 1.0) if op is _SUM else _weight_and_factor(op, group.size())

    def run(call: Call, values: Tensor, sums: Tensor) -> None:
        terms = values if weight is None else _weighted(call, values, weight)
        algorithms.all_reduce(call, segments, terms, sums, factor, is_one_tensor=True)

    return _launch("all_reduce", group, run, None if x is None else [x], [out], async_op)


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
    """Rank i gets each rank's i-th run of rows. The run that stays is rounded too."""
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
    if format is None:
        _count("all_to_all", input.nbytes - input[: sent[rank]].nbytes)
        return dist.all_to_all_single(output, input, received, sent, group, async_op)
    values, out = plain("input", input), plain("output", output)
    row = values.shape[1:]
    if out.shape[1:] != row:
        raise ValueError(
            f"output {tuple(out.shape)} and input {tuple(values.shape)} must have the same shape "
            "after dimension 0"
        )
    if is_debugging():
        check_splits(group, *([n * row.numel() for n in side] for side in (sent, received)))
    _check_own_run(rank, (sent[rank], *row), (received[rank], *row))
    form = row.numel(), row[-1] if row else 0
    if input_split_sizes is None and output_split_sizes is None:
        runs = Runs(sent[0], *form), Runs(received[0], *form)
    else:
        runs = Runs(tuple(sent), *form), Runs(tuple(received), *form)
    return _all_to_all([out], [values], *runs, group, async_op, format)


@torch.compiler.disable
def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """As ``all_to_all_single``, with one tensor of any shape for each rank."""
    group = _member_of(group, "all_to_all", format, None, any_shape=True)
    if group is None:
        return None
    if format is None:
        staying = input_tensor_list[group.rank()].nbytes
        _count("all_to_all", sum(tensor.nbytes for tensor in input_tensor_list) - staying)
        return dist.all_to_all(output_tensor_list, input_tensor_list, group, async_op)
    inputs = _one_for_each_rank("input_tensor_list", input_tensor_list, group.size())
    outputs = _one_for_each_rank("output_tensor_list", output_tensor_list, group.size())
    sent, received = (
        Runs(tuple(t.numel() for t in side), 1, tuple(t.size(-1) if t.ndim else 1 for t in side))
        for side in (inputs, outputs)
    )
    if is_debugging():
        check_splits(group, sent.rows, received.rows)
    rank, by_rows = group.rank(), isinstance(format.granularity, PerRow)
    staying, arriving = inputs[rank].shape, outputs[rank].shape
    if staying.numel() != arriving.numel() or (by_rows and staying[-1:] != arriving[-1:]):
        _check_own_run(rank, tuple(staying), tuple(arriving))
    return _all_to_all(outputs, inputs, sent, received, group, async_op, format)


def _check_own_run(rank: int, sent: tuple[int, ...], received: tuple[int, ...]) -> None:
    if sent != received and (0 not in sent or 0 not in received):
        raise ValueError(
            f"rank {rank} sends itself {sent} but expects {received} from itself; "
            "make the two splits agree"
        )


def _all_to_all(
    outputs: list[Tensor],
    inputs: list[Tensor],
    sent: Runs,
    received: Runs,
    group: dist.ProcessGroup,
    async_op: bool,
    format: WireFormat,
) -> dist.Work | None:
    def run(call: Call, values: Tensor, out: Tensor) -> None:
        algorithms.all_to_all(call, format, sent, values, received, out)

    return _launch("all_to_all", group, run, inputs, outputs, async_op)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    format: WireFormat | None = DEFAULT_FORMAT,
) -> dist.Work | None:
    """Every rank gets the source's tensor rounded once. So does the source, in place."""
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
    if format is None:
        _count("broadcast", tensor.nbytes * (group.rank() == root and group.size() > 1))
        return dist.broadcast(tensor, group=group, async_op=async_op, group_src=root)
    tensor = plain("tensor", tensor)
    segments = _segments(tensor.shape, format, tensor.dtype, tensor.device)

    def run(call: Call, values: Tensor, _: Tensor) -> None:
        algorithms.broadcast(call, segments, values, root)

    return _launch("broadcast", group, run, None, [tensor], async_op)


def _member_of(
    group: Group, call: str, format: object, part: Any, *, any_shape: bool = False, **facts: Any
) -> Group:
    """The group, if this rank is in it. When debugging, compares the call with the others'."""
    check_format("format", format)
    group = member_group(group)
    if group is not None and is_debugging():
        facts = {"the call": call, "format": format, "dtype": getattr(part, "dtype", None)} | facts
        facts |= {"op": _op_name(facts["op"])} if "op" in facts else {}
        facts["shape"] = None if any_shape else tuple(getattr(part, "shape", ()))
        check_same(group, "call", facts)
    return group


@lru_cache(maxsize=256)
def _segments(
    shape: torch.Size, format: WireFormat, dtype: torch.dtype, device: torch.device
) -> tuple[Segment]:
    return (Segment.of(shape, format, dtype, device),)


def _count(operation: str, nbytes: int) -> None:
    TrafficMeter(operation).add(nbytes, 1.0)


def _launch(
    operation: str,
    group: dist.ProcessGroup,
    run: Callable[[Call, Tensor, Tensor], None],
    inputs: list[Tensor] | None,
    outputs: list[Tensor],
    async_op: bool,
) -> dist.Work | None:
    """Calls ``run`` with its input and its output as single rows. With no ``inputs``, they are one tensor."""
    first = outputs[0]
    for tensor in (*(inputs or ()), *outputs):
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise ValueError(
                f"{operation} needs one dtype and device, but got {tensor.dtype} on "
                f"{tensor.device} and {first.dtype} on {first.device}"
            )
    is_direct = len(outputs) == 1 and first.is_contiguous()
    if not is_direct and any(0 in out.stride() and not out.is_contiguous() for out in outputs):
        raise ValueError(f"{operation} cannot write to an expanded tensor; clone it first")

    def staged(call: Call) -> None:
        values = _flat(outputs if inputs is None else inputs)
        if inputs is None:
            out = values
        else:
            out = (
                first.view(1, -1)
                if is_direct
                else first.new_empty(1, sum(map(torch.numel, outputs)))
            )
        run(call, values, out)
        if not is_direct:
            pieces = zip(out[0].split([t.numel() for t in outputs]), outputs, strict=True)
            _compat.foreach_copy(outputs, [piece.view(t.shape) for piece, t in pieces])

    return launch(operation, group, staged, inputs or [], outputs, async_op)


def _flat(tensors: list[Tensor]) -> Tensor:
    first, *others = tensors
    if not others:
        return first.contiguous().view(1, -1)
    return torch.cat([tensor.reshape(1, -1) for tensor in tensors], 1)


def _weight_and_factor(op: Any, ranks: int) -> tuple[Any, float]:
    """What this rank's input is multiplied by, and what every term is."""
    if (name := _op_name(op)) != "premul_sum":
        return None, reduction_factor(name, ranks)
    if not isinstance(op, dist.ReduceOp):
        raise ValueError("PREMUL_SUM needs a factor; pass ReduceOp.PREMUL_SUM(factor)")
    return _compat.premultiplier(op), 1.0  # each rank may have its own


def _weighted(call: Call, values: Tensor, weight: Any) -> Tensor:
    if values.dtype != torch.float16:
        return (values * weight).to(values.dtype)
    call.meter.input_ratio = 0.5
    return values.float() * weight  # a term may overflow fp16 where the sum does not


def _check_whole(name: str, whole: Tensor, part: Tensor, ranks: int) -> None:
    joined = (ranks * math.prod(part.shape[:1]), *part.shape[1:])
    is_flat = whole.ndim == 1 or part.ndim == 1
    if whole.shape not in (joined, (ranks, *part.shape)) and not (
        is_flat and whole.numel() == ranks * part.numel()
    ):
        raise ValueError(
            f"{name} has shape {tuple(whole.shape)}, but {ranks} parts of shape "
            f"{tuple(part.shape)} make {joined}, or {(ranks, *part.shape)} if stacked"
        )


def _one_for_each_rank(
    name: str, tensors: Sequence[Tensor], ranks: int, like: Tensor | None = None
) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, got {type(tensors).__name__}")
    if len(tensors) != ranks:
        raise ValueError(f"{name} has {len(tensors)} tensors, but the group has {ranks} ranks")
    checked = [plain(f"{name}[{index}]", tensor) for index, tensor in enumerate(tensors)]
    if like is not None and any(tensor.shape != like.shape for tensor in checked):
        raise ValueError(
            f"every tensor in {name} must have shape {tuple(like.shape)}, "
            f"got {[tuple(tensor.shape) for tensor in checked]}; pad them to one shape"
        )
    return checked
