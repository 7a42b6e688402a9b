"""An all-gather that sends only what has changed since a copy that each node keeps."""

from __future__ import annotations  # or each call would evaluate its inner function's

import zlib
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from float8comm import codec
from float8comm.codec.layout import SKIP, Layout
from float8comm.codec.segment import Segment
from float8comm.distributed.algorithms import plans
from float8comm.distributed.algorithms.chunking import Segments, with_tail_apart
from float8comm.distributed.transport.base import Geometry, Signature, Steps
from float8comm.distributed.transport.launch import Call
from float8comm.scaling.weight_copy import WeightCopy


class _Chunk(NamedTuple):
    exact: plans.Chunk  # as a node shares it
    own: Layout  # of the segments that are sent, if any
    on_rails: Layout
    is_whole: bool  # whether all are
    is_stochastic: bool


def gather_differences(
    call: Call, segments: Segments, sent: tuple[bool, ...] | None, copy: WeightCopy, parts: Tensor
) -> None:
    """In place. ``sent`` says which segments may have changed; ``None`` sends all of them exact.

    1. Encode this rank's part less its copy. 2. Gather those on the rails, and add them to the
    copy. 3. Gather the copy inside the node. With one level, each rank has all of the copy.
    """
    geometry, own = call.transport.geometry, parts[call.rank : call.rank + 1]
    order, held = plans.rank_order(geometry), copy.rows
    if sent is None or held is None or copy.geometry is not geometry:
        held = copy.reset(geometry, parts, order.block.stop - order.block.start)
        segments, sent = (Segment.uncompressed(parts.size(1), parts.dtype),), (True,)
    elif any(sent):
        copy.make_finite(segments, sent)
    call.meter.add_uncompressed(parts.nbytes - own.nbytes)

    def gather(chunk: _Chunk) -> Steps[None]:
        span, has_two_levels = chunk.exact.span, chunk.exact.has_two_levels
        base, fresh = held[:, span], parts[:, span]
        if has_two_levels:
            shared = call.transport.new_messages(own, len(order.everyone), chunk.exact.dense.nbytes)
            fresh = shared[order.block].view(own.dtype)[:, : base.size(1)]
        if chunk.own.nbytes:
            messages = call.transport.new_messages(own, len(held), chunk.own.nbytes)
            mine, rounding = (
                slice(order.own, order.own + 1),
                call.rounding(chunk.is_stochastic, 0, None),
            )
            codec.encode_difference(chunk.own, own[:, span], base[mine], messages[mine], rounding)
            rails = call.transport.levels.rails if has_two_levels else [call.transport.everyone]
            yield [
                rail.all_gather(messages[i * rail.size : (i + 1) * rail.size], call.meter, 0)
                for i, rail in enumerate(rails)
            ]
        if not chunk.is_whole:
            fresh.copy_(base)
        if chunk.own.nbytes:
            codec.add_difference(chunk.on_rails, messages, base, fresh)
        if has_two_levels:
            node = call.transport.levels.node
            yield node.all_gather(shared.view(node.size, -1), call.meter, 0)
            codec.decode(chunk.exact.everyone, shared, parts[:, span])

    if any(sent) or geometry.topology.has_two_levels:
        signature, chunks = _plan(geometry, segments, sent, parts.dtype)
        call.transport.run(signature, map(gather, chunks))
    else:
        parts.copy_(held)


@lru_cache(maxsize=plans.PLANS_KEPT)
def _plan(
    geometry: Geometry, segments: Segments, sent: tuple[bool, ...], dtype: torch.dtype
) -> tuple[Signature, list[_Chunk]]:
    whole = plans.by_parts("all_gather", geometry, segments, geometry.size)
    order, ends = plans.rank_order(geometry), [*accumulate(segment.numel for segment in segments)]
    rows = [SKIP if rank == SKIP else row for row, rank in enumerate(order.everyone[order.block])]
    chunks = []
    for chunk in whole.chunks:
        slots, numel = chunk.dense.slots, chunk.dense.numel
        placed = [
            (slot.start, slot.segment)
            for slot in slots
            if sent[bisect_right(ends, chunk.span.start + slot.start)]
        ]
        own = Layout.scattered(placed, numel)
        exact = plans.Chunk(
            geometry, chunk.span, (*with_tail_apart(Segment.uncompressed(numel, dtype)),)
        )
        is_whole = len(placed) == len(slots)
        chunks.append(_Chunk(exact, own, own.over(rows), is_whole, chunk.is_stochastic))
    checksum = zlib.crc32(bytes(sent), whole.signature.checksum)
    return Signature("an all_gather of differences", ends[-1], ends[-1], checksum), chunks
