"""Moves bytes between the ranks of a group, for the algorithms in ``_algorithms.py``.

An algorithm handles each chunk of its tensor in a generator, which yields a step when it needs
bytes moved and resumes once they have been. ``Link.run`` keeps several chunks in flight, so that
encoding, decoding and the levels of a two-level algorithm overlap.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm.codec.layout import ceil_div
from float8comm.codec.rounding import AmaxState, Rounding, seed_from
from float8comm.distributed.transport.topology import Topology, topology_of
from float8comm.scaling.state import CollectiveContext
from float8comm.tracking import TrafficMeter

Transfers = list[tuple[int, Tensor]]  # peers, by rank in the group, and their contiguous bytes
Wait = Callable[[], Any]


class Exchange(NamedTuple):
    """Sends and receives. Every rank takes the step, even if it has none."""

    sends: Transfers
    receives: Transfers
    compression_ratio: float  # how many times larger the bytes sent would be uncompressed


class Collective(NamedTuple):
    """One of the backend's own collectives."""

    start: Callable[[], dist.Work]
    bytes_sent: int
    compression_ratio: float


_T = TypeVar("_T")
Step = Exchange | Collective
Steps = Generator[Step, None, _T]


_calls: WeakKeyDictionary[dist.ProcessGroup, Iterator[int]] = WeakKeyDictionary()


def next_seed(group: dist.ProcessGroup) -> int:
    """For stochastic rounding outside a model: a run repeats after ``torch.manual_seed``."""
    return seed_from(torch.initial_seed(), next(_calls.setdefault(group, count())))


