"""All-to-all, whose splits may change at every call, as a mixture of experts makes them.

[Note: rows that carry their own scales]
A GPU waits while the host plans. So on the NCCL route each row, a slice of dimension 0, is a
message of its own: its codes, then its scales. One layout then serves any splits, and they go to
NCCL as the caller gave them. That needs scale groups that stay inside a row, and rows wide enough
for a kernel to take one at a time. Any other all-to-all sends each rank one flat run, and makes a
plan for its splits.
"""

from __future__ import annotations

import sys
import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchao.quantization import PerGroup, PerRow

from float8comm import codec
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import Rounding
from float8comm.codec.segment import TILE, UNBOUNDED, Segment, ceil_div
from float8comm.distributed.transport import Geometry, Signature, Steps
from float8comm.distributed.transport.launch import Call
from float8comm.format import NVFP4, TokenFormat, WireFormat
from float8comm.hardware import wire_dtype
from float8comm.tracking import Destination, Route, Splits

_NARROWEST_ROW = 128  # elements; NVFP4 needs more, to spread the cost of a row's fp32 scale
_UNCHECKED = Signature("all_to_all", 0, 0)  # only gloo compares signatures


class Runs(NamedTuple):
    """A flat tensor's run for each rank. A number in place of a tuple stands for every rank."""

    rows: tuple[int, ...] | int
    row_numel: int
    last_dim: tuple[int, ...] | int  # 0 if a run is one-dimensional
    is_matrix: bool = False


class _Side(NamedTuple):
    layout: Layout
    sizes: list[int]  # of each rank's message; empty if the caller left the splits even


class _Round(NamedTuple):
    outgoing: _Side
    incoming: _Side
    bytes_sent: int
    numel_sent: int
    to: Destination
    is_local: bool = False


def all_to_all(
    call: Call,
    format: WireFormat,
    sent: Runs,
    values: Tensor,
    received: Runs,
    out: Tensor,
    min_run_bytes: int,
) -> None:
    """Exchanges runs between single rows. The run that stays on this rank is rounded like the rest.

    Runs of fewer than ``min_run_bytes`` travel uncompressed.
    """
    transport, device, dtype = call.transport, values.device, values.dtype
    rounding = call.rounding(format.rounding == "stochastic", 0, None)

    def exchange(planned: _Round) -> Steps[None]:
        outgoing, incoming, bytes_sent, numel_sent, to, is_local = planned
        if not outgoing.layout.launches:
            codec.prepare(values, to_encode=outgoing.layout, to_decode=incoming.layout)
        outbox = transport.new_messages(values, 1, outgoing.layout.nbytes)
        inbox = codec.encode(outgoing.layout, values, outbox, rounding=rounding)
        if not is_local:
            inbox = transport.new_messages(values, 1, incoming.layout.nbytes)
            call.meter.add(bytes_sent, numel_sent * values.itemsize / (bytes_sent or 1), to)
            yield transport.exchange(inbox[0], outbox[0], incoming.sizes, outgoing.sizes)
        codec.decode(incoming.layout, inbox, out)

    has_same_rows = (sent.row_numel, sent.last_dim) == (received.row_numel, received.last_dim)
    if transport.tuning.in_lockstep and has_same_rows and not min_run_bytes:
        # With even splits, a matrix may also have one row for each rank, as long as the batch.
        is_fixed = sent.is_matrix and isinstance(sent.rows, tuple)
        if layout := _row_layout(format, device, dtype, sent.row_numel, sent.last_dim, is_fixed):
            steps = _exchange_rows(call, layout, rounding, sent, values, received, out)
            transport.run(_UNCHECKED, [steps])
            return
    geometry = transport.flat_geometry
    signature, rounds = _plan(geometry, format, device, dtype, sent, received, min_run_bytes)
    transport.run(signature, map(exchange, rounds))


@lru_cache(maxsize=256)
def _row_layout(
    format: WireFormat,
    device: torch.device,
    dtype: torch.dtype,
    numel: int,
    last_dim: tuple[int, ...] | int,
    has_fixed_rows: bool,
) -> Layout | None:
    """Returns ``None`` if such rows travel in flat runs."""
    if isinstance(last_dim, tuple) or numel < _NARROWEST_ROW * (4 if format == NVFP4 else 1):
        return None
    granularity = format.granularity
    if (
        isinstance(granularity, PerRow)
        or format.dtype == torch.bfloat16
        or isinstance(format, TokenFormat)
        or (isinstance(granularity, PerGroup) and numel % granularity.group_size == 0)
    ):
        shape = numel // last_dim, last_dim
        segment = Segment.of(shape, format, dtype, device)
        return Layout.of_row(segment, has_fixed_length=has_fixed_rows)
    return None


def _exchange_rows(
    call: Call,
    layout: Layout,
    rounding: Rounding,
    sent: Runs,
    values: Tensor,
    received: Runs,
    out: Tensor,
) -> Steps[None]:
    outbox = codec.encode(layout, values.view(-1, layout.numel), rounding=rounding)
    out = out.view(-1, layout.numel)
    inbox = outbox.new_empty((out.shape[0], layout.nbytes))
    splits: tuple[list[int], list[int]]
    to: Destination = Route.EVEN
    if isinstance(sent.rows, int) or isinstance(received.rows, int):
        staying, splits = outbox.shape[0] // call.size, ([], [])
    else:
        staying, splits = sent.rows[call.rank], (list(received.rows), list(sent.rows))
        to = Splits(sent.rows, sent.rows)
    leaving = (outbox.shape[0] - staying) * layout.nbytes
    call.meter.add(leaving, layout.density * values.itemsize, to)
    yield call.transport.exchange(inbox, outbox, *splits)
    codec.decode(layout, inbox, out)


