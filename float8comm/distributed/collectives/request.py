"""The record of a collective, and the way from it to an algorithm.

The drop-in calls, the custom operators and the interception each make a ``Request``, and launch
what ``prepare`` returns for it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchao.quantization import PerRow

from float8comm import _compat
from float8comm.codec.segment import Segment
from float8comm.distributed import algorithms
from float8comm.distributed.algorithms import Runs
from float8comm.distributed.collectives.arguments import reduction_factor, split_sizes
from float8comm.distributed.transport.launch import Call
from float8comm.format import WireFormat
from float8comm.tracking import Destination, Route, Splits, all_reduce_bytes


@dataclass
class Request:
    """One call of a collective, on tensors of any shape and strides."""

    kind: str  # "all_gather", "reduce_scatter", "all_reduce", "all_to_all" or "broadcast"
    outputs: list[Tensor]
    inputs: list[Tensor]  # the very same list, if the call works in place
    group: Any
    async_op: bool
    format: WireFormat | None = None
    is_listed: bool = False  # whether a whole comes as one tensor for each rank
    op: Any = None  # of a reduction
    src: int | None = None
    group_src: int | None = None
    output_splits: Sequence[int] = ()  # even if empty
    input_splits: Sequence[int] = ()
    min_run_bytes: int = 0  # a smaller run of an all-to-all stays exact

    @property
    def part(self) -> Tensor:
        """One rank's share of the whole."""
        return self.inputs[0] if self.kind == "all_gather" else self.outputs[0]

    @property
    def is_even(self) -> bool:
        """Whether an all-to-all has the same size for every pair of ranks."""
        return not (self.is_listed or self.output_splits or self.input_splits)

    def splits(self, ranks: int) -> tuple[list[int], list[int]]:
        """Returns the rows that an all-to-all sends each rank, and those that it receives."""
        return (
            split_sizes("input_split_sizes", self.input_splits, self.inputs[0].shape, ranks),
            split_sizes("output_split_sizes", self.output_splits, self.outputs[0].shape, ranks),
        )

    @property
    def device(self) -> torch.device:
        tensors = self.inputs or self.outputs
        return tensors[0].device if tensors else torch.device("cpu")

    def exact_transfer(self) -> tuple[int, Destination]:
        """Returns the bytes that this rank sends if the call is not compressed, and where to."""
        if not self.inputs or self.inputs[0].layout != torch.strided or self.inputs[0].is_meta:
            return 0, Route.EVEN
        ranks, nbytes = self.group.size(), self.inputs[0].nbytes
        if self.kind == "all_reduce":
            return all_reduce_bytes(nbytes, ranks), Route.RING
        if self.kind == "all_gather":
            return nbytes * (ranks - 1), Route.RING
        rank = self.group.rank()
        if self.kind == "broadcast":
            return nbytes if ranks > 1 and rank == self.group_src else 0, Route.BROADCAST
        route = Route.EVEN if self.kind == "all_to_all" else Route.REDUCE_SCATTER
        if self.is_listed and len(self.inputs) == ranks:
            parts = [x.nbytes for x in self.inputs]
            return sum(parts) - parts[rank], Splits(parts, parts) if route is Route.EVEN else route
        if len(self.input_splits) == ranks and sum(rows := [*map(int, self.input_splits)]):
            return nbytes - nbytes * rows[rank] // sum(rows), Splits(rows, rows)
        return nbytes - nbytes // ranks, route


def prepare(request: Request) -> Callable[[Call], None]:
    """Returns the compressed collective, for ``launch``. What is malformed is refused here."""
    kind, outputs, inputs, format = request.kind, request.outputs, request.inputs, request.format
    assert format is not None
    is_direct = len(outputs) == 1 and outputs[0].is_contiguous()
    _check_tensors(request, is_direct)
    op = request.op if "reduce" in kind else dist.ReduceOp.SUM
    weight, factor = _weight_and_factor(op, request.group)
    if kind == "all_to_all":
        sent, received = _listed_runs(request, format) if request.is_listed else _runs(request)
    else:
        part = request.part
        segments = _segments(part.shape, format, part.dtype, part.device)

    def run(call: Call) -> None:
        if is_direct:
            out = outputs[0].view(1, -1)
        elif inputs is outputs:
            out = _flat(outputs)
        else:
            out = outputs[0].new_empty(1, sum(map(torch.numel, outputs)))
        values = out if inputs is outputs else _flat(inputs)
        if weight is not None:
            values = _weighted(call, values, weight)

        match kind:
            case "all_gather":
                algorithms.all_gather(call, segments, values, out.view(call.size, part.numel()))
            case "reduce_scatter":
                parts = values.view(call.size, part.numel())
                algorithms.reduce_scatter(call, segments, parts, out, factor)
            case "all_reduce":
                algorithms.all_reduce(call, segments, values, out, factor, is_one_tensor=True)
            case "all_to_all":
                min_bytes = request.min_run_bytes
                algorithms.all_to_all(call, format, sent, values, received, out, min_bytes)
            case "broadcast":
                assert request.group_src is not None
                algorithms.broadcast(call, segments, out, request.group_src)

        if not is_direct:
            pieces = zip(out[0].split([t.numel() for t in outputs]), outputs, strict=True)
            _compat.foreach_copy(outputs, [piece.view(t.shape) for piece, t in pieces])

    return run


