"""The compressed collectives, on flat tensors. Every front end comes through here.

``segments`` describe one rank's part. A tensor of ``parts`` has one contiguous row for each rank.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from float8comm import codec
from float8comm.codec.layout import Layout, Segment, batched, chunked
from float8comm.distributed.algorithms.partition import Dealt, dealable
from float8comm.distributed.transport.base import Exchange, Link, Steps

Segments = tuple[Segment, ...]

_TERMS, _SUMS, _WITHIN_NODE = range(3)  # the roundings of a reduction, each with its own noise


def all_gather(link: Link, segments: Segments, own: Tensor, parts: Tensor) -> None:
    """1. Encode this rank's part. 2. Gather the messages. 3. Decode them all, its own too."""

    def gather(span: slice, layout: Layout) -> Steps[None]:
        messages = _empty_messages(own, link.size, layout)
        rounding = link.rounding(_TERMS, link.context.terms)
        codec.encode(layout, own[None, span], messages[link.rank, None], rounding=rounding)
        yield from link.gather(messages, _compression_ratio(layout, own))
        codec.decode(layout, messages, parts[:, span])

    link.run(itertools.starmap(gather, chunked(segments, link.limit(own.numel(), link.size))))


def reduce_scatter(
    link: Link, segments: Segments, parts: Tensor, out: Tensor, factor: float
) -> None:
    """1. Send each rank its part, encoded. 2. Decode and sum what arrives, in one pass."""

    def reduce(span: slice, layout: Layout) -> Steps[None]:
        dropped = None if link.context.dropped is None else link.context.dropped[:, span]
        terms = yield from _collect_terms(link, layout, parts[:, span], factor, dropped)
        if link.context.sums is None:
            codec.decode_sum(layout, *terms, out[None, span])
        else:
            message = _empty_messages(out, 1, layout)
            _encode_sum(link, layout, terms, message, factor, dropped)
            codec.decode(layout, message, out[None, span])

    link.run(itertools.starmap(reduce, chunked(segments, link.limit(out.numel(), link.size))))