class Link(ABC):
    chunk_numels: tuple[int, int]  # fewest and most, of all ranks' parts together
    rounds_in_flight: int
    in_lockstep: bool  # whether all ranks must take the same number of steps

    def __init__(self, group: dist.ProcessGroup, meter: TrafficMeter) -> None:
        self.group, self.meter = group, meter
        self.context = CollectiveContext(next_seed(group))
        self.rank, self.size = group.rank(), group.size()
        self.peers = [rank for rank in range(self.size) if rank != self.rank]

    @property
    def topology(self) -> Topology:
        return topology_of(self.group)

    @classmethod
    def limit(cls, numel: int, parts: int) -> int:
        """How many of the ``numel`` elements of each part go in a chunk."""
        smallest, largest = (max(bound // parts, 1 << 16) for bound in cls.chunk_numels)
        count = max(min(numel // smallest, cls.rounds_in_flight), ceil_div(numel, largest), 1)
        return ceil_div(numel // count + 1, 1 << 14) << 14

    def rounding(self, phase: int = 0, limits: AmaxState | None = None) -> Rounding:
        """The noise follows the rank in this group, so replicas in other groups round alike."""
        return Rounding(seed_from(self.context.seed, self.rank, phase), limits)

    def run(self, chunks: Iterable[Steps[None]]) -> None:
        """Each round advances the chunks of the oldest round by one step, and admits a new one.

        Which steps are posted in what order depends only on their number, not on timing, so all
        ranks agree on it.
        """
        waiting = iter(chunks)
        rounds: deque[tuple[list[Steps[None]], list[Wait]]] = deque()
        while (admitted := next(waiting, None)) is not None or rounds:
            due: list[Steps[None]] = []
            if admitted is None or len(rounds) == self.rounds_in_flight:
                due, waits = rounds.popleft()
                while waits:
                    waits.pop(0)()
            if admitted is not None:
                due.append(admitted)
            if (posted := self._advance(due))[0]:
                rounds.append(posted)

    def _advance(self, chunks: list[Steps[None]]) -> tuple[list[Steps[None]], list[Wait]]:
        """Returns the chunks that are not finished, and what they wait for."""
        steps = {chunk: step for chunk in chunks if (step := next(chunk, None)) is not None}
        for step in steps.values():
            self.meter.add(_bytes_sent(step), step.compression_ratio)
        return list(steps), self.post(list(steps.values()))

    @abstractmethod
    def post(self, steps: list[Step]) -> list[Wait]: ...

    @abstractmethod
    def gather(self, messages: Tensor, compression_ratio: float) -> Steps[None]:
        """Fills each row of ``messages`` from the rank of that number."""

    @abstractmethod
    def broadcast(self, message: Tensor, root: int, compression_ratio: float) -> Steps[None]: ...


def _bytes_sent(step: Step) -> int:
    if isinstance(step, Collective):
        return step.bytes_sent
    return sum(message.numel() for _, message in step.sends)


class GlooLink(Link):
    """Point-to-point transfers, which keep up with a faster link than gloo's collectives do.

    They match by tag and not by the group's count of calls, so a worker thread can use them while
    other threads call the group's collectives.
    """

    # Each chunk costs gloo a handshake, and the first and last are not overlapped.
    chunk_numels = 1 << 20, 1 << 22
    rounds_in_flight = 3
    in_lockstep = False
    TAG = 0x0F8C0000

    def post(self, steps: list[Step]) -> list[Wait]:
        exchanges = [step for step in steps if isinstance(step, Exchange)]
        # Gloo holds a send back until it hears of the matching receive, so those go first.
        works = [
            self.group.recv([message], peer, self.TAG)
            for exchange in exchanges
            for peer, message in exchange.receives
            if message.numel()
        ] + [
            self.group.send([message], peer, self.TAG)
            for exchange in exchanges
            for peer, message in exchange.sends
            if message.numel()
        ]
        return [work.wait for work in works]

    def gather(self, messages: Tensor, compression_ratio: float) -> Steps[None]:
        topology, rank = self.topology, self.rank
        # A message enters a node once, through its carrier, who passes it on.
        local = [peer for peer in topology.neighbours(rank) if peer != rank]
        brought_in = [peer for peer in topology.carried(rank) if peer != rank]
        yield Exchange(
            [(peer, messages[rank]) for peer in topology.carriers(rank) + local if peer != rank],
            [(peer, messages[peer]) for peer in brought_in + local],
            compression_ratio,
        )
        if topology.has_two_levels:
            yield Exchange(
                [(peer, messages[source]) for peer in local for source in brought_in],
                [(p, messages[s]) for p in local for s in topology.carried(p) if s != p],
                compression_ratio,
            )

    def broadcast(self, message: Tensor, root: int, compression_ratio: float) -> Steps[None]:
        topology = self.topology
        carriers = topology.carriers(root)
        trees = [
            (carriers, root, len(carriers)),
            (
                topology.neighbours(self.rank),
                carriers[topology.node_of[self.rank]],
                max(map(len, topology.nodes)),
            ),
        ]
        for members, first, width in trees:
            ranks = [first, *(rank for rank in members if rank != first)]
            # A binomial tree: those who have the message double in each step.
            for holders in (1 << level for level in range((width - 1).bit_length())):
                pairs = list(zip(ranks[:holders], ranks[holders:], strict=False))
                yield Exchange(
                    [(to, message) for source, to in pairs if source == self.rank],
                    [(source, message) for source, to in pairs if to == self.rank],
                    compression_ratio,
                )


class CollectiveLink(Link):
    """The backend's own collectives, for NCCL. Waiting orders streams and never blocks the host."""

    chunk_numels = 1 << 25, 1 << 26
    rounds_in_flight = 2
    in_lockstep = True

    def __init__(self, group: dist.ProcessGroup, meter: TrafficMeter, device: torch.device) -> None:
        super().__init__(group, meter)
        self._nothing = torch.empty(0, dtype=torch.uint8, device=device)

    def post(self, steps: list[Step]) -> list[Wait]:
        if self.size == 1:
            return []
        waits: list[Wait] = [step.start().wait for step in steps if isinstance(step, Collective)]
        # One communicator runs its calls in turn. The two levels have no peer in common, so they
        # can share a call, and NVLink works on one chunk while the network works on another.
        if exchanges := [step for step in steps if isinstance(step, Exchange)]:
            inbox, outbox = [self._nothing] * self.size, [self._nothing] * self.size
            for exchange in exchanges:
                for box, transfers in (inbox, exchange.receives), (outbox, exchange.sends):
                    for peer, message in transfers:
                        box[peer] = message.view(-1)
            waits.append(_compat.start_all_to_all(inbox, outbox, self.group))
        return waits

    def gather(self, messages: Tensor, compression_ratio: float) -> Steps[None]:
        own = messages[self.rank]
        yield Collective(
            lambda: _compat.all_gather_single(messages.view(-1), own, self.group, async_op=True),
            own.numel() * len(self.peers),
            compression_ratio,
        )

    def broadcast(self, message: Tensor, root: int, compression_ratio: float) -> Steps[None]:
        yield Collective(
            lambda: dist.broadcast(message, group_src=root, group=self.group, async_op=True),
            message.numel() if self.rank == root and self.peers else 0,
            compression_ratio,
        )


def open_link(operation: str, group: dist.ProcessGroup, device: torch.device) -> Link:
    backend = _compat.backend_name(group, device)
    if device.type == "cpu" and backend == "gloo":
        return GlooLink(group, TrafficMeter(operation))
    return CollectiveLink(group, TrafficMeter(operation), device)
