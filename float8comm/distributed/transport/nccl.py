"""The transport for NCCL, and any backend but gloo on a CPU: the backend's own collectives.

Every call is enqueued on the current stream, so the host never waits, and a call made on FSDP2's
high-priority stream stays there. Chunks overlap by taking turns on that stream and a second one.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm.distributed.transport.base import (
    Communicator,
    Signature,
    Steps,
    Transport,
    Tuning,
)
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.topology import Topology
from float8comm.distributed.transport.work import StreamWork, finished, has_streams
from float8comm.tracking import TrafficMeter


class _Group(Communicator):
    """The rows of stand-ins move too. That keeps each call even, and no message empty."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = weakref.ref(group), group.rank(), group.size()

    def all_gather(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> None:
        if messages.nbytes:
            meter.add(messages.nbytes // self.size * (self.size - 1), ratio)
            _compat.all_gather_on_stream(
                self._group(), messages, messages[self.rank : self.rank + 1]
            )

    def all_to_all(self, inbox: Tensor, outbox: Tensor, meter: TrafficMeter, ratio: float) -> None:
        meter.add(outbox.nbytes // self.size * (self.size - 1), ratio)
        _compat.all_to_all_on_stream(self._group(), inbox, outbox, [], [])


class _Alone(Communicator):
    rank, size = 0, 1

    def all_gather(self, messages: Tensor, meter: TrafficMeter, ratio: float) -> None:
        pass

    def all_to_all(self, inbox: Tensor, outbox: Tensor, meter: TrafficMeter, ratio: float) -> None:
        pass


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

    def _communicator(
        self, level: str, ranks: list[int], owners: list[int | None] | None
    ) -> Communicator:
        if len(ranks) == 1:
            return _Alone()
        # Sends inside a node get all of NVLink's channels only on a communicator of that node.
        subgroups, key = self._state.subgroups, (self.device, tuple(ranks))
        if key not in subgroups:
            subgroups[key] = _compat.new_subgroup(
                self.group(), self.device, ranks, level, len(subgroups)
            )
        return _Group(subgroups[key].group)

    def start(
        self, job: Callable[[], None], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> dist.Work:
        if not has_streams(outputs[0]):
            job()
            return finished(outputs)
        streams = self._state.streams
        if self.device not in streams:
            streams[self.device] = torch.Stream(self.device, priority=-1)
        return StreamWork(job, streams[self.device], inputs, outputs)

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
        yield self.everyone.all_gather(messages, meter, ratio)

    def broadcast(
        self, message: Tensor, root: int, meter: TrafficMeter, ratio: float
    ) -> Steps[None]:
        if self.size > 1 and message.nbytes:
            meter.add(message.nbytes if self.rank == root else 0, ratio)
            _compat.broadcast_on_stream(self.group(), message, root)
            yield None

    def exchange(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> None:
        if self.size > 1:
            _compat.all_to_all_on_stream(self.group(), inbox, outbox, received, sent)
        else:
            inbox.copy_(outbox)
