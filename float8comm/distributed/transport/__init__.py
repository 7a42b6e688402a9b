"""Moves bytes between the ranks of a group. This file says what an algorithm may ask for.

An algorithm handles each chunk of its tensor in a generator. It yields what a communicator returns,
or a list of those, and resumes once those bytes have moved. ``Transport.run`` overlaps chunks.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from float8comm.codec.segment import ceil_div
from float8comm.distributed.transport.topology import Topology, topology_of
from float8comm.tracking import Route, TrafficMeter

_T = TypeVar("_T")
Steps = Generator[Any, None, _T]


class Tuning(NamedTuple):
    """Sizes are in elements of all ranks' parts together."""

    smallest_chunk: int
    largest_chunk: int
    part_multiple: int  # of the elements that a chunk takes from each part
    chunks_in_flight: int
    tapers: bool
    chunk_per_hop: int  # a chunk has this much for each rank of its largest communicator
    one_step_numel: int  # the most that a one-step all-reduce gathers, on more than two ranks
    in_lockstep: bool  # whether all ranks must make the same calls
    backend_sums_in_node: bool  # whether its communicators have a reduce-scatter

    def chunk_limit(self, numel: int, parts: int, hops: int) -> int:
        """Returns how many of the ``numel`` elements of each part go in a chunk."""
        smallest, largest = (
            max(bound // parts, self.chunk_per_hop * hops // parts, 4 * self.part_multiple)
            for bound in (self.smallest_chunk, self.largest_chunk)
        )
        count = max(min(numel // smallest, self.chunks_in_flight), ceil_div(numel, largest), 1)
        return ceil_div(numel // count + 1, self.part_multiple) * self.part_multiple

    def chunk_sizes(self, numel: int, parts: int = 1, hops: int = 1) -> list[int]:
        """Returns the length of each chunk.

        With ``tapers`` the first and last are short, since nothing overlaps their coding.
        """
        edge = max(self.smallest_chunk // parts, 4 * self.part_multiple)
        if not self.tapers or numel < 4 * edge:
            limit = self.chunk_limit(numel, parts, hops)
            return [limit] * ceil_div(numel, limit)
        # A long chunk takes longer to code than a short one to travel, so long parts taper twice.
        edges = [edge // 2, 3 * edge] if numel >= 2 * max(self.largest_chunk, 4 * edge) else [edge]
        untapered = self._replace(tapers=False, chunks_in_flight=1)
        return edges + untapered.chunk_sizes(numel - 2 * sum(edges), parts, hops) + edges[::-1]


@dataclass(frozen=True, eq=False)
class Geometry:
    """All that a plan knows of a group. It compares by identity, so it is cheap in a key."""

    rank: int
    size: int
    topology: Topology
    tuning: Tuning


@dataclass
class Signature:
    """What ranks must agree on in a call. The sizes are one for all peers, or one for each."""

    operation: str
    sent: int | np.ndarray  # elements
    received: int | np.ndarray
    checksum: int = 0  # of whatever else decides the messages
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)  # gloo's form, once it has one


class Communicator(ABC):
    """Some of a group's ranks. Each tensor is uint8, and has a contiguous row for each of them."""

    rank: int
    size: int

    @abstractmethod
    def all_gather(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> Any:
        """Fills each row from the rank of that number."""

    @abstractmethod
    def all_to_all(self, inbox: Tensor, outbox: Tensor, meter: TrafficMeter, ratio: float) -> Any:
        """Sends each rank its row. This rank's own row may or may not be copied."""

    def reduce_scatter(self, sums: Tensor, terms: Tensor, meter: TrafficMeter) -> Any:
        """Sums exact values in their own dtype, where ``Tuning.backend_sums_in_node`` is set.

        Each row of ``terms`` holds a part for every rank. The same row of ``sums`` gets the sum of
        this rank's part.
        """
        raise NotImplementedError


class Levels(NamedTuple):
    """The communicators of a reduction. A group with one level has it as its only rail."""

    node: Communicator
    rails: list[Communicator]  # as in ``Topology.rails_of``


class Transport(ABC):
    """One for each group and device. A ``ratio`` is the compression ratio, for ``track()``."""

    tuning: Tuning
    everyone: Communicator

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group: Callable[[], Any] = weakref.ref(group)
        self.device, self.rank, self.size = device, group.rank(), group.size()
        # For collectives whose plans take no account of nodes, and so need not find them.
        self.flat_geometry = Geometry(self.rank, self.size, Topology([0] * self.size), self.tuning)
        self.forget_topology()

    def forget_topology(self) -> None:
        # These wait for other ranks, and before Python 3.12 all cached properties share a lock.
        self._geometry: Geometry | None = None
        self._levels: Levels | None = None

    @property
    def geometry(self) -> Geometry:
        if self._geometry is None:
            self._geometry = Geometry(self.rank, self.size, self._find_topology(), self.tuning)
        return self._geometry

    @property
    def levels(self) -> Levels:
        if self._levels is None:
            self._levels = self._make_levels(self.geometry.topology)
        return self._levels

    def _make_levels(self, topology: Topology) -> Levels:
        if not topology.has_two_levels:
            return Levels(self._communicator(Route.IN_NODE, [self.rank], None), [self.everyone])
        node = self._communicator(Route.IN_NODE, topology.neighbours(self.rank), None)
        rails = [
            self._communicator(Route.BETWEEN_NODES, topology.rail(index), topology.owners(index))
            for index in topology.rails_of(self.rank)
        ]
        return Levels(node, rails)

    def new_messages(self, like: Tensor, count: int, nbytes: int) -> Tensor:
        """Returns uninitialised messages, which must not be kept beyond the call."""
        return like.new_empty((count, nbytes), dtype=torch.uint8)

    def _find_topology(self) -> Topology:
        return topology_of(self.group(), self.device)

    @abstractmethod
    def _communicator(
        self, level: Route, ranks: list[int], owners: list[int | None] | None
    ) -> Communicator:
        """Returns the communicator of these ranks.

        The rows of ranks that are not among ``owners`` hold nothing, and need not move.
        """

    @abstractmethod
    def run(self, signature: Signature, chunks: Iterable[Steps[None]]) -> None: ...

    @abstractmethod
    def gather_in_place(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> Steps[None]:
        """Runs an all-gather whose rows are in rank order. Each enters a node once."""

    @abstractmethod
    def broadcast(
        self, message: Tensor, root: int, meter: TrafficMeter, ratio: float
    ) -> Steps[None]: ...

    @abstractmethod
    def exchange(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> Any:
        """Runs an all-to-all along dimension 0, with each rank's share, or evenly given none."""
