"""All that follows from shapes, formats and topology, worked out once. A repeated call replays it.

With two levels, messages lie in rail order: a block for each rank of this node, which has a row for
every rank on its rails. Each level's collective then moves contiguous blocks of one size, and the
kernels put the parts in that order as they encode them.
"""

import sys
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch

from float8comm.codec.layout import SKIP, Layout
from float8comm.codec.segment import ALIGNMENT, Segment, ceil_div
from float8comm.distributed.algorithms.cost_model import packing_pays
from float8comm.distributed.transport import Geometry, Signature

Segments = tuple[Segment, ...]

PLANS_KEPT = 512  # of each kind
_SHORT = 1 << 14  # elements: too few for the speed of their kernel to matter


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
    is_short = segment.numel < max(_SHORT, multiple)
    if is_short or multiple % ALIGNMENT or not segment.numel % ALIGNMENT:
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


class RankOrder(NamedTuple):
    """The rank that owns each message, as this rank sees it."""

    everyone: Sequence[int]  # SKIP pads the blocks of unequal nodes
    block: slice  # of those, the parts that this rank sums across the network
    own: int  # this rank's index in that block
    hops: int  # ranks in the largest communicator
    has_two_levels: bool


@lru_cache(maxsize=64)
def rank_order(geometry: Geometry) -> RankOrder:
    topology, rank, size = geometry.topology, geometry.rank, geometry.size
    if not topology.has_two_levels:
        return RankOrder(range(size), slice(0, size), rank, size, False)
    local, nodes = topology.neighbours(rank), len(topology.nodes)
    rails_each = ceil_div(topology.rail_count, len(local))
    everyone = [
        SKIP if owner is None else owner
        for first in range(len(local))
        for rail in range(first, rails_each * len(local), len(local))
        for owner in topology.owners(rail)
    ]
    start = local.index(rank) * rails_each * nodes
    block = slice(start, start + rails_each * nodes)
    hops = max(nodes, topology.rail_count)
    return RankOrder(everyone, block, topology.node_of[rank], hops, True)


def _backend_sums_in_node(geometry: Geometry) -> bool:
    topology = geometry.topology
    is_exact = topology.has_two_levels and not topology.compress_intra_node
    return is_exact and geometry.tuning.backend_sums_in_node


def _must_pack(geometry: Geometry, part_numel: int, chunks: int) -> bool:
    """Returns whether contiguous parts are copied into rail order before the backend sums them."""
    topology, nbytes = geometry.topology, 2 * part_numel * geometry.size
    return not topology.is_regular or packing_pays(
        len(topology.nodes), topology.rail_count, nbytes, chunks
    )


class Chunk:
    """One chunk's span of the tensor, and the layouts of its steps. Each is made at first use."""

    def __init__(
        self,
        geometry: Geometry,
        span: slice,
        shares: Segments,
        extents: Sequence[int] = (),
        *,
        is_whole_rows: bool = False,
    ) -> None:
        self.span, self.order, self._geometry = span, rank_order(geometry), geometry
        self._shares, self._extents = shares, extents
        self.has_two_levels = geometry.topology.has_two_levels
        self.compresses_in_node = geometry.topology.compress_intra_node
        self.rounds_only_sums = self.has_two_levels and not self.compresses_in_node  # of nodes
        self.is_stochastic = any(share.stochastic for share in shares)
        self.saturates = any(share.saturates for share in shares)
        self.dense = Layout.packed(shares)  # for a tensor with a row for each message
        self.backend_sums_in_node = _backend_sums_in_node(geometry)
        is_contiguous = is_whole_rows or tuple(extents) == (self.dense.numel * geometry.size,)
        self.needs_packing = not is_contiguous or _must_pack(geometry, self.dense.numel, chunks=1)
        self._in_node: dict[torch.dtype, tuple[Layout, Layout]] = {}

    @property
    def pieces(self) -> Iterable[tuple[int, int]]:
        """The elements of each piece among the plan's segments, and in one rank's part."""
        widths = [share.numel for share in self._shares]
        return zip(self._extents or widths, widths, strict=True)

    def _over_tensor(self, shares: Sequence[Segment], rows: Sequence[int]) -> Layout:
        if self._extents:
            return Layout.partitioned(shares, self._extents, self._geometry.size).over(rows)
        return Layout.packed(shares).over(rows)

    def _uncompressed(self, dtype: torch.dtype) -> list[Segment]:
        if self._extents:
            return [Segment.uncompressed(share.numel, dtype) for share in self._shares]
        return with_tail_apart(Segment.uncompressed(self.dense.numel, dtype))

    @cached_property
    def everyone(self) -> Layout:
        """The layout of every part of the tensor, as an all-gather leaves their messages."""
        return self._over_tensor(self._shares, self.order.everyone)

    @cached_property
    def packing(self) -> Layout:
        """The layout of every part of the tensor in rail order, uncompressed."""
        return self._over_tensor(self._uncompressed(torch.float32), self.order.everyone)

    def in_node(self, dtype: torch.dtype) -> tuple[Layout, Layout]:
        """Returns the parts that this rank's neighbours sum for the node, and its own."""
        if dtype not in self._in_node:
            shares = self._shares if self.compresses_in_node else self._uncompressed(dtype)
            others, own = list(self.order.everyone), self.order.everyone[self.order.block]
            others[self.order.block] = [SKIP] * len(own)
            self._in_node[dtype] = self._over_tensor(shares, others), self._over_tensor(shares, own)
        return self._in_node[dtype]

    @cached_property
    def terms(self) -> tuple[Layout, Layout]:
        """The terms that this rank sends and the one it keeps: of the tensor, or of node sums."""
        ranks, own = self.order.everyone[self.order.block], self.order.own
        rows = [SKIP if rank == SKIP or row == own else row for row, rank in enumerate(ranks)]
        if self.has_two_levels:
            return self.dense.over(rows), self.dense.over([own])
        return self._over_tensor(self._shares, rows), self._over_tensor(self._shares, [own])

    @cached_property
    def residuals(self) -> tuple[Layout, Layout, Layout]:
        """The fp32 layouts of dense rows, and of a node's sums and the total in the tensor."""
        shares = self._uncompressed(torch.float32)
        block = self._over_tensor(shares, self.order.everyone[self.order.block])
        return Layout.packed(shares), block, self._over_tensor(shares, [self._geometry.rank])


