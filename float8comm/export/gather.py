"""``gather_weights``: a sharded model's weights as FP8, for an inference engine or a checkpoint."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchao.quantization import PerBlock

from float8comm.blocks import with_size
from float8comm.codec.segment import ALIGNMENT, ceil_div
from float8comm.distributed.algorithms.gather import gather_bytes
from float8comm.distributed.transport.launch import launch, meter_for
from float8comm.export import drained, own_rank, shards
from float8comm.export.shards import SCALE_SUFFIX, Cut, Source
from float8comm.format import WireFormat, check_model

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
    shards.check_format(format)
    if dst is not None and type(dst) is not int:
        raise TypeError(f"dst={dst!r} must be a rank or None")
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if dst is not None and not 0 <= dst < ranks:
        raise ValueError(f"dst={dst} is not one of the {ranks} ranks")
    sources = shards.state_sources(model, format, filter_fn)
    shards.warn_of_interleaved([source for source in sources if source.format])
    return gather_sources(sources, dst)


def gather_sources(sources: Sequence[Source], dst: int | None) -> Iterator[tuple[str, Tensor]]:
    """Yields each source's whole values, or its codes and then its scales."""
    for source in sources:
        if dst is not None and source.mesh:
            shards.check_in_mesh(dst, source.name, source.mesh)
    return _finished_when_closed(_stream(sources, dst))


def gathered(name: str, tensor: Tensor) -> Tensor:
    """Returns a tensor's exact values, whole, on every rank that shares it."""
    return _start(shards.source_of(name, tensor), None)()[0]


def _finished_when_closed(stream: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    with drained(stream):
        for item in stream:  # noqa: UP028, since `yield from` would close the stream too
            yield item


def _stream(sources: Sequence[Source], dst: int | None) -> Iterator[tuple[str, Tensor]]:
    """Starts each tensor before it awaits the one before, so that the link stays busy."""
    started = list[tuple[str, _Finish]]()
    for index, source in enumerate(sources, 1):
        started.append((source.name, _start(source, dst)))
        while len(started) > (index < len(sources)):
            name, finish = started.pop(0)
            yield from zip((name, name + SCALE_SUFFIX), finish(), strict=False)


@torch.no_grad()
def _start(source: Source, dst: int | None) -> _Finish:
    shard, mesh, cuts = source.read(), source.mesh, source.cuts
    if source.format is None and isinstance(shard, Tensor):
        shard = shard.to(source.dtype)
    if mesh is None or not cuts:
        results = source.export_shard(shard) if dst in (None, own_rank()) else []
        return lambda: results
    own = shards.coordinates_of(own_rank(), mesh)
    goal = None if dst is None else shards.coordinates_of(dst, mesh)
    replicas = set(range(mesh.ndim)) - {cut.mesh_dim for cut in cuts}
    if own and goal and any(own[dim] != goal[dim] for dim in replicas):
        return lambda: []  # dst's own replica has all that it needs

    def join(tensors: list[Tensor], cut: Cut) -> _Finish:
        parts, size = [(tensors[0], cut)], source.block[cut.dim]
        if source.format is not None and cut.dim not in source.split_dims:
            length, full = ceil_div(cut.length, size), ceil_div(cut.full, size)
            parts.append((tensors[1], cut._replace(length=length, full=full)))
        root, kept = goal[cut.mesh_dim] if goal else None, tensors[len(parts) :]
        finish = _start_joining(parts, mesh.get_group(cut.mesh_dim), root, shard.itemsize)
        return lambda: joined + kept if (joined := finish()) else []

    # Undo the cuts, last first. With a dst, a rank drops out once it has handed its shard on.
    tensors = source.export_shard(shard)
    for cut in reversed(cuts[1:]):
        if not (tensors := join(tensors, cut)()):
            return lambda: []
    return join(tensors, cuts[0])


def _start_joining(
    parts: list[tuple[Tensor, Cut]], group: dist.ProcessGroup, root: int | None, itemsize: int
) -> _Finish:
    """Sends this rank's piece of each part in one message, padded to the longest piece.

    ``root`` is a rank of the group. ``itemsize`` is that of the first part before it was rounded.
    """
    shapes = [with_size(piece.shape, cut.dim, cut.full) for piece, cut in parts]
    dtypes, cuts = [piece.dtype for piece, _ in parts], [cut for _, cut in parts]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    rooms = [ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes]
    is_receiver = root in (None, group.rank())
    if not any(sizes):
        empty = [piece.new_empty(with_size(piece.shape, c.dim, c.length)) for piece, c in parts]
        return lambda: empty if is_receiver else []

    rows, row = (group.size(), group.rank()) if is_receiver else (1, 0)
    messages = parts[0][0].new_empty((rows, sum(rooms)), dtype=torch.uint8)
    slots = zip(messages.split(rooms, 1), sizes, shapes, dtypes, strict=True)
    # Each part, in every message. FP8 goes as bytes, which every operator takes.
    views = [
        room[:, :size].view(torch.uint8 if dtype.itemsize == 1 else dtype).view(rows, *shape)
        for room, size, shape, dtype in slots
    ]
    for view, (piece, cut) in zip(views, parts, strict=True):
        view[row].narrow(cut.dim, 0, piece.size(cut.dim)).copy_(piece.view(view.dtype))
    ratio = math.prod(shapes[0]) * itemsize / sum(rooms)
    work = _exchange(messages, messages[row], group, root, ratio)

    def finish() -> list[Tensor]:
        work.wait()
        found = zip(views, cuts, dtypes, strict=True) if is_receiver else ()
        return [_joined(view, cut).view(dtype) for view, cut, dtype in found]

    return finish


def _exchange(
    messages: Tensor, own: Tensor, group: dist.ProcessGroup, root: int | None, ratio: float
) -> dist.Work:
    if root is None:
        gather = partial(gather_bytes, messages=messages, ratio=ratio)
        work = launch("gather_weights", group, gather, [], [messages], async_op=True)
    else:
        is_root = group.rank() == root
        meter_for("gather_weights", group, own.device).add(0 if is_root else len(own), ratio, root)
        rows = list(messages.unbind()) if is_root else None
        work = dist.gather(own, rows, group=group, group_dst=root, async_op=True)
    assert work is not None
    return work


def _joined(pieces: Tensor, cut: Cut) -> Tensor:
    """Joins the pieces into memory of its own, in two copies however many ranks there are."""
    dim, length, full = cut.dim, cut.length, cut.full
    out, count = pieces.new_empty(with_size(pieces.shape[1:], dim, length)), length // full
    whole, rest = out.split([count * full, length - count * full], dim)
    whole.unflatten(dim, (count, full)).copy_(pieces[:count].movedim(0, dim))
    if rest.size(dim):
        rest.copy_(pieces[count].narrow(dim, 0, rest.size(dim)))
    return out
