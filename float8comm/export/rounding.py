"""Rounds a shard to the very codes that it would have in the whole tensor."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm.blocks.blocks import Blocks
from float8comm.blocks.grids import block_amax, grid_shape
from float8comm.codec.segment import ceil_div
from float8comm.distributed.transport.state import own_calls
from float8comm.export.sharding import Sharding
from float8comm.tracking import TrafficMeter, all_reduce_bytes


def round_shard(
    shard: Tensor,
    sharding: Sharding,
    shape: Sequence[int],
    block: Sequence[int],
    dtype: torch.dtype,
    groups: Sequence[dist.ProcessGroup],
) -> tuple[Tensor, Tensor]:
    """Returns its codes and scales. Along a dimension whose blocks are split, those are everyone's.

    ``shape`` is the whole tensor's, ``block`` gives every size, and ``groups`` are the mesh's.
    """
    is_split = sharding.splits_blocks(block)
    if not any(is_split):
        return Blocks.quantize(shard, block, dtype)[:2]
    grid = grid_shape(
        [n if s else m for n, m, s in zip(shape, shard.shape, is_split, strict=True)], block
    )
    amax, own = shard.new_zeros(grid, dtype=torch.float32), [slice(None)] * shard.ndim
    codes = shard.new_empty(shard.shape, dtype=dtype)
    if shard.numel():
        frame = _Frame(shard, sharding.starts, block, is_split)
        for dim in frame.dims:
            first = sharding.starts[dim] // block[dim]
            own[dim] = slice(first, first + ceil_div(frame.values.size(dim), frame.block[dim]))
        amax[tuple(own)] = block_amax(frame.values.abs(), frame.block)
    if amax.numel():
        for cut in sharding.cuts:
            if is_split[cut.dim]:
                _share_largest(amax, groups[cut.mesh_dim])
    if shard.numel():
        codes = frame.rounded(amax[tuple(own)], dtype)
    return codes, Blocks.quantize(amax, [1] * amax.ndim, dtype).scale


def _share_largest(amax: Tensor, group: dist.ProcessGroup) -> None:
    """Takes the maximum over the ranks.

    Integers sort like the floats, but put NaN on top on every backend.
    """
    TrafficMeter("gather_weights").add(all_reduce_bytes(amax.nbytes, group.size()), 1.0)
    with own_calls:
        dist.all_reduce(amax.abs_().view(torch.int32), dist.ReduceOp.MAX, group)


class _Frame:
    """A shard with a margin where its blocks go on to other ranks.

    Each such block's true maximum is put in the margin, so the usual kernels find the right scale.
    """

    def __init__(
        self, shard: Tensor, starts: Sequence[int], block: Sequence[int], is_split: Sequence[bool]
    ) -> None:
        self.dims = [dim for dim, split in enumerate(is_split) if split]
        self.block, shape = list(block), list(shard.shape)
        self._inside, self._margins = [slice(None)] * shard.ndim, list[tuple[int, int]]()
        for dim in self.dims:
            length, before = shard.size(dim), starts[dim] % block[dim]
            if before + length < block[dim]:  # as with many ranks, so keep the margin thin
                before, self.block[dim] = 0, length + 1
            after = int((before + length) % self.block[dim] > 0)
            self._inside[dim], shape[dim] = slice(before, before + length), before + length + after
            self._margins += [(dim, side) for side, size in ((0, before), (-1, after)) if size]
        self.values = shard.new_zeros(shape)
        self.values[tuple(self._inside)] = shard

    def rounded(self, amax: Tensor, dtype: torch.dtype) -> Tensor:
        for dim, side in self._margins:
            places: list[slice | int] = [slice(None, None, size) for size in self.block]
            places[dim] = side
            self.values[tuple(places)] = amax.select(dim, side)
        return Blocks.quantize(self.values, self.block, dtype).qdata[tuple(self._inside)]
