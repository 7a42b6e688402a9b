"""Keeps exact and compressed calls in order where one uses the other's tensors.

NCCL runs a group's calls in order, so a program may start one on the result of another without
waiting. Compressed calls run on a stream or thread of their own, and would not be in that order.
"""

import threading
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, hardware
from float8comm._compat.c10d_operators import is_coalescing
from float8comm.distributed.collectives.request import Request
from float8comm.distributed.transport.work import JoinedWork


class _Unfinished(NamedTuple):
    thread_id: int
    group: weakref.ref[dist.ProcessGroup]
    work: dist.Work
    is_compressed: bool
    written: list[range]
    read: list[range]

    def is_over(self) -> bool:
        # A work of NCCL2's points at its backend, so asking one whose group is gone would crash.
        group = self.group()
        return group is None or self.work.is_completed()


_lock = threading.Lock()
unfinished: list[_Unfinished] = []  # it also keeps each work alive until Python has been handed it


class _Work(JoinedWork):
    def wait(self, timeout: timedelta | None = None) -> bool:
        is_done = super().wait(timeout)
        with _lock:
            unfinished[:] = [call for call in unfinished if call.work is not self]
        return is_done


def boxed_work(requests: list[Request], works: list[dist.Work], returns_to_python: bool) -> Any:
    """Returns one work for a compressed call, and remembers it if Python will get it."""
    work, is_kept = _Work(works), returns_to_python and not _is_captured(requests)
    if is_kept:
        _remember(requests, work, is_compressed=True)
    return _compat.boxed_work(work, is_kept)


def remember_exact(requests: list[Request], work: dist.Work) -> None:
    if not requests or not requests[0].outputs or _is_captured(requests):
        return
    # Only NCCL promises an order. Some of gloo's works would copy again at a second wait.
    group, device = requests[0].group, requests[0].outputs[0].device
    if "nccl" in _compat.backend_name(group, device) and not is_coalescing(group):
        _remember(requests, work, is_compressed=False)


def _remember(requests: list[Request], work: dist.Work, is_compressed: bool) -> None:
    owner = threading.get_ident(), weakref.ref(requests[0].group)
    with _lock:
        unfinished.append(_Unfinished(*owner, work, is_compressed, *_addresses(requests)))


def forget_finished() -> None:
    """Drops the works that have finished.

    Another thread's work may still be on its way to that thread's caller, so it stays.
    """
    own = threading.get_ident()
    with _lock:
        unfinished[:] = [call for call in unfinished if call.thread_id != own or not call.is_over()]


def wait_for_conflicts(requests: list[Request], *, has_compressed: bool, has_exact: bool) -> None:
    """Waits for the group's earlier calls of the other kind that use the same memory."""
    if not requests or _is_captured(requests):
        return
    forget_finished()
    earlier = [call for call in unfinished if call.group() is requests[0].group]
    if others := [c for c in earlier if (has_exact if c.is_compressed else has_compressed)]:
        written, read = _addresses(requests)
        for call in others:
            if _overlap(call.written, written + read) or _overlap(call.read, written):
                call.work.wait()


def _is_captured(requests: list[Request]) -> bool:
    """Returns whether a CUDA graph is recording, when no work may be asked if it has completed."""
    outputs = requests[0].outputs
    return bool(outputs) and hardware.is_capturing(outputs[0].device)


def _addresses(requests: list[Request]) -> tuple[list[range], list[range]]:
    written = [out for request in requests for out in request.outputs]
    return _spans(written), _spans([x for request in requests for x in request.inputs])


def _spans(tensors: list[Tensor]) -> list[range]:
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
    return [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in dense]


def _overlap(some: list[range], others: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)
