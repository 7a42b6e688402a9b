"""``gather_weights``: a sharded model's weights as FP8, for an inference engine or a checkpoint."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchao.quantization import PerBlock

from float8comm.codec.segment import ALIGNMENT, ceil_div
from float8comm.distributed.algorithms.gather import gather_bytes
from float8comm.distributed.transport.launch import launch
from float8comm.export.shards import (
    SCALE_SUFFIX,
    Source,
    check_format,
    check_in_mesh,
    place_of,
    source_of,
    state_sources,
    warn_of_interleaved,
)
from float8comm.format import WireFormat, check_model
from float8comm.tracking import TrafficMeter

_DEFAULT_FORMAT = WireFormat(granularity=PerBlock([128, 128]))

# Waits, and gives a tensor, or its codes and scales; or nothing, on a rank that is not dst.
_Finish = Callable[[], list[Tensor]]


def gather_weights(
    model: nn.Module,
    *,
    format: WireFormat = _DEFAULT_FORMAT,
    dst: int | None = None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yields ``(name, tensor)`` for a sharded model's whole state dict, a few tensors at a time.

    A chosen weight comes as FP8 codes under its name, and then fp32 scales under
    ``name + "_scale_inv"``, as in Hugging Face's fine-grained FP8 checkpoints: a value is its code
    times its block's scale. The rest comes exact. Every rank must iterate. One that leaves its
    loop early first does its part for the remaining tensors, so that the others can finish.

    1. Ranks that share a block agree on its maximum.
    2. Each rounds its shard, to the bits that it would have in the whole tensor.
    3. Codes and scales are gathered, while the next tensor is rounded.

    Args:
        model: sharded by FSDP2, tensor parallelism, both or neither. It needs no ``quantize_``.
        format: unrotated FP8, with nearest rounding. A dtype of ``None`` is e4m3fn, on any GPU.
        dst: the global rank that alone gets the tensors. The others then yield nothing.
        filter_fn: chooses the weights, as in ``quantize_``. Without it, convolutions come exact.

    Raises:
        TypeError: an argument has the wrong type, or a chosen weight is not fp32, bf16 or fp16.
        ValueError: the format is not unrotated FP8 with nearest rounding, ``dst`` holds no shard
            of some tensor, or the model is on the meta device.
    """
    check_model(model)
    check_format(format)
    if dst is not None and type(dst) is not int:
        raise TypeError(f"dst={dst!r} must be a rank or None")
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if dst is not None and not 0 <= dst < ranks:
        raise ValueError(f"dst={dst} is not one of the {ranks} ranks")
    sources = state_sources(model, format, filter_fn)
    warn_of_interleaved([source for source in sources if source.format])
    return gather_sources(sources, dst)


def gather_sources(sources: Sequence[Source], dst: int | None) -> Iterator[tuple[str, Tensor]]:
    """Yields each source's whole values, or its codes and then its scales."""
    for source in sources:
        if dst is not None and source.mesh:
            check_in_mesh(dst, source.name, source.mesh)
    return _finished_when_closed(_stream(sources, dst))


def gathered(name: str, tensor: Tensor) -> Tensor:
    """Returns a tensor's exact values, whole, on every rank that shares it."""
    return _start(source_of(name, tensor), None)()[0]


def _finished_when_closed(stream: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    try:
        for item in stream:  # noqa: UP028, since `yield from` would close the stream too
            yield item
    except GeneratorExit:
        deque(stream, maxlen=0)


def _stream(sources: Sequence[Source], dst: int | None) -> Iterator[tuple[str, Tensor]]:
    """Starts each tensor before it awaits the one before, so that the link stays busy."""
    started = deque[tuple[str, _Finish]]()
    for index, source in enumerate(sources, 1):
        started.append((source.name, _start(source, dst)))
        while len(started) > (index < len(sources)):
            name, finish = started.popleft()
            yield from zip((name, name + SCALE_SUFFIX), finish(), strict=False)


def _nothing() -> list[Tensor]:
    return []


@torch.no_grad()
def _start(source: Source, dst: int | None) -> _Finish:
    shard, mesh, sharding = source.read(), source.mesh, source.sharding
    if source.format is None and isinstance(shard, Tensor):
        shard = shard.to(source.dtype)
    if mesh is None or sharding is None:
        if dist.is_initialized() and dst not in (None, dist.get_rank()):
            return _nothing
        results = source.export_shard(shard)
        return lambda: results
    cuts, place = sharding.cuts, mesh.get_coordinate()
    assert place is not None
    goal = None if dst is None else place_of(dst, mesh)
    replicas = set(range(mesh.ndim)) - {cut.mesh_dim for cut in cuts}
    if goal is not None and any(place[dim] != goal[dim] for dim in replicas):
        return _nothing  # dst's own replica has all that it needs
    groups, block, tensors = mesh.get_all_groups(), source.block, source.export_shard(shard)
    is_split, itemsize = sharding.splits_blocks(block), shard.itemsize

    def join(tensors: list[Tensor], index: int) -> _Finish:
        mesh_dim, dim, length, full = cuts[index]
        parts, size = [Part(tensors[0], full, length)], block[dim]
        if source.format is not None and not is_split[dim]:
            parts.append(Part(tensors[1], ceil_div(full, size), ceil_div(length, size)))
        root, kept = None if goal is None else goal[mesh_dim], tensors[len(parts) :]
        finish = start_joining(parts, dim, groups[mesh_dim], root, itemsize)
        return lambda: joined + kept if (joined := finish()) else []

    # Undo the cuts, last first. With a dst, a rank drops out once it has handed its shard on.
    for index in reversed(range(1, len(cuts))):
        if not (tensors := join(tensors, index)()):
            return _nothing
    return join(tensors, 0) if cuts else lambda: tensors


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
    work = _exchange(messages, own, group, root, math.prod(shapes[0]) * itemsize / len(own))

    def finish() -> list[Tensor]:
        work.wait()
        if not is_receiver:
            return []
        found = zip(places(messages), lengths, dtypes, strict=True)
        return [_joined(pieces, dim, length).view(dtype) for pieces, length, dtype in found]

    return finish


def _carrier(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.itemsize == 1 else dtype


def _exchange(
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
