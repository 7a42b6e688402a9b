"""An all-gather that sends between nodes only what has changed since a copy that each node keeps.

own part --encode--> sizes and checksums --host--> deltas on the rails --apply--> copy --node--> out
         '------------- propose -------'  '------------------ update -------------'  '-- gather --'

Every message is padded to a multiple of 16 bytes, since NCCL would copy any other byte by byte.
"""

from __future__ import annotations  # or each call would evaluate its inner function's

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from float8comm import _compat
from float8comm.codec import deltas
from float8comm.codec.delta_reference import INTEGERS
from float8comm.codec.layout import SKIP
from float8comm.codec.segment import Segment, aligned
from float8comm.distributed.algorithms import plans
from float8comm.distributed.algorithms.plans import chunked
from float8comm.distributed.transport import Geometry, Signature, Steps
from float8comm.distributed.transport.launch import Call
from float8comm.distributed.transport.work import has_streams


class _Places(NamedTuple):
    """Where each rank's things lie among rows that are in rail order."""

    rows: np.ndarray  # of each rank
    rows_on_device: Tensor
    checksums: tuple[np.ndarray, np.ndarray]  # the row and column of each rail's, in each node
    columns: int  # for a size, and a checksum for each rail that a rank can hold; counts follow


@lru_cache(maxsize=64)
def _places(geometry: Geometry, device: torch.device) -> _Places:
    topology, everyone = geometry.topology, np.array(plans.rank_order(geometry).everyone)
    rows = np.argsort(everyone)[(everyone == SKIP).sum() :]
    holders, slots = np.arange(geometry.size)[None], np.zeros((1, geometry.size), int)
    if topology.has_two_levels:
        rails = np.arange(topology.rail_count)
        holders = np.array([topology.rail(rail) for rail in rails.tolist()])
        slots = rails[:, None] // [len(node) for node in topology.nodes]
    on_device = torch.tensor(rows, device=device)
    return _Places(rows, on_device, (rows[holders], 1 + slots), 2 + int(slots.max()))


class Proposal(NamedTuple):
    """This rank's delta, and the table of every rank's size, checksums and counts."""

    message: Tensor
    table: Tensor  # on the host
    arrival: torch.Event | None  # of the table, from a GPU


class NodeCopy:
    """This rank's share of its node's copy, which is a row for each rank on its rails.

    With one level, that is all of it. It starts as zeros. Every rank must make the same calls.
    """

    def __init__(self, geometry: Geometry, own: Tensor) -> None:
        self.geometry, self.numel, self.dtype = geometry, own.numel(), own.dtype
        self._order, self._nbytes = plans.rank_order(geometry), own.nbytes
        self._has_two_levels = geometry.topology.has_two_levels
        count = self._order.block.stop - self._order.block.start
        with _compat.outside_modes():
            self._places = _places(geometry, own.device)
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
            for span, _ in chunked(whole, sizes)
        ]
        self._proposing = Signature("an exchange of deltas' sizes", own.nbytes, own.nbytes)
        self._gathering = Signature("an all_gather inside nodes", own.nbytes, own.nbytes)

    def propose(self, call: Call, own: Tensor, counts: Sequence[int]) -> Proposal:
        """Encodes this rank's part, and exchanges the sizes and the caller's counts."""
        order = self._order
        message, words = deltas.encode(own, self._values[order.own])
        topology = self.geometry.topology
        by_rail = self.rows.split(len(topology.nodes)) if self._has_two_levels else [self.rows]
        used = slice(self._places.columns + len(counts))
        row_bytes = aligned(used.stop * words.itemsize)
        table = words.new_zeros((len(order.everyone), row_bytes // words.itemsize))
        entry = table[order.block.start + order.own]
        torch.cat([words, *map(deltas.checksum, by_rail)], out=entry[: 1 + len(by_rail)])
        for column, count in enumerate(counts, self._places.columns):
            if count:  # most are zero, and a fill needs no upload
                entry[column].fill_(count)

        def exchange(rows: Tensor) -> Steps[None]:
            yield from self._on_rails(call, rows[order.block])
            if self._has_two_levels:
                yield self._in_node(call, rows)

        call.transport.run(self._proposing, [exchange(table.view(torch.uint8))])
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
        highest, checksums = table[self._places.rows].max(0).tolist(), table[self._places.checksums]
        words, counts = highest[0], highest[self._places.columns :]
        are_alike = (checksums == checksums[:, :1]).all()
        if are_alike and not words:
            return counts, False
        nbytes = aligned(deltas.message_bytes(self.numel, words))
        if are_alike and nbytes < self._nbytes:
            messages = call.transport.new_messages(own, len(self.rows), nbytes)
            if not self.geometry.topology.is_regular:
                messages.zero_()  # a stand-in's row has no owner, and must change nothing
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
            yield self._in_node(call, rows)
            torch.index_select(words, 0, self._places.rows_on_device, out=parts[:, span])

        if self._has_two_levels:
            call.transport.run(self._gathering, map(share, self._spans))
        else:
            parts.copy_(self._words)

    def _send(self, call: Call, operation: str, rows: Tensor) -> None:
        signature = Signature(operation, rows.size(1), rows.size(1))
        call.transport.run(signature, [self._on_rails(call, rows)])

    def _on_rails(self, call: Call, rows: Tensor) -> Steps[None]:
        rails = call.transport.levels.rails if self._has_two_levels else [call.transport.everyone]
        yield [
            rail.all_gather(rows[index * rail.size : (index + 1) * rail.size], call.meter, 0)
            for index, rail in enumerate(rails)
        ]

    def _in_node(self, call: Call, rows: Tensor) -> object:
        node = call.transport.levels.node
        return node.all_gather(rows.view(node.size, -1), call.meter, 0)
