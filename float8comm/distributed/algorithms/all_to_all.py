"""All-to-all. Its splits may change at every call, so its plan is made a column at a time."""

from __future__ import annotations  # or each call would evaluate its inner function's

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
from float8comm.codec.segment import ALIGNMENT, Segment, ceil_div
from float8comm.distributed.transport.base import Geometry, Signature, Steps
from float8comm.distributed.transport.launch import Call
from float8comm.format import WireFormat
from float8comm.hardware import wire_dtype


class Runs(NamedTuple):
    """A flat tensor's run for each rank. A number in place of a tuple stands for every rank."""

    rows: tuple[int, ...] | int
    row_numel: int
    last_dim: tuple[int, ...] | int  # 0 if a run is one-dimensional


class _Side(NamedTuple):
    layout: Layout
    sizes: list[int]  # of each rank's message; empty if the caller left the splits even


class _Round(NamedTuple):
    outgoing: _Side
    incoming: _Side
    bytes_sent: int
    numel_sent: int
    is_local: bool = False


def all_to_all(
    call: Call, format: WireFormat, sent: Runs, values: Tensor, received: Runs, out: Tensor
) -> None:
    """Between single rows. The run that stays on this rank is rounded like the rest."""
    transport, is_stochastic = call.transport, format.rounding == "stochastic"

    def exchange(planned: _Round) -> Steps[None]:
        outgoing, incoming, bytes_sent, numel_sent, is_local = planned
        if not outgoing.layout.launches:
            codec.prepare(values, to_encode=outgoing.layout, to_decode=incoming.layout)
        rounding = call.rounding(is_stochastic, 0, None)
        outbox = transport.new_messages(values, 1, outgoing.layout.nbytes)
        inbox = codec.encode(outgoing.layout, values, outbox, rounding=rounding)
        if not is_local:
            inbox = transport.new_messages(values, 1, incoming.layout.nbytes)
            call.meter.add(bytes_sent, numel_sent * values.itemsize / (bytes_sent or 1))
            yield transport.exchange(inbox[0], outbox[0], incoming.sizes, outgoing.sizes)
        codec.decode(incoming.layout, inbox, out)

    signature, rounds = _plan(transport.flat_geometry, format, values.device, sent, received)
    transport.run(signature, map(exchange, rounds))


@lru_cache(maxsize=64)  # fewer than other plans, since uneven splits seldom come back
def _plan(
    geometry: Geometry, format: WireFormat, device: torch.device, sent: Runs, received: Runs
) -> tuple[Signature, list[_Round]]:
    rank, size, tuning = geometry.rank, geometry.size, geometry.tuning
    like = Segment(wire_dtype(format, device), 0, 0, 0, format.rotate, format.rounding != "nearest")
    # No rank knows the largest split of all, so ranks in lockstep cannot agree to cut it.
    limit = sys.maxsize // 2 if tuning.in_lockstep else max(tuning.largest_chunk // size, 1 << 16)
    numels = [
        np.broadcast_to(np.array(r.rows, np.int64) * r.row_numel, size) for r in (sent, received)
    ]
    groups = [_groups(format, *pair) for pair in zip((sent, received), numels, strict=True)]
    steps = [np.maximum(limit // group, 1) * group for group in groups]
    count = max(int(ceil_div(*pair).max()) for pair in zip(numels, steps, strict=True))

    def side(which: int, index: int, taken: np.ndarray) -> tuple[Layout, np.ndarray, np.ndarray]:
        whole, done = numels[which], steps[which] * index
        pieces, starts = (whole - done).clip(0, steps[which]) * taken, whole.cumsum() - whole + done
        smallest = ALIGNMENT if tuning.in_lockstep else 0
        runs = like, starts, pieces, groups[which], int(whole.sum()), smallest
        return *Layout.of_runs(*runs), pieces

    def plan_round(index: int, taken: np.ndarray, is_local: bool = False) -> _Round:
        (encoded, sizes, pieces), (decoded, arriving, _) = (
            side(0, index, taken),
            side(1, index, taken),
        )
        leaving = int(sizes.sum() - sizes[rank]), int(pieces.sum() - pieces[rank])
        is_even = isinstance(sent.rows, int) and taken.all()
        splits = ([], []) if is_even else (sizes.tolist(), arriving.tolist())
        return _Round(_Side(encoded, splits[0]), _Side(decoded, splits[1]), *leaving, is_local)

    is_own = np.arange(size) == rank
    if tuning.in_lockstep or numels[0][rank] < tuning.smallest_chunk // size:
        rounds = [plan_round(index, np.ones_like(is_own)) for index in range(max(count, 1))]
    else:
        # A long run that stays here is rounded while the others travel, and is never copied.
        rounds = [
            r for i in range(count) for r in (plan_round(i, ~is_own), plan_round(i, is_own, True))
        ]
    checksum = zlib.crc32(repr((like, format.granularity)).encode())
    return Signature("all_to_all", numels[0], numels[1], checksum), rounds


def _groups(format: WireFormat, runs: Runs, numels: np.ndarray) -> np.ndarray:
    """The elements to a scale in each run. Both ends of a transfer must find the same bytes."""
    granularity = format.granularity
    if isinstance(granularity, PerGroup):
        size = granularity.group_size
        groups = np.full_like(numels, size if format.rotate else min(size, numels.max()))
    else:
        last_dim = np.array(runs.last_dim if isinstance(granularity, PerRow) else 0)
        groups = np.where(last_dim > 0, last_dim, numels)
    return np.maximum(groups, 1)
