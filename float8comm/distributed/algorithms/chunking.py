"""Cuts a tensor's segments into chunks, and an all-reduce's among the ranks."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from float8comm.codec.segment import ALIGNMENT, Segment, ceil_div
from float8comm.distributed.transport.base import Tuning

Segments = tuple[Segment, ...]

_SHORT = 1 << 14  # elements: too few for the speed of their kernel to matter


def chunk_limit(tuning: Tuning, numel: int, parts: int = 1, hops: int = 1) -> int:
    """Returns how many of the ``numel`` elements of each part go in a chunk."""
    smallest, largest = (
        max(bound // parts, tuning.chunk_per_hop * hops // parts, 4 * tuning.part_multiple)
        for bound in (tuning.smallest_chunk, tuning.largest_chunk)
    )
    count = max(min(numel // smallest, tuning.chunks_in_flight), ceil_div(numel, largest), 1)
    return ceil_div(numel // count + 1, tuning.part_multiple) * tuning.part_multiple


def chunk_sizes(tuning: Tuning, numel: int, parts: int = 1, hops: int = 1) -> list[int]:
    """Returns the length of each chunk.

    With ``tapers`` the first and last are short, since nothing overlaps their coding.
    """
    edge = max(tuning.smallest_chunk // parts, 4 * tuning.part_multiple)
    if not tuning.tapers or numel < 4 * edge:
        limit = chunk_limit(tuning, numel, parts, hops)
        return [limit] * ceil_div(numel, limit)
    # A long chunk takes longer to code than a short one to travel, so long parts taper in steps.
    edges = [edge // 2, 3 * edge] if numel >= 2 * max(tuning.largest_chunk, 4 * edge) else [edge]
    untapered = tuning._replace(tapers=False, chunks_in_flight=1)
    return edges + chunk_sizes(untapered, numel - 2 * sum(edges), parts, hops) + edges[::-1]


def chunked(segments: Iterable[Segment], sizes: Sequence[int]) -> Iterator[tuple[slice, Segments]]:
    """Chunks of at most these sizes, and a last that takes the rest: each one's span and pieces."""
    pieces: list[Segment] = []
    limits = iter(sizes[:-1])
    limit = next(limits, sys.maxsize)
    start = stop = 0
    for segment in segments:
        multiple, done = segment.split_multiple if segment.group else ALIGNMENT, 0
        while left := segment.numel - done:
            room = max(start + limit - stop, 0)
            if left > room < multiple and pieces:
                yield slice(start, stop), tuple(pieces)
                pieces, start, limit = [], stop, next(limits, sys.maxsize)
                continue
            taken = left if left <= room else min(max(room // multiple, 1) * multiple, left)
            pieces += with_tail_apart(segment.resized(taken, done))
            done, stop = done + taken, stop + taken
    if pieces:
        yield slice(start, stop), tuple(pieces)


def with_tail_apart(segment: Segment) -> list[Segment]:
    """Splits off a segment's odd tail.

    An odd length would cost the whole of a long segment its wide loads on a GPU.
    """
    multiple = segment.split_multiple if segment.group else ALIGNMENT
    if (
        segment.numel < max(_SHORT, multiple)
        or multiple % ALIGNMENT
        or not segment.numel % ALIGNMENT
    ):
        return [segment]
    body = segment.numel // multiple * multiple
    return [segment.resized(body), segment.resized(segment.numel - body, body)]


def partitioned(
    segments: Sequence[Segment], ranks: int, limits: Sequence[int], limit: int
) -> Iterator[tuple[slice, Segments, tuple[int, ...]]]:
    """Chunks of about ``limit`` elements: the span, a rank's shares, and the pieces' sizes.

    Each segment is cut by its own entry of ``limits``. So who sums an element depends on that
    segment alone, and a parameter that is replicated over another mesh dimension gets the same
    bits there, whatever lies beside it.
    """
    batch: list[Segment] = []
    start = stop = 0

    def chunk() -> tuple[slice, Segments, tuple[int, ...]]:
        shares = tuple(_share(piece, ranks) for piece in batch)
        return slice(start, stop), shares, tuple(piece.numel for piece in batch)

    for segment, own_limit in zip(segments, limits, strict=True):
        for piece in _divisible_pieces(segment, ranks, own_limit):
            if batch and stop + piece.numel - start > limit:
                yield chunk()
                batch, start = [], stop
            batch.append(piece)
            stop += piece.numel
    if batch:
        yield chunk()


def _divisible_pieces(segment: Segment, ranks: int, limit: int) -> Iterator[Segment]:
    """Pieces of about ``limit`` elements that the ranks can share with little padding."""
    one_each = segment.share_multiple * ranks
    even = segment.numel // one_each * one_each
    yield from segment.resized(even).cut(max(limit // one_each, 1) * one_each)
    if even < segment.numel:
        # Fewer groups than ranks are left. Pad short ones; share out a long one, such as a row.
        rest = segment.resized(segment.numel - even, even)
        is_long = segment.share_multiple > max(2 * ALIGNMENT * ranks, 128)
        yield from rest.cut(1) if is_long else [rest]


def _share(segment: Segment, ranks: int) -> Segment:
    multiple = segment.share_multiple if segment.group else 1
    if segment.numel <= multiple:
        return segment.resized(ceil_div(segment.numel, ranks))
    return segment.resized(min(ceil_div(segment.numel, multiple * ranks) * multiple, segment.numel))
