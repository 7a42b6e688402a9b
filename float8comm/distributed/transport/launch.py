"""Starts a collective, in its group's order.

All its phases are fixed in order when it is called: on a GPU they are enqueued at once, and on gloo
they join the queue of the group's one worker.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, hardware
from float8comm.codec.rounding import DEFAULT_ROUNDING, AmaxState, Rounding, seed_from
from float8comm.distributed.transport import Transport
from float8comm.distributed.transport.agreement import agree_via_store
from float8comm.distributed.transport.gloo import GlooTransport
from float8comm.distributed.transport.nccl import NcclTransport
from float8comm.distributed.transport.state import own_calls, state_of, states
from float8comm.distributed.transport.topology import placement_of
from float8comm.distributed.transport.work import (
    JoinedWork,
    StreamWork,
    ThreadWork,
    finished,
    has_streams,
)
from float8comm.scaling.state import CollectiveContext
from float8comm.tracking import Destination, Route, TrafficMeter


class Call:
    """One collective in progress."""

    def __init__(self, transport: Transport, meter: TrafficMeter, seed: tuple[int, int]) -> None:
        self.transport, self.meter, self.context = transport, meter, CollectiveContext(seed)
        self.rank, self.size = transport.rank, transport.size

    def rounding(self, is_stochastic: bool, phase: int, limits: AmaxState | None) -> Rounding:
        """Returns how to round in one phase.

        The noise follows the rank in this group, so replicas in other groups round alike.
        """
        if is_stochastic:
            return Rounding(seed_from(seed_from(*self.context.seed), self.rank, phase), limits)
        return DEFAULT_ROUNDING if limits is None else Rounding(0, limits)


def uses_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    return device.type == "cpu" and _compat.backend_name(group, device) == "gloo"


def transport_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    if device not in (transports := state_of(group).transports):
        kind = GlooTransport if uses_gloo(group, device) else NcclTransport
        transports.setdefault(device, kind(group, device))
    return transports[device]


def connect_early(group: dist.ProcessGroup, device: torch.device, will_reduce: bool) -> None:
    """Has NCCL allocate a reduction's buffers now, if every rank ``will_reduce``.

    It would otherwise do so in the first backward, when PyTorch's cache holds most of the GPU's
    memory. All ranks must call it. They vote so that configs that differ get their own error later.
    """
    if group.size() == 1 or device.type == "meta" or _compat.backend_name(group, device) == "gloo":
        return
    if not _compat.is_reconfigurable(group) and agree_via_store(
        group, "wish to connect", will_reduce, all
    ):
        with own_calls:
            transport_of(group, device).connect()


def meter_for(operation: str, group: dist.ProcessGroup, device: torch.device) -> TrafficMeter:
    return TrafficMeter(operation, placement_of(group, device))


@contextmanager
def sending_exact(
    operation: str,
    group: dist.ProcessGroup,
    device: torch.device,
    nbytes: int,
    to: Destination = Route.RING,
) -> Iterator[None]:
    """Surrounds a call of PyTorch's own collective, for which ``track()`` counts these bytes."""
    meter_for(operation, group, device).add(nbytes, 1.0, to)
    with own_calls:
        yield


def launch(
    operation: str,
    group: dist.ProcessGroup,
    collective: Callable[[Call], None],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    async_op: bool = False,
) -> dist.Work | None:
    """Runs ``collective``, which reads ``inputs`` and writes ``outputs``, all detached."""
    if _compat.is_profiling():
        collective = _compat.profiled(f"float8comm::{operation}")(collective)
    state, device = state_of(group), outputs[0].device
    if state.due_checks:
        collective, state.due_checks = partial(_after_checks, state.due_checks, collective), []
    if (transport := state.transports.get(device)) is None:
        transport = transport_of(group, device)
    placement = state.placements.get(device) or placement_of(group, device)
    call = Call(transport, TrafficMeter(operation, placement), state.next_seed())
    if async_op:
        _make_barriers_wait()

    if type(transport) is GlooTransport and (async_op or not state.worker.is_idle):
        work = ThreadWork(partial(_run_on_worker, group, collective, call), outputs)
        state.worker.submit(work)
        if async_op:
            return work
        work.wait()
        return None

    if async_op and has_streams(outputs[0]):
        if device not in state.streams:
            state.streams[device] = torch.Stream(device, priority=-1)
        stream = state.streams[device]
        stream.wait_stream(torch.accelerator.current_stream(device))
        try:
            with stream, own_calls:
                collective(call)
        finally:  # the stream may be using the tensors even after an error
            enqueued = StreamWork(stream, inputs, outputs, group)
        return enqueued

    # A call may read what an earlier one writes. A graph cannot wait for a stream outside it.
    if device in state.streams and not hardware.is_capturing(device):
        torch.accelerator.current_stream(device).wait_stream(state.streams[device])
    with own_calls:
        collective(call)
    return finished(outputs) if async_op else None


def _after_checks(
    checks: list[Callable[[], None]], collective: Callable[[Call], None], call: Call
) -> None:
    for check in checks:
        check()
    collective(call)


def _run_on_worker(
    group: dist.ProcessGroup, collective: Callable[[Call], None], call: Call
) -> None:
    """Takes the group to keep it alive, since the transport holds it only weakly."""
    with own_calls:
        collective(call)


@cache
def _make_barriers_wait() -> torch.library.Library:
    """Makes barriers wait for our calls, for good. See [Note: overrides that stay]."""
    return _compat.before_barriers(_finish_earlier_calls, _joined)


def _finish_earlier_calls(group: dist.ProcessGroup) -> dist.Work | None:
    """Makes a barrier cover the group's earlier calls, and returns what it must still wait for."""
    if (state := states.get(group)) is None:
        return None
    for device, stream in state.streams.items():
        torch.accelerator.current_stream(device).wait_stream(stream)
    return state.worker.last_unfinished()


def _joined(barrier: dist.Work, pending: dist.Work) -> Any:
    return JoinedWork([barrier, pending]).boxed_for(returns_to_python=True)