def _check_tensors(request: Request, is_direct: bool) -> None:
    first = request.outputs[0]
    for tensor in (*request.inputs, *request.outputs):
        if tensor is not first and (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise ValueError(
                f"{request.kind} needs one dtype and device, but got {tensor.dtype} on "
                f"{tensor.device} and {first.dtype} on {first.device}"
            )
    if not is_direct and any(0 in t.stride() and not t.is_contiguous() for t in request.outputs):
        raise ValueError(f"{request.kind} cannot write to an expanded tensor; clone it first")


@lru_cache(maxsize=256)
def _segments(
    shape: torch.Size, format: WireFormat, dtype: torch.dtype, device: torch.device
) -> tuple[Segment]:
    return (Segment.of(shape, format, dtype, device),)


def _flat(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].contiguous().view(1, -1)
    return torch.cat([tensor.reshape(1, -1) for tensor in tensors], 1)


def _weight_and_factor(op: Any, group: dist.ProcessGroup) -> tuple[Any, float]:
    """Returns what this rank's input is multiplied by, and what every term is."""
    if op is dist.ReduceOp.SUM:
        return None, 1.0
    if (name := _compat.reduce_op_name(op)) != "premul_sum":
        return None, reduction_factor(name, group.size())
    if not isinstance(op, dist.ReduceOp):
        raise ValueError("PREMUL_SUM needs a factor; pass ReduceOp.PREMUL_SUM(factor)")
    return _compat.premultiplier(op), 1.0  # each rank may have its own


def _weighted(call: Call, values: Tensor, weight: Any) -> Tensor:
    if values.dtype != torch.float16:
        return (values * weight).to(values.dtype)
    call.meter.input_ratio = 0.5
    return values.float() * weight  # a term may overflow fp16 where the sum does not


def _runs(request: Request) -> tuple[Runs, Runs]:
    """Returns what an all-to-all of one tensor sends, and what it receives."""
    (out,), (x,), rank = request.outputs, request.inputs, request.group.rank()
    sent, received = request.splits(request.group.size())
    _check_own_run(rank, (sent[rank], *x.shape[1:]), (received[rank], *out.shape[1:]))
    row, out_row = x.shape[1:].numel(), out.shape[1:].numel()
    # Peers may give both tensors rows, and every rank must cut its messages alike.
    if x.ndim == 1 < out.ndim and out_row and not any(n % out_row for n in sent):
        sent, row = [n // out_row for n in sent], out_row
    elif out.ndim == 1 < x.ndim and row and not any(n % row for n in received):
        received, out_row = [n // row for n in received], row
    last_dim = x.shape[-1] if x.ndim > 1 else out.shape[-1] if out.ndim > 1 else 0
    form = last_dim, max(x.ndim, out.ndim) == 2
    if request.is_even:
        return Runs(sent[0], row, *form), Runs(received[0], out_row, *form)
    return Runs(tuple(sent), row, *form), Runs(tuple(received), out_row, *form)


def _listed_runs(request: Request, format: WireFormat) -> tuple[Runs, Runs]:
    def runs(tensors: list[Tensor]) -> Runs:
        last_dims = tuple(tensor.size(-1) if tensor.ndim else 1 for tensor in tensors)
        return Runs(tuple(map(torch.numel, tensors)), 1, last_dims)

    rank, by_rows = request.group.rank(), isinstance(format.granularity, PerRow)
    _check_own_run(rank, request.inputs[rank].shape, request.outputs[rank].shape, by_rows)
    return runs(request.inputs), runs(request.outputs)


def _check_own_run(
    rank: int, sent: Sequence[int], received: Sequence[int], by_rows: bool = False
) -> None:
    numel = math.prod(sent)
    if numel != math.prod(received) or (by_rows and numel and sent[-1:] != received[-1:]):
        raise ValueError(
            f"rank {rank} sends itself {tuple(sent)} but expects {tuple(received)} from itself; "
            "make the two splits agree"
        )
