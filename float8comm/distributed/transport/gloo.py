"""The transport for CPU tensors: sends and receives, which outrun gloo's own collectives.

They match by tag and not by the group's count of calls, so a worker thread can use them while other
threads call the group's collectives. Both levels use the group's own connections.
"""

import ctypes
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm.distributed.transport import Communicator, Signature, Steps, Transport, Tuning
from float8comm.distributed.transport.state import state_of
from float8comm.tracking import Route, TrafficMeter

Transfers = list[tuple[int, Tensor]]  # peers, by rank in the group, and their contiguous bytes

_POOLED = range(1 << 16, 1 << 24)  # bytes of a buffer
_POOL_BYTES = 1 << 25
_TAG = 0x0F8C0000
_HEADER = 24  # bytes: elements sent, elements expected, and a checksum
_ROOM = 5 << 17  # for data behind it, shared among the peers; a copy costs less than a message


class Exchange(NamedTuple):
    sends: Transfers
    receives: Transfers


class _Envelope:
    def __init__(self, room: int) -> None:
        self.bytes = bytearray(_HEADER + room)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self.bytes, dtype=torch.uint8)
        self.payload = self.tensor.data_ptr() + _HEADER


class Signatures:
    """Each call first tells every peer what it is, so that sizes that differ raise an error.

    That costs no round trip, since the data does not wait for it. A small call's data even travels
    in the same message. Use ``expect``, ``send``, wait for the works it returns, then ``check``.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._room = room = _ROOM // max(size - 1, 1)
        self._envelopes = {p: (_Envelope(room), _Envelope(room)) for p in range(size) if p != rank}
        self._enclosed: dict[int, Tensor] = {}
        self._expected: list[dist.Work] = []

    def expect(self, group: dist.ProcessGroup) -> None:
        """Starts to receive the peers' headers.

        A receive cannot be withdrawn, so a call that fails early leaves it to the next.
        """
        if not self._expected:
            inboxes = self._envelopes.items()
            self._expected = [group.recv([inbox.tensor], p, _TAG) for p, (inbox, _) in inboxes]

    def send(
        self, group: dist.ProcessGroup, signature: Signature, first: Exchange
    ) -> list[dist.Work]:
        """Takes each peer's first transfer out of ``first``, if it is small enough to enclose."""
        self._enclosed = _take_small(first.receives, self._room)
        payloads = _take_small(first.sends, self._room)
        works, self._expected = self._expected, []
        for peer, (_, outbox) in self._envelopes.items():
            outbox.bytes[:_HEADER], nbytes = self._headers(signature)[peer][0], 0
            if (payload := payloads.get(peer)) is not None:
                ctypes.memmove(outbox.payload, payload.data_ptr(), nbytes := payload.nbytes)
            works.append(group.send([outbox.tensor[: _HEADER + nbytes]], peer, _TAG))
        return works

    def check(self, signature: Signature) -> None:
        for peer, (inbox, _) in self._envelopes.items():
            if (found := inbox.bytes[:_HEADER]) != (expected := self._headers(signature)[peer][1]):
                raise ValueError(self._mismatch(signature.operation, peer, expected, found))
        while self._enclosed:
            peer, message = self._enclosed.popitem()
            ctypes.memmove(message.data_ptr(), self._envelopes[peer][0].payload, message.nbytes)

    def _headers(self, signature: Signature) -> list[tuple[bytes, bytes]]:
        """Gives, for each peer, what this rank tells it and what it should tell this one."""
        if not signature.headers:
            table = np.empty((self._size, 3), np.int64)
            table[:, 0], table[:, 1] = signature.sent, signature.received
            table[:, 2] = zlib.crc32(signature.operation.encode(), signature.checksum)
            signature.headers += [(row.tobytes(), row[[1, 0, 2]].tobytes()) for row in table]
        return signature.headers

    def _mismatch(self, operation: str, peer: int, expected: bytes, found: bytearray) -> str:
        for ours, theirs in np.frombuffer(expected + found, np.int64).reshape(2, 3).T[:2]:
            if ours != theirs:
                return (
                    f"ranks disagree on the size of {operation}: rank {self._rank} of the group "
                    f"has {ours} elements where rank {peer} has {theirs}"
                )
        return (
            f"ranks disagree on {operation}: rank {peer} of the group made another call than rank "
            f"{self._rank}, or gave it another format or shape; set FLOAT8COMM_DEBUG=1 to see which"
        )


