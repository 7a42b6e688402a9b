"""The transport for CPU tensors: sends and receives, which outrun gloo's own collectives.

They match by tag and not by the group's count of calls, so a worker thread can use them while other
threads call the group's collectives. Both levels use the group's own connections.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm.distributed.transport.base import Communicator, Signature, Steps, Transport, Tuning
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.work import ThreadWork
from float8comm.tracking import TrafficMeter

Transfers = list[tuple[int, Tensor]]  # peers, by rank in the group, and their contiguous bytes

_SIGNATURE_TAG = 0x0F8C0000


def tag_for(stream: int, nbytes: int) -> int:
    """Gloo aborts on a message that is too long, so sizes that differ must never meet."""
    return (stream * 0x2545F491 + nbytes * 0x1E3779B1) & 0x3FFFFFFF | 0x40000000


class Exchange(NamedTuple):
    sends: Transfers
    receives: Transfers


def _counted(sends: Transfers, receives: Transfers, meter: TrafficMeter, ratio: float) -> Exchange:
    meter.add(sum([message.numel() for _, message in sends]), ratio)
    return Exchange(sends, receives)


def _flattened(steps: Iterable[Exchange | list[Exchange]]) -> list[Exchange]:
    return [each for step in steps for each in (step if isinstance(step, list) else [step])]


class _Peers(Communicator):
    def __init__(self, rank: int, ranks: Sequence[int], owners: Sequence[int | None]) -> None:
        self.rank, self.size = ranks.index(rank), len(ranks)
        self._others = [(row, peer) for row, peer in enumerate(ranks) if peer != rank]
        self._owners = [(row, peer) for row, peer in self._others if owners[row] is not None]
        self._if_owner = self._others if rank in owners else []

    def all_gather(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> Exchange:
        own = messages[self.rank]
        receives = [(peer, messages[row]) for row, peer in self._owners]
        return _counted([(peer, own) for _, peer in self._if_owner], receives, meter, ratio)

    def all_to_all(
        self, inbox: Tensor, outbox: Tensor, meter: TrafficMeter, ratio: float
    ) -> Exchange:
        sends = [(peer, outbox[row]) for row, peer in self._owners]
        return _counted(sends, [(peer, inbox[row]) for row, peer in self._if_owner], meter, ratio)


class GlooTransport(Transport):
    # Each chunk costs gloo a handshake, and the first and last are not overlapped.
    tuning = Tuning(
        smallest_chunk=1 << 20,
        largest_chunk=1 << 22,
        part_multiple=1 << 14,
        chunks_in_flight=3,
        chunk_per_hop=0,
        one_step_numel=1 << 15,
        in_lockstep=False,
    )

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.everyone = _Peers(self.rank, range(self.size), range(self.size))
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._state, self._timeout = state_of(group), _compat.timeout_reader(group, device)
        self._runs = 0

    def _communicator(
        self, level: str, ranks: list[int], owners: list[int | None] | None
    ) -> Communicator:
        return _Peers(self.rank, ranks, owners or ranks)

    def start(
        self, job: Callable[[], None], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> dist.Work:
        self._state.worker.submit(work := ThreadWork(job, outputs))
        return work

    def run(self, signature: Signature, chunks: Iterable[Steps[None]]) -> None:
        """Each round advances the chunks of the oldest round by one step, and admits a new one.

        Which steps are posted in what order depends only on their number, not on timing, so all
        ranks agree on it.
        """
        self._runs += 1
        group, timeout, waiting = self.group(), self._timeout(), iter(chunks)
        check: Callable[[], None] | None = self._exchange_signatures(group, signature)
        rounds: deque[tuple[list[Steps[None]], list[dist.Work]]] = deque()
        try:
            while (admitted := next(waiting, None)) is not None or rounds:
                due: list[Steps[None]] = []
                if admitted is None or len(rounds) == self.tuning.chunks_in_flight:
                    check = check and check()
                    due, works = rounds[0]
                    while works:
                        works.pop(0).wait(timeout)
                    rounds.popleft()
                if admitted is not None:
                    due.append(admitted)
                steps = {chunk: step for chunk in due if (step := next(chunk, None)) is not None}
                if steps:
                    rounds.append((list(steps), self.post(group, _flattened(steps.values()))))
            check = check and check()
        except ValueError:
            self._state.abandoned += [work for _, works in rounds for work in works]
            raise

    def post(self, group: dist.ProcessGroup, exchanges: list[Exchange]) -> list[dist.Work]:
        # Gloo holds a send back until it hears of the matching receive, so those go first.
        return [
            group.recv([message], peer, tag_for(self._runs, nbytes))
            for exchange in exchanges
            for peer, message in exchange.receives
            if (nbytes := message.nbytes)
        ] + [
            group.send([message], peer, tag_for(self._runs, nbytes))
            for exchange in exchanges
            for peer, message in exchange.sends
            if (nbytes := message.nbytes)
        ]

    def _exchange_signatures(
        self, group: dist.ProcessGroup, signature: Signature
    ) -> Callable[[], None]:
        """They travel beside the first chunk, so the check costs no round trip of its own."""
        both = np.empty((2, self.size, 3), np.int64)
        (ours, theirs), (outbox, inbox) = both, torch.from_numpy(both)
        ours[:, 0], ours[:, 1] = signature.sent, signature.received
        ours[:, 2] = zlib.crc32(signature.operation.encode(), signature.checksum)
        works = [group.recv([inbox[peer]], peer, _SIGNATURE_TAG) for peer in self._peers]
        works += [group.send([outbox[peer]], peer, _SIGNATURE_TAG) for peer in self._peers]

        def check() -> None:
            for work in works:
                work.wait(self._timeout())
            for peer in self._peers:
                sent, received, checksum = ours[peer].tolist()
                if (found := theirs[peer].tolist()) != [received, sent, checksum]:
                    raise ValueError(self._mismatch(signature, peer, sent, received, *found[:2]))

        return check

    def _mismatch(
        self, signature: Signature, peer: int, sent: int, received: int, offered: int, wanted: int
    ) -> str:
        if (sent, received) == (wanted, offered):
            return (
                f"ranks disagree on {signature.operation}: rank {peer} of the group made another "
                f"call than rank {self.rank}, or gave it another format or shape; set "
                "FLOAT8COMM_DEBUG=1 to see which"
            )
        ours, theirs = (sent, wanted) if sent != wanted else (received, offered)
        return (
            f"ranks disagree on the size of {signature.operation}: rank {self.rank} of the group "
            f"has {ours} elements where rank {peer} has {theirs}"
        )

    def gather_in_place(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> Steps[None]:
        topology, rank = self.geometry.topology, self.rank
        if not topology.has_two_levels:
            yield self.everyone.all_gather(messages, meter, ratio)
            return

        def brought_in_by(proxy_rank: int) -> list[int]:
            owners = map(topology.owners, topology.rails_of(proxy_rank))
            return [owner for rail in owners for owner in rail if owner is not None]

        rail, local = topology.rail(topology.rails_of(rank)[0]), topology.neighbours(rank)
        yield _counted(
            [(peer, messages[rank]) for peer in rail if peer != rank],
            [(peer, messages[peer]) for peer in brought_in_by(rank) if peer != rank],
            *(meter, ratio),
        )
        others = [peer for peer in local if peer != rank]
        yield _counted(
            [(peer, messages[owner]) for peer in others for owner in brought_in_by(rank)],
            [(peer, messages[owner]) for peer in others for owner in brought_in_by(peer)],
            *(meter, ratio),
        )

    def broadcast(
        self, message: Tensor, root: int, meter: TrafficMeter, ratio: float
    ) -> Steps[None]:
        topology = self.geometry.topology
        rail = topology.rail(topology.rails_of(root)[0])
        proxy_rank = rail[topology.node_of[self.rank]]
        trees = (
            (rail, root, len(rail)),
            (topology.neighbours(self.rank), proxy_rank, topology.rail_count),
        )
        for members, first, width in trees:
            ranks = [first, *(rank for rank in members if rank != first)]
            # A binomial tree: those who have the message double in each step.
            for holders in (1 << level for level in range((width - 1).bit_length())):
                pairs = list(zip(ranks[:holders], ranks[holders:], strict=False))
                sends = [(to, message) for source, to in pairs if source == self.rank]
                receives = [(source, message) for source, to in pairs if to == self.rank]
                yield _counted(sends, receives, meter, ratio)

    def exchange(
        self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]
    ) -> Exchange:
        sends = outbox.split(sent) if sent else outbox.tensor_split(self.size)
        receives = inbox.split(received) if received else inbox.tensor_split(self.size)
        receives[self.rank].copy_(sends[self.rank])
        return Exchange(*([(p, side[p]) for p in self._peers] for side in (sends, receives)))