def all_reduce(link: Link, segments: Segments, values: Tensor, factor: float) -> None:
    """In place. Here ``segments`` describe the whole of ``values``.

    1. Deal each segment evenly among the ranks, and reduce-scatter.
    2. Encode the fp32 sum, gather it, and decode every part.

    Who sums an element depends on its place in its own segment alone. So a parameter that is
    replicated over another mesh dimension gets the same bits there, whatever lies beside it.
    """

    def reduce(span: slice, pieces: Segments) -> Steps[None]:
        dealt = Dealt(values[span], pieces, link.size)
        layout, parts = dealt.layout, dealt.parts
        whole = link.context.dropped
        errors = None if whole is None else Dealt(whole[0, span], pieces, link.size)
        dropped = None if errors is None else errors.parts
        terms = yield from _collect_terms(link, layout, parts, factor, dropped)
        messages = _empty_messages(values, link.size, layout)
        _encode_sum(link, layout, terms, messages[link.rank, None], factor, dropped)
        if errors is not None:
            errors.write_back()
        del terms, errors, dropped
        yield from link.gather(messages, _compression_ratio(layout, values))
        codec.decode(layout, messages, parts)
        dealt.write_back()

    def limit(numel: int) -> int:
        return link.limit(numel // link.size, link.size) * link.size

    pieces = [piece for s in segments for piece in dealable(s, link.size, limit(s.numel))]
    link.run(itertools.starmap(reduce, batched(pieces, limit(values.numel()))))


def all_to_all(link: Link, sent: Segments, values: Tensor, received: Segments, out: Tensor) -> None:
    """Each rank has one segment. The one that stays is rounded like the rest."""

    def exchange(outgoing: _Pieces, incoming: _Pieces) -> Steps[None]:
        outbox = codec.encode(outgoing.layout(), values[None], rounding=link.rounding())
        sends = outbox[0].split([piece.nbytes for piece in outgoing.pieces])
        arriving = incoming.layout(link.peers)
        inbox = _empty_messages(out, 1, arriving)
        receives = inbox[0].split([incoming.pieces[peer].nbytes for peer in link.peers])
        plain = sum(outgoing.pieces[peer].numel for peer in link.peers) * values.itemsize
        yield Exchange(
            [(peer, sends[peer]) for peer in link.peers],
            list(zip(link.peers, receives, strict=False)),
            plain / max(outbox.numel() - sends[link.rank].numel(), 1),
        )
        codec.decode(incoming.layout([link.rank]), sends[link.rank][None], out[None])
        codec.decode(arriving, inbox, out[None])

    # No rank knows the largest split of all, so ranks in lockstep cannot agree to cut it.
    cuts = [
        list(segment.cut(sys.maxsize if link.in_lockstep else link.limit(segment.numel, link.size)))
        for segment in (*sent, *received)
    ]
    count = max(1, *map(len, cuts))
    outgoing = _pieces_by_round(sent, cuts[: link.size], count)
    incoming = _pieces_by_round(received, cuts[link.size :], count)
    link.run(map(exchange, outgoing, incoming))


def broadcast(link: Link, segments: Segments, values: Tensor, root: int) -> None:
    """In place, on the root too, so that all ranks hold the same bits."""

    def spread(span: slice, layout: Layout) -> Steps[None]:
        message = _empty_messages(values, 1, layout)
        if link.rank == root:
            codec.encode(layout, values[None, span], message, rounding=link.rounding())
        yield from link.broadcast(message[0], root, _compression_ratio(layout, values))
        codec.decode(layout, message, values[None, span])

    link.run(itertools.starmap(spread, chunked(segments, link.limit(values.numel(), 1))))


class _Terms(NamedTuple):
    """The arguments of ``codec.decode_sum``."""

    messages: Tensor
    own: Tensor
    own_at: int
    factor: float


def _collect_terms(
    link: Link, layout: Layout, parts: Tensor, factor: float, dropped: Tensor | None
) -> Steps[_Terms]:
    """Brings this rank the terms of its part's sum: one for each rank, or for each node."""
    topology, rank, compression_ratio = link.topology, link.rank, _compression_ratio(layout, parts)
    destinations = sources = list(range(link.size))
    applied = 1.0
    if topology.has_two_levels:
        parts = yield from _sum_within_node(link, layout, parts, factor, dropped)
        destinations, sources = topology.carried(rank), topology.carriers(rank)
        applied, factor = factor, 1.0
    own = destinations.index(rank)
    outbox = codec.encode(
        layout, parts, skip=own, rounding=link.rounding(_TERMS, link.context.terms)
    )
    if dropped is not None:
        _note_errors(dropped, destinations[:own], layout, parts[:own], outbox[:own], applied)
        _note_errors(
            dropped, destinations[own + 1 :], layout, parts[own + 1 :], outbox[own:], applied
        )
    inbox = _empty_messages(parts, len(sources) - 1, layout)
    yield Exchange(
        list(zip(_without(destinations, rank), outbox, strict=True)),
        list(zip(_without(sources, rank), inbox, strict=True)),
        compression_ratio,
    )
    return _Terms(inbox[:, None], parts[own, None], sources.index(rank), factor)


def _sum_within_node(
    link: Link, layout: Layout, parts: Tensor, factor: float, dropped: Tensor | None
) -> Steps[Tensor]:
    """Returns this node's fp32 sums of the parts that this rank carries."""
    topology, rank = link.topology, link.rank
    if not topology.compress_intra_node:
        layout = Layout.packed([Segment.uncompressed(layout.numel, parts.dtype)])
    neighbours = topology.neighbours(rank)
    peers = _without(neighbours, rank)
    own = _rows(parts, topology.carried(rank))
    inbox = parts.new_empty((len(peers), len(own), layout.nbytes), dtype=torch.uint8)
    sends = []
    for peer in peers:
        theirs = _rows(parts, topology.carried(peer))
        sends.append((peer, codec.encode(layout, theirs, rounding=link.rounding(_WITHIN_NODE))))
        if dropped is not None and topology.compress_intra_node:
            _note_errors(dropped, topology.carried(peer), layout, theirs, sends[-1][1], 1.0)
    yield Exchange(sends, list(zip(peers, inbox, strict=True)), _compression_ratio(layout, parts))
    sums = own.new_empty(own.shape, dtype=torch.float32)
    codec.decode_sum(layout, inbox, own, neighbours.index(rank), factor, sums)
    return sums


def _encode_sum(
    link: Link, layout: Layout, terms: _Terms, out: Tensor, factor: float, dropped: Tensor | None
) -> None:
    if (limits := link.context.sums) is not None:
        limits = limits._replace(limit=limits.limit * abs(terms.factor))
    rounding = link.rounding(_SUMS, limits)
    if dropped is None:
        codec.decode_sum_encode(layout, *terms, out, rounding)
        return
    total = terms.own.new_empty(terms.own.shape, dtype=torch.float32)
    codec.decode_sum(layout, *terms, total)
    codec.encode(layout, total, out, rounding=rounding)
    _note_errors(dropped, [link.rank], layout, total, out, factor)


def _note_errors(
    dropped: Tensor,
    ranks: list[int],
    layout: Layout,
    exact: Tensor,
    messages: Tensor,
    factor: float,
) -> None:
    """``exact``, which ``messages`` stand for, is ``factor`` times the input for these ranks."""
    if not ranks:
        return
    errors = exact.new_empty(exact.shape, dtype=torch.float32)
    codec.decode(layout, messages, errors)
    errors.sub_(exact)
    if (rows := _as_slice(ranks)) is not None:
        dropped[rows].sub_(errors, alpha=1 / factor)
    else:
        for rank, error in zip(ranks, errors, strict=True):
            dropped[rank].sub_(error, alpha=1 / factor)


def _as_slice(ranks: list[int]) -> slice | None:
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    is_even = list(range(ranks[0], ranks[-1] + 1, step)) == ranks
    return slice(ranks[0], ranks[-1] + 1, step) if is_even else None


def _rows(parts: Tensor, ranks: list[int]) -> Tensor:
    rows = _as_slice(ranks)
    return torch.stack([parts[rank] for rank in ranks]) if rows is None else parts[rows]


def _without(ranks: list[int], rank: int) -> list[int]:
    return [other for other in ranks if other != rank]


class _Pieces(NamedTuple):
    """One round of an all-to-all: a piece of each rank's segment."""

    pieces: list[Segment]
    starts: list[int]
    numel: int  # of the whole tensor

    def layout(self, ranks: list[int] | None = None) -> Layout:
        chosen = range(len(self.pieces)) if ranks is None else ranks
        pieces, starts = [self.pieces[r] for r in chosen], [self.starts[r] for r in chosen]
        return Layout.scattered(pieces, starts, self.numel)


def _pieces_by_round(
    segments: Segments, cuts: list[list[Segment]], count: int
) -> Iterator[_Pieces]:
    *starts, total = itertools.accumulate((segment.numel for segment in segments), initial=0)
    for index in range(count):
        pieces = [
            cut[index] if index < len(cut) else segment.resized(0)
            for segment, cut in zip(segments, cuts, strict=True)
        ]
        yield _Pieces(pieces, starts, total)
        starts = [start + piece.numel for start, piece in zip(starts, pieces, strict=True)]


def _empty_messages(like: Tensor, count: int, layout: Layout) -> Tensor:
    return like.new_empty((count, layout.nbytes), dtype=torch.uint8)


def _compression_ratio(layout: Layout, values: Tensor) -> float:
    return layout.numel * values.itemsize / layout.nbytes