def _take_small(transfers: Transfers, room: int) -> dict[int, Tensor]:
    firsts = dict(reversed(transfers))
    taken = {peer: message for peer, message in firsts.items() if message.nbytes <= room}
    for peer in taken:
        del transfers[[other for other, _ in transfers].index(peer)]
    return taken


def tag_for(stream: int, nbytes: int) -> int:
    """Returns a transfer's tag.

    Gloo aborts on a message that is too long, so sizes that differ must never meet.
    """
    return (stream * 0x2545F491 + nbytes * 0x1E3779B1) & 0x3FFFFFFF | 0x40000000


def _counted(
    sends: Transfers, receives: Transfers, meter: TrafficMeter, ratio: float, route: Route
) -> Exchange:
    meter.add(sum([message.numel() for _, message in sends]), ratio, route)
    return Exchange(sends, receives)


def _joined(steps: Iterable[Exchange | list[Exchange]]) -> Exchange:
    whole = Exchange([], [])
    for step in steps:
        for sends, receives in [step] if isinstance(step, Exchange) else step:
            whole.sends.extend(sends)
            whole.receives.extend(receives)
    return whole


def _no_steps() -> Steps[None]:
    yield from ()


class _Peers(Communicator):
    def __init__(
        self, rank: int, ranks: Sequence[int], owners: Sequence[int | None], route: Route
    ) -> None:
        self.rank, self.size, self._route = ranks.index(rank), len(ranks), route
        self._others = [(row, peer) for row, peer in enumerate(ranks) if peer != rank]
        self._owners = [(row, peer) for row, peer in self._others if owners[row] is not None]
        self._if_owner = self._others if rank in owners else []

    def all_gather(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> Exchange:
        own = messages[self.rank]
        receives = [(peer, messages[row]) for row, peer in self._owners]
        sends = [(peer, own) for _, peer in self._if_owner]
        return _counted(sends, receives, meter, ratio, self._route)

    def all_to_all(
        self, inbox: Tensor, outbox: Tensor, meter: TrafficMeter, ratio: float
    ) -> Exchange:
        sends = [(peer, outbox[row]) for row, peer in self._owners]
        receives = [(peer, inbox[row]) for row, peer in self._if_owner]
        return _counted(sends, receives, meter, ratio, self._route)


class GlooTransport(Transport):
    # Each chunk costs gloo a handshake, and the first and last are not overlapped.
    tuning = Tuning(
        smallest_chunk=1 << 18,
        largest_chunk=1 << 22,
        part_multiple=1 << 14,
        chunks_in_flight=4,
        tapers=True,
        chunk_per_hop=0,
        one_step_numel=1 << 15,
        in_lockstep=False,
        backend_sums_in_node=False,
    )

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.everyone = _Peers(self.rank, range(self.size), range(self.size), Route.EVEN)
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._state, self._timeout = state_of(group), _compat.timeout_reader(group, device)
        self._signatures, self._runs = Signatures(self.rank, self.size), 0
        self._pool: list[Tensor] = []

    def _communicator(
        self, level: Route, ranks: list[int], owners: list[int | None] | None
    ) -> Communicator:
        return _Peers(self.rank, ranks, owners or ranks, level)

    def run(self, signature: Signature, chunks: Iterable[Steps[None]]) -> None:
        """Each round advances the chunks of the oldest round by one step, and admits a new one.

        Which steps are posted in what order depends only on their number, not on timing, so all
        ranks agree on it.
        """
        self._runs += 1
        chunks, most = list(chunks), self.tuning.chunks_in_flight
        # A long call starts slowly, since gloo's own thread needs a core for the first transfers.
        in_flight = 2 if len(chunks) > most else most
        group, timeout, waiting = self.group(), self._timeout(), iter(chunks)
        # A call with nothing to move still has a first round, for its signature.
        due = [next(waiting, None) or _no_steps()]
        rounds: deque[tuple[list[Steps[None]], list[dist.Work]]] = deque()
        headers, is_first = list[dist.Work](), True
        self._signatures.expect(group)
        while due or rounds:
            steps = {chunk: step for chunk in due if (step := next(chunk, None)) is not None}
            exchange = _joined(steps.values())
            if is_first:
                headers, is_first = self._signatures.send(group, signature, exchange), False
            if steps:
                rounds.append((list(steps), self.post(group, exchange)))
            admitted, due = next(waiting, None), []
            if admitted is None or len(rounds) == in_flight:
                in_flight = min(in_flight + 1, most)
                if headers:
                    self._check(signature, headers, rounds, timeout)
                due, works = rounds.popleft() if rounds else ([], [])
                while works:
                    works.pop(0).wait(timeout)
            if admitted is not None:
                due.append(admitted)

    def post(self, group: dist.ProcessGroup, exchange: Exchange) -> list[dist.Work]:
        # Gloo holds a send back until it hears of the matching receive, so those go first.
        return [
            start([message], peer, tag_for(self._runs, message.nbytes))
            for start, transfers in ((group.recv, exchange.receives), (group.send, exchange.sends))
            for peer, message in transfers
            if message.nbytes
        ]

    def _check(
        self,
        signature: Signature,
        headers: list[dist.Work],
        rounds: Iterable[tuple[object, list[dist.Work]]],
        timeout: timedelta,
    ) -> None:
        while headers:
            headers.pop(0).wait(timeout)
        try:
            self._signatures.check(signature)
        except ValueError:
            self._state.abandoned += [work for _, works in rounds for work in works]
            raise

    def new_messages(self, like: Tensor, count: int, nbytes: int) -> Tensor:
        """Returns messages from a pool, since fresh memory's page faults can outlast encoding."""
        if (size := count * nbytes) not in _POOLED:
            return super().new_messages(like, count, nbytes)
        free = [slab for slab in self._pool if not _compat.has_other_users([slab])]
        slab = min((slab for slab in free if slab.nbytes >= size), key=len, default=None)
        if slab is None:
            with torch.inference_mode(False):
                slab = torch.empty(1 << (size - 1).bit_length(), dtype=torch.uint8, device="cpu")
            self._pool.append(slab)
            while sum(map(len, self._pool)) > _POOL_BYTES:
                self._pool.pop(0)
        return slab.as_strided((count, nbytes), (nbytes, 1))

    def gather_in_place(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> Steps[None]:
        topology, rank = self.geometry.topology, self.rank
        if not topology.has_two_levels:
            yield self.everyone.all_gather(messages, meter, ratio)
            return

        def brought_in_by(gateway: int) -> list[int]:
            owners = map(topology.owners, topology.rails_of(gateway))
            return [owner for rail in owners for owner in rail if owner is not None]

        rail, local = topology.rail(topology.rails_of(rank)[0]), topology.neighbours(rank)
        yield _counted(
            [(peer, messages[rank]) for peer in rail if peer != rank],
            [(peer, messages[peer]) for peer in brought_in_by(rank) if peer != rank],
            meter,
            ratio,
            Route.BETWEEN_NODES,
        )
        others = [peer for peer in local if peer != rank]
        yield _counted(
            [(peer, messages[owner]) for peer in others for owner in brought_in_by(rank)],
            [(peer, messages[owner]) for peer in others for owner in brought_in_by(peer)],
            meter,
            ratio,
            Route.IN_NODE,
        )

    def broadcast(
        self, message: Tensor, root: int, meter: TrafficMeter, ratio: float
    ) -> Steps[None]:
        topology = self.geometry.topology
        rail = topology.rail(topology.rails_of(root)[0])
        gateway = rail[topology.node_of[self.rank]]
        # The topology takes two ranks for one node, wherever they are.
        inside = Route.IN_NODE if topology.has_two_levels else Route.EVEN
        trees = (
            (rail, root, len(rail), Route.BETWEEN_NODES),
            (topology.neighbours(self.rank), gateway, topology.rail_count, inside),
        )
        for members, first, width, route in trees:
            ranks = [first, *(rank for rank in members if rank != first)]
            # A binomial tree: those who have the message double in each step.
            for senders in (1 << level for level in range((width - 1).bit_length())):
                pairs = list(zip(ranks[:senders], ranks[senders:], strict=False))
                sends = [(to, message) for source, to in pairs if source == self.rank]
                receives = [(source, message) for source, to in pairs if to == self.rank]
                yield _counted(sends, receives, meter, ratio, route)

    def exchange(
        self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]
    ) -> Exchange:
        sends = outbox.split(sent) if sent else outbox.tensor_split(self.size)
        receives = inbox.split(received) if received else inbox.tensor_split(self.size)
        receives[self.rank].copy_(sends[self.rank])
        return Exchange(*([(p, side[p]) for p in self._peers] for side in (sends, receives)))
