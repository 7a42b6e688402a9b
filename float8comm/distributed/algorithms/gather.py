"""All-gather, of messages or of deltas, and broadcast. Every rank ends with the same bits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from float8comm import _compat, codec
from float8comm.codec import deltas
from float8comm.codec.delta_reference import INTEGERS
from float8comm.codec.layout import SKIP
from float8comm.codec.segment import Segment, aligned
from float8comm.distributed.algorithms import plans
from float8comm.distributed.algorithms.plans import RankOrder, Segments
from float8comm.distributed.transport import Geometry, Signature, Steps
from float8comm.distributed.transport.launch import Call
from float8comm.distributed.transport.work import has_streams


def all_gather(call: Call, segments: Segments, own: Tensor, parts: Tensor) -> None:
    """Encodes this rank's part, a single row, and decodes every rank's message, its own too."""

    def gather(chunk: plans.Chunk) -> Steps[None]:
        messages, mine = gather_buffer(call, chunk, own)
        rounding = call.rounding(chunk.is_stochastic, 0, call.context.terms)
        codec.encode(chunk.dense, own[:, chunk.span], mine, rounding=rounding)
        yield from gather_messages(call, chunk.order, messages, chunk.dense.density * own.itemsize)
        codec.decode(chunk.everyone, messages, parts[:, chunk.span])

    plan = plans.by_parts("all_gather", call.transport.geometry, segments, call.size)
    call.transport.run(plan.signature, map(gather, plan.chunks))


def gather_buffer(call: Call, chunk: plans.Chunk, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns room for everyone's message, and this rank's row of it."""
    own = chunk.order.block.start + chunk.order.own
    messages = call.transport.new_messages(like, chunk.everyone.parts, chunk.dense.nbytes)
    return messages, messages[own : own + 1]


def gather_messages(call: Call, order: RankOrder, messages: Tensor, ratio: float) -> Steps[None]:
    """Gathers every rank's message.

    With two levels, a message enters a node once, on its rail, and is passed on inside.
    """
    yield from _gather_on_rails(call, order, messages[order.block], ratio)
    if order.has_two_levels:
        yield from _gather_in_node(call, messages, ratio)


def _gather_on_rails(call: Call, order: RankOrder, block: Tensor, ratio: float) -> Steps[None]:
    if not order.has_two_levels:  # so there is no need to make the levels' communicators
        yield call.transport.everyone.all_gather(block, call.meter, ratio)
        return
    yield [
        rail.all_gather(block[index * rail.size : (index + 1) * rail.size], call.meter, ratio)
        for index, rail in enumerate(call.transport.levels.rails)
    ]


def _gather_in_node(call: Call, messages: Tensor, ratio: float) -> Steps[None]:
    node = call.transport.levels.node
    yield node.all_gather(messages.view(node.size, -1), call.meter, ratio)


def gather_bytes(call: Call, messages: Tensor, ratio: float = 1.0) -> None:
    """Fills each row of ``messages`` from the rank of that number, as it is."""
    signature = Signature("an all_gather of bytes", messages.shape[1], messages.shape[1])
    call.transport.run(signature, [call.transport.gather_in_place(messages, call.meter, ratio)])


def broadcast(call: Call, segments: Segments, values: Tensor, root: int) -> None:
    """Broadcasts a single row in place, on the root too, so that all ranks hold the same bits."""

    def spread(chunk: plans.Chunk) -> Steps[None]:
        layout, piece = chunk.dense, values[:, chunk.span]
        message = call.transport.new_messages(values, 1, layout.nbytes)
        if call.rank == root:
            rounding = call.rounding(chunk.is_stochastic, 0, None)
            codec.encode(layout, piece, message, rounding=rounding)
        ratio = layout.density * values.itemsize
        yield from call.transport.broadcast(message[0], root, call.meter, ratio)
        codec.decode(layout, message, piece)

    plan = plans.by_parts(f"broadcast from {root}", call.transport.flat_geometry, segments, 1)
    call.transport.run(plan.signature, map(spread, plan.chunks))


class _TableIndex(NamedTuple):
    """Where each rank's entries lie in a table whose rows are in rail order."""

    rows: np.ndarray  # of each rank
    rows_on_device: Tensor
    checksums: tuple[np.ndarray, np.ndarray]  # the row and column of each rail's, in each node
    columns: int  # for a size, and a checksum for each rail that a rank can hold; counts follow


@lru_cache(maxsize=64)
def _table_index(geometry: Geometry, device: torch.device) -> _TableIndex:
    topology, everyone = geometry.topology, np.array(plans.rank_order(geometry).everyone)
    rows = np.argsort(everyone)[(everyone == SKIP).sum() :]
    rail_ranks, slots = np.arange(geometry.size)[None], np.zeros((1, geometry.size), int)
    if topology.has_two_levels:
        rails = np.arange(topology.rail_count)
        rail_ranks = np.array([topology.rail(rail) for rail in rails.tolist()])
        slots = rails[:, None] // [len(node) for node in topology.nodes]
    on_device = torch.tensor(rows, device=device)
    return _TableIndex(rows, on_device, (rows[rail_ranks], 1 + slots), 2 + int(slots.max()))


class Proposal(NamedTuple):
    """This rank's delta, and the table of every rank's size, checksums and counts."""

    message: Tensor
    table: Tensor  # on the host
    arrival: torch.Event | None  # of the table, from a GPU


