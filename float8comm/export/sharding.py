"""Where a DTensor's shard lies in the whole tensor, worked out from shapes alone."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed.tensor import DTensor

from float8comm import _compat
from float8comm.codec.segment import ceil_div


class Box(NamedTuple):
    """A part of a tensor that is one run of indices in each dimension."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + n) for start, n in zip(*self, strict=True))

    def in_blocks(self, block: Sequence[int]) -> "Box":
        """Returns the box of its scales, if it starts where a block does."""
        starts = tuple(start // size for start, size in zip(self.starts, block, strict=True))
        return Box(starts, tuple(map(ceil_div, self.shape, block)))

    def spanning(self, dim: int, length: int) -> "Box":
        """Returns the box widened to the whole of one dimension."""
        starts, shape = list(self.starts), list(self.shape)
        starts[dim], shape[dim] = 0, length
        return Box(tuple(starts), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.starts, other.starts))
        ends = (min(a.stop, b.stop) for a, b in zip(self.slices, other.slices, strict=True))
        shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, shape) if all(n > 0 for n in shape) else None

    def within(self, outer: "Box") -> "Box":
        """Returns the same part, counted from the start of ``outer``."""
        return Box(tuple(a - b for a, b in zip(self.starts, outer.starts, strict=True)), self.shape)


class Cut(NamedTuple):
    """One mesh dimension's division of a stretch of a tensor's dimension, as by ``torch.chunk``."""

    mesh_dim: int
    dim: int
    length: int  # of the stretch that this rank's group shares
    full: int  # of each piece but the last ones, which may be short or empty


class Sharding(NamedTuple):
    cuts: list[Cut]  # in the order that they were made
    starts: list[int]  # of this rank's shard
    shape: list[int]
    # For each dimension, lengths whose sums give the start of every rank's shard.
    strides: list[set[int]]

    @property
    def box(self) -> Box:
        return Box(tuple(self.starts), tuple(self.shape))

    def splits_blocks(self, block: Sequence[int]) -> list[bool]:
        """Returns, for each dimension, whether ranks share a block.

        All ranks get the same answer.
        """
        pairs = zip(self.strides, block, strict=True)
        return [any(not size or stride % size for stride in strides) for strides, size in pairs]


def sharding_of(x: DTensor) -> Sharding | None:
    """Returns where the shard lies, or ``None`` if it holds partial sums or is interleaved."""
    if (order := _order_of_cuts(x)) is None:
        return None
    mesh, place = x.device_mesh, x.device_mesh.get_coordinate()
    assert place is not None
    shape, lengths = list(x.shape), [{size} for size in x.shape]  # this rank's, and every rank's
    sharding = Sharding([], [0] * x.ndim, shape, [set() for _ in shape])
    for mesh_dim, dim in order:
        ranks = mesh.size(mesh_dim)
        full = ceil_div(shape[dim], ranks)
        sharding.cuts.append(Cut(mesh_dim, dim, shape[dim], full))
        start = min(place[mesh_dim] * full, shape[dim])
        sharding.starts[dim] += start
        shape[dim] = min(full, shape[dim] - start)
        pieces = [(length, ceil_div(length, ranks)) for length in lengths[dim] if length]
        sharding.strides[dim].update(piece for length, piece in pieces if piece < length)
        lengths[dim] = {n for length, piece in pieces for n in (piece, length % piece)}
    local = _compat.local_tensor(x)
    if list(local.shape) != shape and (local.numel() or 0 not in shape):
        raise ValueError(
            f"a DTensor of shape {tuple(x.shape)} and placements {x.placements} should have a "
            f"shard of shape {tuple(shape)} on this rank, but has {tuple(local.shape)}"
        )
    return sharding


def _order_of_cuts(x: DTensor) -> list[tuple[int, int]] | None:
    """Returns the cuts in the order that they were made.

    Mesh dimensions cut from left to right, except that FSDP2 cuts after tensor parallelism.
    """
    mesh, by_dim = x.device_mesh, [list[int]() for _ in x.shape]
    for mesh_dim, placement in reversed(list(enumerate(x.placements))):
        if placement.is_replicate() or mesh.size(mesh_dim) == 1:
            continue
        if (factor := _compat.split_factor(placement)) is None:
            return None
        order, earlier, pieces = by_dim[placement.dim], 0, 1  # type: ignore[attr-defined]
        while pieces < factor and earlier < len(order):
            earlier, pieces = earlier + 1, pieces * mesh.size(order[earlier])
        if pieces != factor:
            return None
        order.insert(earlier, mesh_dim)
    return [(mesh_dim, dim) for dim, order in enumerate(by_dim) for mesh_dim in order]
