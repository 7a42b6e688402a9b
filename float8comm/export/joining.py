"""Joins shards, as bytes, on every rank or on one."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm.codec.segment import ALIGNMENT, ceil_div
from float8comm.distributed.algorithms.gather import gather_bytes
from float8comm.distributed.transport.launch import launch
from float8comm.tracking import TrafficMeter


class Part(NamedTuple):
    """A rank's piece of a tensor that its group has cut along one dimension."""

    piece: Tensor
    full: int  # the length of the longest piece
    length: int  # of all together


def start_joining(
    parts: Sequence[Part], dim: int, group: dist.ProcessGroup, root: int | None, itemsize: int
) -> Callable[[], list[Tensor]]:
    """Sends the parts in one message. The result waits, and gives each joined, or nothing.

    ``root`` is a rank of the group. ``itemsize`` is that of the first part before it was rounded.
    """
    like, ranks = parts[0].piece, group.size()
    shapes = [(*p.piece.shape[:dim], p.full, *p.piece.shape[dim + 1 :]) for p in parts]
    dtypes, lengths = [part.piece.dtype for part in parts], [part.length for part in parts]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    rooms = [ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes]

    def places(messages: Tensor) -> list[Tensor]:
        """Returns each part in each message. FP8 goes as bytes, which every operator takes."""
        found = zip(messages.split(rooms, 1), sizes, shapes, dtypes, strict=True)
        return [
            room[:, :size].view(_carrier(dtype)).view(len(messages), *shape)
            for room, size, shape, dtype in found
        ]

    is_receiver = root in (None, group.rank())
    messages = like.new_empty((ranks if is_receiver else 1, sum(rooms)), dtype=torch.uint8)
    if not messages.numel():
        empty = [
            like.new_empty((*shape[:dim], length, *shape[dim + 1 :]), dtype=dtype)
            for shape, length, dtype in zip(shapes, lengths, dtypes, strict=True)
        ]
        return lambda: empty if is_receiver else []
    own = messages[group.rank() if is_receiver else 0]
    for place, (piece, _, _) in zip(places(own[None]), parts, strict=True):
        place[0].narrow(dim, 0, piece.size(dim)).copy_(piece.view(place.dtype))
    work = _start(messages, own, group, root, math.prod(shapes[0]) * itemsize / len(own))

    def finish() -> list[Tensor]:
        work.wait()
        if not is_receiver:
            return []
        found = zip(places(messages), lengths, dtypes, strict=True)
        return [_joined(pieces, dim, length).view(dtype) for pieces, length, dtype in found]

    return finish


def _carrier(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.itemsize == 1 else dtype


def _start(
    messages: Tensor, own: Tensor, group: dist.ProcessGroup, root: int | None, ratio: float
) -> dist.Work:
    if root is None:
        work = launch(
            "gather_weights",
            group,
            lambda call: gather_bytes(call, messages, ratio),
            [],
            [messages],
            async_op=True,
        )
    else:
        is_root = group.rank() == root
        TrafficMeter("gather_weights").add(0 if is_root else len(own), ratio)
        rows = list(messages.unbind()) if is_root else None
        work = dist.gather(own, rows, group=group, group_dst=root, async_op=True)
    assert work is not None
    return work


def _joined(pieces: Tensor, dim: int, length: int) -> Tensor:
    """Joins the pieces into memory of its own, in two copies however many ranks there are."""
    full, shape = pieces.size(dim + 1), list(pieces.shape[1:])
    shape[dim] = length
    out, count = pieces.new_empty(shape), length // full
    whole, rest = out.split([count * full, length - count * full], dim)
    whole.unflatten(dim, (count, full)).copy_(pieces[:count].movedim(0, dim))
    if rest.size(dim):
        rest.copy_(pieces[count].narrow(dim, 0, rest.size(dim)))
    return out