class Plan(NamedTuple):
    signature: Signature
    chunks: tuple[Chunk, ...]
    widths: tuple[int, ...]  # of each segment, in one rank's part
    # A lone tensor's size may change with the batch, and with it whether a reduction packs.
    may_pack_later: bool


def _plan(operation: str, segments: Segments, chunks: Iterable[Chunk]) -> Plan:
    numel, chunks = sum(segment.numel for segment in segments), tuple(chunks)
    compressed = [segment.on_wire if segment.group else segment.numel for segment in segments]
    signature = Signature(operation, numel, numel, zlib.crc32(repr(compressed).encode()))
    ends = list(accumulate(segment.numel for segment in segments))
    widths, start = [0] * len(segments), 0
    for extent, width in (piece for chunk in chunks for piece in chunk.pieces):
        widths[bisect_right(ends, start)] += width
        start += extent
    may_pack_later = len(segments) == 1 and any(chunk.backend_sums_in_node for chunk in chunks)
    return Plan(signature, chunks, tuple(widths), may_pack_later)


@lru_cache(maxsize=PLANS_KEPT)
def by_parts(operation: str, geometry: Geometry, segments: Segments, parts: int) -> Plan:
    """Plans for a tensor of so many ``parts``, each with these segments."""
    numel = sum(segment.numel for segment in segments)
    sizes = geometry.tuning.chunk_sizes(numel, parts, rank_order(geometry).hops)
    return _plan(operation, segments, (Chunk(geometry, *c) for c in chunked(segments, sizes)))


@lru_cache(maxsize=PLANS_KEPT)
def for_reduce_scatter(geometry: Geometry, segments: Segments) -> Plan:
    """Plans as ``by_parts`` does, but in one chunk if its whole rows spare the packing."""
    numel = sum(segment.numel for segment in segments)
    sizes = geometry.tuning.chunk_sizes(numel, geometry.size, rank_order(geometry).hops)
    if sizes and _backend_sums_in_node(geometry) and not _must_pack(geometry, numel, len(sizes)):
        sizes = [numel]
    chunks = (Chunk(geometry, *c, is_whole_rows=len(sizes) == 1) for c in chunked(segments, sizes))
    return _plan("reduce_scatter", segments, chunks)


@lru_cache(maxsize=PLANS_KEPT)
def by_partition(geometry: Geometry, segments: Segments) -> Plan:
    """Plans an all-reduce, in which each rank sums an equal share of every segment."""
    size, numels = geometry.size, [segment.numel for segment in segments]
    hops = rank_order(geometry).hops
    *limits, limit = (
        geometry.tuning.chunk_limit(n // size, size, hops) * size for n in (*numels, sum(numels))
    )
    chunks = partitioned(segments, size, limits, limit)
    return _plan("all_reduce", segments, (Chunk(geometry, *chunk) for chunk in chunks))