class NodeCopy:
    """An all-gather that sends between nodes only what has changed since each node's copy.

    ``propose`` encodes this rank's delta, and brings every size and checksum to the host.
    ``update`` sends the deltas on the rails, and applies them. ``gather`` shares the copy in the
    node. Every message is padded to 16 bytes, since NCCL would copy any other byte by byte.

    This rank holds its share of the copy, which is a row for each rank on its rails.
    With one level, that is all of it. It starts as zeros. Every rank must make the same calls.
    """

    def __init__(self, geometry: Geometry, own: Tensor) -> None:
        self.geometry, self.numel, self.dtype = geometry, own.numel(), own.dtype
        self._order, self._nbytes = plans.rank_order(geometry), own.nbytes
        count = self._order.block.stop - self._order.block.start
        with _compat.outside_modes():
            self._index = _table_index(geometry, own.device)
            self.rows = own.new_zeros((count, aligned(own.nbytes)), dtype=torch.uint8)
            self._values = self.rows.view(own.dtype)[:, : self.numel]
            # Copies of wide elements are the fastest on a GPU.
            self._word = INTEGERS[min(own.nbytes & -own.nbytes, 8)]
            self._words = self.rows[:, : own.nbytes].view(self._word)
            if has_streams(own):
                # This changes nothing. It compiles a kernel that the first change would wait for.
                nothing = self.rows.new_zeros((1, deltas.message_bytes(self.numel, 0)))
                deltas.apply_(nothing, self._values[:1])
        sizes = geometry.tuning.chunk_sizes(self.numel, geometry.size, self._order.hops)
        whole = [Segment.uncompressed(self.numel, torch.float32)]
        self._spans = [
            slice(*(end * own.itemsize // self._word.itemsize for end in (span.start, span.stop)))
            for span, _ in plans.chunked(whole, sizes)
        ]
        self._proposing = Signature("an exchange of deltas' sizes", own.nbytes, own.nbytes)
        self._gathering = Signature("an all_gather inside nodes", own.nbytes, own.nbytes)

    def propose(self, call: Call, own: Tensor, counts: Sequence[int]) -> Proposal:
        """Encodes this rank's part, and exchanges the sizes and the caller's counts."""
        order = self._order
        message, words = deltas.encode(own, self._values[order.own])
        topology = self.geometry.topology
        by_rail = self.rows.split(len(topology.nodes)) if order.has_two_levels else [self.rows]
        used = slice(self._index.columns + len(counts))
        row_bytes = aligned(used.stop * words.itemsize)
        table = words.new_zeros((len(order.everyone), row_bytes // words.itemsize))
        entry = table[order.block.start + order.own]
        torch.cat([words, *map(deltas.checksum, by_rail)], out=entry[: 1 + len(by_rail)])
        for column, count in enumerate(counts, self._index.columns):
            if count:  # most are zero, and a fill needs no upload
                entry[column].fill_(count)

        exchange = gather_messages(call, order, table.view(torch.uint8), 0)
        call.transport.run(self._proposing, [exchange])
        if not has_streams(table):
            return Proposal(message, table[:, used], None)
        on_host = table.to("cpu", non_blocking=True)
        arrival = torch.accelerator.current_stream(own.device).record_event()
        return Proposal(message, on_host[:, used], arrival)

    def update(self, call: Call, proposal: Proposal, own: Tensor) -> tuple[list[int], bool]:
        """Waits for the sizes, and updates the copy.

        Returns the highest of each count, and whether any part of the copy changed on any rank.
        """
        if proposal.arrival is not None:
            proposal.arrival.synchronize()
        table, row = proposal.table.numpy(), self._order.own
        highest, checksums = table[self._index.rows].max(0).tolist(), table[self._index.checksums]
        words, counts = highest[0], highest[self._index.columns :]
        are_alike = (checksums == checksums[:, :1]).all()
        if are_alike and not words:
            return counts, False
        nbytes = aligned(deltas.message_bytes(self.numel, words))
        if are_alike and nbytes < self._nbytes:
            messages = call.transport.new_messages(own, len(self.rows), nbytes)
            if not self.geometry.topology.is_regular:
                messages.zero_()  # a proxy's row has no owner, and must change nothing
            messages[row] = proposal.message[:nbytes]
            self._send(call, "an all_gather of deltas", messages)
            deltas.apply_(messages, self._values)
        else:
            if not self.geometry.topology.is_regular:
                self.rows.zero_()
            self._words[row] = own.view(self._word)
            self._send(call, "an all_gather of whole weights", self.rows)
        return counts, True

    def gather(self, call: Call, parts: Tensor) -> None:
        """Fills a row of ``parts`` for each rank from the copy. Nothing leaves a node."""
        order, parts = self._order, parts.view(self._word)

        def share(span: slice) -> Steps[None]:
            count = span.stop - span.start
            nbytes = aligned(count * self._word.itemsize)
            rows = call.transport.new_messages(parts, len(order.everyone), nbytes)
            words = rows.view(self._word)[:, :count]
            words[order.block] = self._words[:, span]
            yield from _gather_in_node(call, rows, 0)
            torch.index_select(words, 0, self._index.rows_on_device, out=parts[:, span])

        if order.has_two_levels:
            call.transport.run(self._gathering, map(share, self._spans))
        else:
            parts.copy_(self._words)

    def _send(self, call: Call, operation: str, rows: Tensor) -> None:
        signature = Signature(operation, rows.size(1), rows.size(1))
        call.transport.run(signature, [_gather_on_rails(call, self._order, rows, 0)])