@lru_cache(maxsize=64)  # fewer than other plans, since uneven splits seldom come back
def _plan(
    geometry: Geometry,
    format: WireFormat,
    device: torch.device,
    dtype: torch.dtype,
    sent: Runs,
    received: Runs,
    min_run_bytes: int,
) -> tuple[Signature, list[_Round]]:
    """Plans an all-to-all. It works on whole columns, with no loop over the ranks."""
    rank, size, tuning = geometry.rank, geometry.size, geometry.tuning
    like = Segment(wire_dtype(format, device), 0, 0, 0, format.rotate, format.rounding != "nearest")
    # No rank knows the largest split of all, so ranks in lockstep cannot agree to cut it.
    limit = sys.maxsize // 2 if tuning.in_lockstep else max(tuning.largest_chunk // size, 1 << 16)
    numels = [
        np.broadcast_to(np.array(r.rows, np.int64) * r.row_numel, size) for r in (sent, received)
    ]
    widths, full_groups = zip(
        _rows_and_groups(format, dtype, device, sent, numels[0]),
        _rows_and_groups(format, dtype, device, received, numels[1]),
        strict=True,
    )
    groups = [_groups(format, *pair) for pair in zip(full_groups, numels, strict=True)]
    # This rank may get nothing in the first steps, or only runs that travel in the other way.
    if group := int(np.max(full_groups[0])):
        coded = like._replace(numel=1, row=1, group=group)
        codec.precompile(coded, dtype, device, "encode", "decode")
    if min_run_bytes or not group:
        codec.precompile(Segment.uncompressed(1, dtype), dtype, device, "encode", "decode")
    units = [np.where(w > 0, w, g.clip(1)) for w, g in zip(widths, groups, strict=True)]
    steps = [np.maximum(limit // unit, 1) * unit for unit in units]
    count = max(int(ceil_div(*pair).max()) for pair in zip(numels, steps, strict=True))

    def side(which: int, index: int, taken: np.ndarray) -> tuple[Layout, np.ndarray, np.ndarray]:
        whole, done = numels[which], steps[which] * index
        pieces, starts = (whole - done).clip(0, steps[which]) * taken, whole.cumsum() - whole + done
        scaled = groups[which] * (whole * dtype.itemsize >= min_run_bytes)
        runs = starts, pieces, widths[which], scaled, full_groups[which]
        return *Layout.of_runs(like, dtype, *runs, int(whole.sum())), pieces

    def plan_round(index: int, taken: np.ndarray, is_local: bool = False) -> _Round:
        encoded, sizes, pieces = side(0, index, taken)
        decoded, arriving, _ = side(1, index, taken)
        leaving = int(sizes.sum() - sizes[rank]), int(pieces.sum() - pieces[rank])
        is_even = isinstance(sent.rows, int) and taken.all()
        splits = ([], []) if is_even else (sizes.tolist(), arriving.tolist())
        to = Route.EVEN if is_even else Splits(splits[0], pieces.tolist())
        return _Round(_Side(encoded, splits[0]), _Side(decoded, splits[1]), *leaving, to, is_local)

    is_own = np.arange(size) == rank
    if tuning.in_lockstep or numels[0][rank] < tuning.smallest_chunk // size:
        rounds = [plan_round(index, np.ones_like(is_own)) for index in range(max(count, 1))]
    else:
        # A long run that stays here is rounded while the others travel, and is never copied.
        rounds = [
            r for i in range(count) for r in (plan_round(i, ~is_own), plan_round(i, is_own, True))
        ]
    # Tokens' bytes depend on their width. In a list, each pair of ranks may have its own.
    has_width = isinstance(format, TokenFormat) and isinstance(sent.last_dim, int)
    checksum = zlib.crc32(repr((like, format.granularity, has_width and sent.last_dim)).encode())
    return Signature("all_to_all", numels[0], numels[1], checksum), rounds


def _rows_and_groups(
    format: WireFormat, dtype: torch.dtype, device: torch.device, runs: Runs, numels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the width of each run's tokens, or 0 if it has none, and its full group."""
    if not isinstance(format, TokenFormat) or not (last_dim := runs.last_dim or format.flat_width):
        return np.array(0), _full_groups(format, runs)
    distinct, which = np.unique(np.maximum(last_dim, 1), return_inverse=True)
    groups = [Segment.of_token(width, format, dtype, device).group for width in distinct.tolist()]
    widths = distinct[which]
    return widths * (numels % widths == 0), np.array(groups)[which]


def _full_groups(format: WireFormat, runs: Runs) -> np.ndarray:
    """Returns the elements to a scale in each run, were it long enough."""
    granularity = format.granularity
    if format.scale_dtype != torch.float32:
        return np.array(TILE)
    if isinstance(granularity, PerGroup):
        return np.array(granularity.group_size)
    last_dim = np.array(runs.last_dim if isinstance(granularity, PerRow) else 0)
    return np.where(last_dim > 0, last_dim, UNBOUNDED)


def _groups(format: WireFormat, full_groups: np.ndarray, numels: np.ndarray) -> np.ndarray:
    """Returns the elements to a scale in each run, which both its ends must find alike."""
    is_padded = format.rotate or format.scale_dtype != torch.float32
    return np.minimum(full_groups, np.full_like(numels, UNBOUNDED) if is_padded else numels.clip(1))
