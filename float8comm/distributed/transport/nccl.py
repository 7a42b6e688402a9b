"""The transport for NCCL, and any backend but gloo on a CPU: the backend's own collectives.

Every call is enqueued on the current stream, so the host never waits, and a call made on FSDP2's
high-priority stream stays there. Chunks overlap by taking turns on that stream and a second one.
"""

import warnings
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm.codec.segment import aligned
from float8comm.distributed.transport import (
    Communicator,
    Levels,
    Signature,
    Steps,
    Transport,
    Tuning,
)
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.topology import Topology, placement_of
from float8comm.tracking import Route, TrafficMeter

# [Note: the memory of an all-to-all inside a node]
# At its first send to a peer, NCCL allocates about 15 MB for each channel to that peer, outside
# PyTorch's allocator. NVLink has 32 channels, so on 8 GPUs that comes to 3.3 GB each, which a stock
# reduction never pays. A reduction's all-to-alls inside a node therefore have a communicator of
# their own, with at most this many thread blocks, and so channels. RCCL 2.28 ignores that bound,
# so on AMD's GPUs another communicator would only add to the memory.
_EXCHANGE_CTAS = 8


class _Group(Communicator):
    """The rows of proxies move too. That keeps each call even, and no message empty."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        exchanges: dist.ProcessGroup | None = None,
        level: Route | None = None,
    ) -> None:
        self._group, self.rank, self.size = weakref.ref(group), group.rank(), group.size()
        self._exchanges = weakref.ref(group if exchanges is None else exchanges)
        self._level = level  # none for the whole group

    def all_gather(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> None:
        if messages.nbytes:
            meter.add(
                messages.nbytes // self.size * (self.size - 1), ratio, self._level or Route.RING
            )
            _compat.all_gather_on_stream(
                self._group(), messages, messages[self.rank : self.rank + 1]
            )

    def all_to_all(self, inbox: Tensor, outbox: Tensor, meter: TrafficMeter, ratio: float) -> None:
        meter.add(outbox.nbytes // self.size * (self.size - 1), ratio, self._level or Route.EVEN)
        _compat.all_to_all_on_stream(self._exchanges(), inbox, outbox, [], [])

    def reduce_scatter(self, sums: Tensor, terms: Tensor, meter: TrafficMeter) -> None:
        meter.add(sums.nbytes * (self.size - 1), 1.0, self._level or Route.RING)
        _compat.reduce_scatters_on_stream(self._group(), sums.unbind(), terms.unbind())


class _Alone(Communicator):
    rank, size = 0, 1

    def all_gather(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> None:
        pass

    def all_to_all(self, inbox: Tensor, outbox: Tensor, meter: TrafficMeter, ratio: float) -> None:
        pass

    def reduce_scatter(self, sums: Tensor, terms: Tensor, meter: TrafficMeter) -> None:
        sums.copy_(terms)


def _enqueue(chunk: Steps[None]) -> None:
    for _ in chunk:
        pass  # the stream keeps the steps in order, so there is nothing to wait for


def _take_turns(chunks: list[Steps[None]], streams: Sequence[AbstractContextManager]) -> None:
    """Starts each chunk before finishing the one before it.

    A communicator runs its calls in order, and an all-reduce begins and ends on the same one. Whole
    chunks in turn would therefore never overlap.
    """
    for index in range(len(chunks) + 1):
        if index < len(chunks):
            with streams[index % 2]:
                next(chunks[index], None)
        if index:
            with streams[(index - 1) % 2]:
                _enqueue(chunks[index - 1])


class NcclTransport(Transport):
    tuning = Tuning(
        smallest_chunk=1 << 25,
        largest_chunk=1 << 26,
        part_multiple=1 << 14,
        chunks_in_flight=2,
        tapers=False,
        chunk_per_hop=1 << 21,
        one_step_numel=1 << 18,
        in_lockstep=True,
        backend_sums_in_node=True,
    )

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.everyone = _Group(group) if self.size > 1 else _Alone()
        self._state, self._timeout = state_of(group), _compat.timeout_reader(group, device)
        self._subgroups_timeout = self._timeout()

    def _find_topology(self) -> Topology:
        topology = super()._find_topology()
        if topology.has_two_levels and not _compat.can_make_subgroups(self.group(), self.device):
            warnings.warn(
                "this process group cannot be divided into nodes, so its reductions send every "
                "rank's terms across the network; use NCCL or gloo, made by torch.distributed",
                stacklevel=2,
            )
            return self.flat_geometry.topology
        return topology

    def _make_levels(self, topology: Topology) -> Levels:
        node, rails = super()._make_levels(topology)
        ranks = topology.neighbours(self.rank)
        # For a single peer, another communicator would take about as much memory as it saved.
        saves_memory = len(ranks) > 2 and torch.version.hip is None
        if not (saves_memory and _compat.can_make_subgroups(self.group(), self.device)):
            return Levels(node, rails)
        if not topology.has_two_levels:
            rails = [_Group(self.group(), self._subgroup("exchange", ranks, _EXCHANGE_CTAS))]
        elif topology.compress_intra_node:
            exchanges = self._subgroup("exchange", ranks, _EXCHANGE_CTAS)
            node = _Group(self._subgroup("node", ranks), exchanges, Route.IN_NODE)
        return Levels(node, rails)

    def _communicator(
        self, level: Route, ranks: list[int], owners: list[int | None] | None
    ) -> Communicator:
        purpose = "node" if level is Route.IN_NODE else "rail"
        return _Group(self._subgroup(purpose, ranks), level=level) if len(ranks) > 1 else _Alone()

    def _subgroup(
        self, purpose: str, ranks: list[int], max_ctas: int | None = None
    ) -> dist.ProcessGroup:
        subgroups, key = self._state.subgroups, (self.device, tuple(ranks), max_ctas)
        if key not in subgroups:
            subgroups[key] = _compat.new_subgroup(
                self.group(), self.device, ranks, purpose, len(subgroups), max_ctas
            )
        return subgroups[key].group

    def connect(self) -> None:
        """Makes a reduction's communicators and calls each, so that NCCL allocates its buffers."""
        node, rails = self.levels
        meter = TrafficMeter(None, placement_of(self.group(), self.device))
        boxes = torch.zeros((2, self.size, 16), dtype=torch.uint8, device=self.device)
        if self.geometry.topology.compress_intra_node:
            rails = [node, *rails]
        else:
            sums, terms = boxes.view(2, 1, -1).view(torch.float32)
            node.reduce_scatter(sums[:, :1], terms[:, : node.size], meter)
        for communicator in rails:
            inbox, outbox = boxes[:, : communicator.size]
            communicator.all_to_all(inbox, outbox, meter, 1.0)

    def run(self, signature: Signature, chunks: Iterable[Steps[None]]) -> None:
        if self._state.subgroups and (timeout := self._timeout()) != self._subgroups_timeout:
            self._subgroups_timeout = timeout
            for subgroup in self._state.subgroups.values():
                subgroup.group.set_timeout(timeout)
        chunks = list(chunks)
        if len(chunks) == 1:
            _enqueue(chunks[0])
        elif second := self._second_stream:
            current = torch.accelerator.current_stream(self.device)
            second.wait_stream(current)
            try:
                _take_turns(chunks, [current, second])
            finally:
                current.wait_stream(second)
        else:
            _take_turns(chunks, [nullcontext()] * 2)

    @cached_property
    def _second_stream(self) -> torch.Stream | None:
        """A chunk's buffers are made, used and freed on one stream, so none needs recording."""
        is_real = self.device.type != "cpu" and torch.accelerator.is_available()
        return torch.Stream(self.device, priority=-1) if is_real else None

    def gather_in_place(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> Steps[None]:
        nbytes = messages.size(1)
        if self.size == 1 or nbytes == aligned(nbytes):
            yield self.everyone.all_gather(messages, meter, ratio)
            return
        # NCCL would move these byte by byte, which takes far longer than a copy.
        padded = messages.new_empty((self.size, aligned(nbytes)))
        padded[self.rank, :nbytes] = messages[self.rank]
        yield self.everyone.all_gather(padded, meter, ratio * nbytes / aligned(nbytes))
        messages.copy_(padded[:, :nbytes])

    def broadcast(
        self, message: Tensor, root: int, meter: TrafficMeter, ratio: float
    ) -> Steps[None]:
        if self.size > 1 and message.nbytes:
            meter.add(message.nbytes if self.rank == root else 0, ratio, Route.BROADCAST)
            _compat.broadcast_on_stream(self.group(), message, root)
            yield None

    def exchange(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> None:
        if self.size > 1:
            _compat.all_to_all_on_stream(self.group(), inbox, outbox, received, sent)
        else:
            inbox.copy_(outbox)
