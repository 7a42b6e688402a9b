"""Keeps exact and compressed calls in order where one uses the other's tensors.

NCCL runs a group's calls in order, so a program may start one on the result of another without
waiting. Compressed calls run on a stream or thread of their own, and would not be in that order.
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm._compat.c10d_operators import Request


class _Unfinished(NamedTuple):
    thread_id: int
    group_id: int
    work: dist.Work
    is_compressed: bool
    written: list[range]
    read: list[range]


_lock = threading.Lock()
unfinished: list[_Unfinished] = []  # it also keeps each work alive until Python has been handed it


def remember(request: Request, work: dist.Work, is_compressed: bool) -> None:
    with _lock:
        unfinished.append(
            _Unfinished(
                threading.get_ident(), id(request.group), work, is_compressed, *_addresses(request)
            )
        )


def forget(work: dist.Work) -> None:
    with _lock:
        unfinished[:] = [call for call in unfinished if call.work is not work]


def forget_finished() -> None:
    """Drops the works that have finished.

    Another thread's work may still be on its way to that thread's caller, so it stays.
    """
    own = threading.get_ident()
    with _lock:
        unfinished[:] = [c for c in unfinished if c.thread_id != own or not c.work.is_completed()]


def wait_for_conflicts(request: Request, kinds: set[bool]) -> None:
    """Waits for earlier calls that use the same memory.

    ``kinds`` says whether the request has compressed transfers, exact ones, or both.
    """
    forget_finished()
    group_id = id(request.group)
    if others := [c for c in unfinished if c.group_id == group_id and kinds != {c.is_compressed}]:
        written, read = _addresses(request)
        for call in others:
            if _overlap(call.written, written + read) or _overlap(call.read, written):
                call.work.wait()


def _addresses(request: Request) -> tuple[list[range], list[range]]:
    outputs, inputs = zip(*request.transfers, strict=True) if request.transfers else ((), ())
    return _spans(outputs), _spans(inputs)


def _spans(lists: Iterable[list[Tensor]]) -> list[range]:
    dense = [tensor for tensors in lists for tensor in tensors if tensor.layout == torch.strided]
    return [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in dense]


def _overlap(some: list[range], others: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)
