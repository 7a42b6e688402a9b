"""Starts each algorithm on tensors of any shape and strides, whose arguments have been checked."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm.codec.segment import Segment
from float8comm.distributed import algorithms
from float8comm.distributed.algorithms import Runs
from float8comm.distributed.collectives.arguments import (
    reduction_factor,
)
from float8comm.distributed.transport.launch import Call, launch
from float8comm.format import WireFormat


def all_gather(
    outputs: list[Tensor], own: Tensor, group: dist.ProcessGroup, async_op: bool, format: WireFormat
) -> dist.Work | None:
    segments = _segments(own.shape, format, own.dtype, own.device)

    def run(call: Call, values: Tensor, out: Tensor) -> None:
        algorithms.all_gather(call, segments, values, out.view(call.size, segments[0].numel))

    return _launch("all_gather", group, run, [own], outputs, async_op)


def reduce_scatter(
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
    out: Tensor,
    x: Tensor | None,
    op: Any,
    group: dist.ProcessGroup,
    async_op: bool,
    format: WireFormat,
) -> dist.Work | None:
    """Reduces ``x`` into ``out``, or else ``out`` in place."""
    segments = _segments(out.shape, format, out.dtype, out.device)
    weight, factor = (
        (None, 1.0) if op is dist.ReduceOp.SUM else _weight_and_factor(op, group.size())
    )

    def run(call: Call, values: Tensor, sums: Tensor) -> None:
        terms = values if weight is None else _weighted(call, values, weight)
        algorithms.all_reduce(call, segments, terms, sums, factor, is_one_tensor=True)

    return _launch("all_reduce", group, run, None if x is None else [x], [out], async_op)


def all_to_all(
    outputs: list[Tensor],
    inputs: list[Tensor],
    sent: Runs,
    received: Runs,
    group: dist.ProcessGroup,
    async_op: bool,
    format: WireFormat,
    min_run_bytes: int = 0,
) -> dist.Work | None:
    def run(call: Call, values: Tensor, out: Tensor) -> None:
        algorithms.all_to_all(call, format, sent, values, received, out, min_run_bytes)

    return _launch("all_to_all", group, run, inputs, outputs, async_op)


def broadcast(
    tensor: Tensor, root: int, group: dist.ProcessGroup, async_op: bool, format: WireFormat
) -> dist.Work | None:
    segments = _segments(tensor.shape, format, tensor.dtype, tensor.device)

    def run(call: Call, values: Tensor, _: Tensor) -> None:
        algorithms.broadcast(call, segments, values, root)

    return _launch("broadcast", group, run, None, [tensor], async_op)


@lru_cache(maxsize=256)
def _segments(
    shape: torch.Size, format: WireFormat, dtype: torch.dtype, device: torch.device
) -> tuple[Segment]:
    return (Segment.of(shape, format, dtype, device),)


def _launch(
    operation: str,
    group: dist.ProcessGroup,
    run: Callable[[Call, Tensor, Tensor], None],
    inputs: list[Tensor] | None,
    outputs: list[Tensor],
    async_op: bool,
) -> dist.Work | None:
    """Calls ``run`` with an input row and an output row, which without ``inputs`` are one."""
    first, *others = outputs
    for tensor in (*(inputs or ()), *outputs):
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise ValueError(
                f"{operation} needs one dtype and device, but got {tensor.dtype} on "
                f"{tensor.device} and {first.dtype} on {first.device}"
            )
    is_direct = not others and first.is_contiguous()
    if not is_direct and any(0 in out.stride() and not out.is_contiguous() for out in outputs):
        raise ValueError(f"{operation} cannot write to an expanded tensor; clone it first")

    def staged(call: Call) -> None:
        if is_direct:
            out = first.view(1, -1)
        elif inputs is None:
            out = _flat(outputs)
        else:
            out = first.new_empty(1, sum(map(torch.numel, outputs)))
        values = out if inputs is None else _flat(inputs)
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
    """Returns what this rank's input is multiplied by, and what every term is."""
    if (name := _compat.reduce_op_name(op)) != "premul_sum":
        return None, reduction_factor(name, ranks)
    if not isinstance(op, dist.ReduceOp):
        raise ValueError("PREMUL_SUM needs a factor; pass ReduceOp.PREMUL_SUM(factor)")
    return _compat.premultiplier(op), 1.0  # each rank may have its own


def _weighted(call: Call, values: Tensor, weight: Any) -> Tensor:
    if values.dtype != torch.float16:
        return (values * weight).to(values.dtype)
    call.meter.input_ratio = 0.5
    return values.float() * weight  # a term may overflow fp16 where the sum does not
