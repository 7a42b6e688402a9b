"""FP8 codes with a grid of scales, and the ways to rearrange them without rounding again.

Along dimension ``d``, scale ``i`` covers elements ``[i * block[d], (i + 1) * block[d])``, and the
last block may be short. An operation that cuts across blocks first divides them into smaller ones
that repeat their scale.

[Note: one layout for every shard]
Ranks run one program on shards of different sizes, and must come to the same layout. So ``block``
follows from the format and the operations. A dimension keeps its block size when it has one
element or none, although another size would then describe it as well. Where sizes do matter, as
they do to a join or to a slice through a group, ``block_size_may_differ`` is set on every rank.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import PerBlock, PerGroup, PerRow

from float8comm.blocks import grids
from float8comm.blocks.grids import INFER_BLOCK_SIZE, grid_shape
from float8comm.codec.segment import Segment, ceil_div
from float8comm.format import E8M0, Granularity


def block_of(granularity: Granularity, ndim: int) -> tuple[int, ...]:
    if ndim and isinstance(granularity, PerBlock):
        return (*[1] * ndim, *granularity.block_size)[-ndim:]
    if ndim and isinstance(granularity, PerGroup):
        return (1,) * (ndim - 1) + (granularity.group_size,)
    if ndim and isinstance(granularity, PerRow):
        return (1,) * (ndim - 1) + (INFER_BLOCK_SIZE,)
    return (INFER_BLOCK_SIZE,) * ndim


def has_groups(block: Sequence[int]) -> bool:
    """Returns whether a scale covers several elements of a dimension, and not always all."""
    return max(block, default=0) > 1


_E4M3_VARIANTS = torch.float8_e4m3fn, torch.float8_e4m3fnuz


class Blocks(NamedTuple):
    qdata: Tensor
    scale: Tensor  # fp32, or the bytes of MXFP8's
    block: tuple[int, ...]
    # Groups and blocks have this from the start, since one rank alone may slice through them. Rows
    # and whole tensors get it by the kind of an operation. See [Note: one layout for every shard].
    block_size_may_differ: bool = False

    @staticmethod
    def quantize(
        values: Tensor, block: Sequence[int], dtype: torch.dtype, encode: Callable = grids.quantize
    ) -> "Blocks":
        qdata, scale = encode(values.detach(), block, dtype)
        return Blocks(qdata, scale, tuple(block), has_groups(block))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return grids.dequantize(self.qdata, self.scale, self.block, dtype)

    @property
    def wire_dtype(self) -> torch.dtype:
        """The type to give ``quantize`` for more codes and scales like these."""
        return E8M0 if self.scale.dtype == torch.uint8 else self.qdata.dtype

    def as_variant(self, dtype: torch.dtype) -> "Blocks":
        """Converts between e4m3fn and e4m3fnuz. Any other pair of types changes nothing.

        The same bits are worth half in ``fnuz``, so e4m3fn goes there exactly. The way back keeps
        the values, and rounds only those that are subnormal in e4m3fn.
        """
        pair = self.wire_dtype, dtype
        if pair == _E4M3_VARIANTS:
            return self._replace(qdata=(self.qdata.float() / 2).to(dtype), scale=self.scale * 2)
        if pair[::-1] == _E4M3_VARIANTS:
            return self._replace(qdata=self.qdata.float().to(dtype))
        return self

    def is_whole(self, dim: int) -> bool:
        """Returns whether one scale covers the dimension, however long it is."""
        return self.block[dim] == INFER_BLOCK_SIZE and self.scale.size(dim) == 1

    def extent(self, dim: int) -> int:
        """Returns the size of a block. For a whole dimension that is 0, which all sizes divide."""
        if self.block[dim] or self.is_whole(dim):
            return self.block[dim]
        return int(self.qdata.size(dim) // self.scale.size(dim))

    def extents(self) -> tuple[int, ...]:
        return tuple(map(self.extent, range(self.qdata.ndim)))

    def fitted_to(self, other: "Blocks") -> "Blocks | None":
        """Returns these values in ``other``'s blocks, unless that would round them again."""
        if self.wire_dtype != other.wire_dtype or self.qdata.shape != other.qdata.shape:
            return None
        fine = self.refined_to(other.extents())
        # Sizes do not matter where there is a single block.
        sizes = zip(fine.scale.shape, fine.extents(), other.extents(), strict=True)
        is_aligned = all(count <= 1 or ours == theirs for count, ours, theirs in sizes)
        return fine if is_aligned and fine.scale.shape == other.scale.shape else None

    def refined(self, dim: int, size: int) -> "Blocks":
        """Returns it with blocks along ``dim`` that also end at every multiple of ``size``."""
        old = self.extent(dim)
        new = math.gcd(old, size)
        scale, count = self.scale, ceil_div(self.qdata.size(dim), new) if new else 1
        if not old:
            scale = scale.expand(with_size(scale.shape, dim, count))
        elif new != old:
            scale = scale.repeat_interleave(old // new, dim).narrow(dim, 0, count)
        return self._replace(scale=scale, block=with_size(self.block, dim, new))

    def refined_to(self, block: Sequence[int]) -> "Blocks":
        for dim, size in enumerate(block):
            if size and size != self.block[dim]:
                self = self.refined(dim, size)
        return self

    def mapped(self, function: Callable[[Tensor], Tensor], block: Sequence[int]) -> "Blocks":
        """Does the same to the codes and to the scales, which leaves blocks of size ``block``."""
        qdata, scale = function(self.qdata), function(self.scale)
        return Blocks(qdata, scale, tuple(block), self.block_size_may_differ)

    def cloned(self, memory_format: torch.memory_format = torch.preserve_format) -> "Blocks":
        scale = self.scale.clone(memory_format=torch.contiguous_format)
        return self._replace(qdata=self.qdata.clone(memory_format=memory_format), scale=scale)

    def permuted(self, dims: list[int]) -> "Blocks":
        return self.mapped(lambda x: x.permute(dims), [self.block[dim] for dim in dims])

    def in_rows(self) -> tuple[list[int], Segment, "Blocks"]:
        """Returns an order of dimensions that makes blocks consecutive, and the kernels' form."""
        dims, shape = range(self.qdata.ndim), self.qdata.shape
        order = sorted(dims, key=lambda dim: shape[dim] / self.scale.shape[dim])
        wide = [dim for dim in order if self.scale.size(dim) < shape[dim]]
        row = group = math.prod(shape[dim] for dim in wide)
        if any(self.scale.size(dim) > 1 for dim in wide):
            row, group = shape[wide[-1]], self.extent(wide[-1]) or shape[wide[-1]]
            self = self.refined_to([int(dim in wide[:-1]) for dim in dims])
        segment = Segment.compressed(self.qdata.numel(), row, group, self.qdata.dtype)
        return order, segment, self.permuted(order)

    def unsqueezed(self, dim: int) -> "Blocks":
        return self.mapped(lambda x: x.unsqueeze(dim), (*self.block[:dim], 1, *self.block[dim:]))

    def expanded(self, shape: Sequence[int]) -> "Blocks":
        """Returns the tensor expanded to a ``shape`` that has no -1."""
        while self.qdata.ndim < len(shape):
            self = self.unsqueezed(0)
        sizes = zip(self.block, self.qdata.shape, shape, strict=True)
        block = tuple(b if b == 1 or old == new else INFER_BLOCK_SIZE for b, old, new in sizes)
        grid = [size if b == 1 else -1 for b, size in zip(block, shape, strict=True)]
        return self._replace(
            qdata=self.qdata.expand(shape), scale=self.scale.expand(grid), block=block
        )

    def rearranged(self, view: Callable[[Tensor], Tensor]) -> "Blocks":
        """Applies any view at all, at the cost of a scale for each of the view's elements."""
        qdata, shape = view(self.qdata), self.qdata.shape
        if not qdata.numel():
            return Blocks(qdata, self.scale.new_ones(qdata.shape), (1,) * qdata.ndim, True)
        # Where each element would lie, if the base were contiguous.
        in_base = view(qdata.new_empty(shape, device="meta"))
        position = qdata.new_zeros((), dtype=torch.int64).add(in_base.storage_offset())
        for size, stride in zip(in_base.shape, in_base.stride(), strict=True):
            position = position.unsqueeze(-1) + _multiples(stride, size, qdata)
        index = torch.zeros_like(position)
        for dim, size in enumerate(shape):
            along = position // math.prod(shape[dim + 1 :]) % size
            index = index * self.scale.size(dim) + along // (self.extent(dim) or size)
        return Blocks(qdata, self.scale.take(index), (1,) * qdata.ndim, block_size_may_differ=True)

    def squeezed(self, dims: list[int]) -> "Blocks":
        block = [size for dim, size in enumerate(self.block) if dim not in dims]
        return self.mapped(lambda x: x.squeeze(dims), block)

    def selected(self, dim: int, index: int) -> "Blocks":
        scale = self.scale.select(dim, 0 if self.is_whole(dim) else index // self.extent(dim))
        block = self.block[:dim] + self.block[dim + 1 :]
        return Blocks(self.qdata.select(dim, index), scale, block, self.block_size_may_differ)

    def sliced(self, dim: int, start: int, stop: int, step: int = 1, size: int = 0) -> "Blocks":
        """Needs ``0 <= start <= stop <= length``. ``size`` chooses smaller blocks."""
        along = (slice(None),) * dim
        qdata = self.qdata[(*along, slice(start, stop, step))]
        if self.is_whole(dim):
            return self._replace(qdata=qdata)
        if self.block[dim] == 1:
            return self._replace(qdata=qdata, scale=self.scale[(*along, slice(start, stop, step))])
        old = self.extent(dim)
        new = size or (math.gcd(old, int(start)) if step == 1 else 1)
        if new == old and step == 1:
            first = start // old
            scale = self.scale[(*along, slice(first, first + ceil_div(stop - start, old)))]
        else:
            starts = start + _multiples(step * new, ceil_div(stop - start, step * new), qdata)
            scale = self.scale.index_select(dim, starts // old)
        return Blocks(qdata, scale, with_size(self.block, dim, new), block_size_may_differ=True)

    def is_cut_between_blocks(self, dim: int, start: int, stop: int, step: int = 1) -> bool:
        """Returns whether that slice shares no scale with the rest."""
        if (size := self.block[dim]) <= 1:
            return size == 1
        ends_a_block = stop % size == 0 or stop == self.qdata.size(dim)
        return step == 1 and start % size == 0 and ends_a_block

    def split(self, dim: int, sizes: Sequence[int]) -> list["Blocks"]:
        """Returns pieces that all have the same block size."""
        count = self.scale.size(dim)
        if self.is_whole(dim):
            return [self._replace(qdata=qdata) for qdata in self.qdata.split(list(sizes), dim)]
        if not self.block[dim] and count % len(sizes) == 0 and all(s == sizes[0] for s in sizes):
            fine, counts = self, [count // len(sizes)] * len(sizes)
        elif self.block[dim] == 1:
            fine, counts = self, list(sizes)
        else:
            starts = [start for start in accumulate(sizes) if start < self.qdata.size(dim)]
            fine = self.refined(dim, math.gcd(*starts))._replace(block_size_may_differ=True)
            counts = [ceil_div(size, fine.block[dim]) for size in sizes]
        pairs = zip(fine.qdata.split(list(sizes), dim), fine.scale.split(counts, dim), strict=True)
        return [fine._replace(qdata=qdata, scale=scale) for qdata, scale in pairs]

    def padded(self, dim: int, length: int) -> "Blocks":
        """Appends zeros along ``dim``, up to ``length``."""
        if length == self.qdata.size(dim):
            return self
        self = self.refined(dim, 0)
        later = [0, 0] * (self.qdata.ndim - 1 - dim)
        codes = F.pad(self.qdata.view(torch.uint8), [*later, 0, length - self.qdata.size(dim)])
        added = grid_shape(codes.shape, self.block)[dim] - self.scale.size(dim)
        scale = F.pad(self.scale, [*later, 0, added], value=1.0)
        return self._replace(qdata=codes.view(self.qdata.dtype), scale=scale)

    def reshaped(self, shape: Sequence[int]) -> "Blocks":
        """Returns the tensor in a ``shape`` that has no -1."""
        qdata, block, grid = self.qdata.reshape(shape), list(self.block), list(self.scale.shape)
        if not shape or (not any(block) and self.scale.numel() == 1):
            scale, whole = self.scale.reshape([1] * len(shape)), (INFER_BLOCK_SIZE,) * len(shape)
            return Blocks(qdata, scale, whole, self.block_size_may_differ)
        scale, may_differ = self.scale, self.block_size_may_differ
        for dims, sizes in _regrouped(self.qdata.shape, shape):
            if set(block[dims]) == {1}:
                block[dims], grid[dims] = [1] * len(sizes), sizes
            elif not any(block[dims]) and set(grid[dims]) == {1}:
                block[dims], grid[dims] = [INFER_BLOCK_SIZE] * len(sizes), [1] * len(sizes)
            else:
                scale, runs = self._replace(scale=scale)._in_runs(dims, sizes)
                block[dims], grid[dims], may_differ = runs, grid_shape(sizes, runs), True
        # Only a tensor with no elements can have another number of scales.
        scale = scale.reshape(grid) if scale.numel() == math.prod(grid) else scale.new_ones(grid)
        return Blocks(qdata, scale, tuple(block), may_differ)

    def _in_runs(self, dims: slice, sizes: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Returns the scales, in order, and the blocks for reshaping ``dims`` to ``sizes``.

        A scale then covers a run of consecutive elements, or with a run of 0 all of them. The last
        run may be short, so the size of the first dimension matters on neither side.
        """
        first, last, fine = dims.start, dims.stop - 1, self
        # A run takes in the dimensions that one scale covers, and then one block of the next.
        run, dim = 1, last
        while dim > first and not 0 < self.extent(dim) < (self.qdata.size(dim) or math.inf):
            run, dim = run * int(self.qdata.size(dim)), dim - 1
        size = self.extent(dim)
        if dim > first:
            size = math.gcd(size, int(self.qdata.size(dim)))
            fine = self.refined_to([*[0] * first, *[1] * (dim - first), size])
        # The new blocks take as much of a run as they can. Its scale is repeated for the rest.
        run, block = run * size, [1] * len(sizes)
        for dim in reversed(range(len(sizes))):
            block[dim] = math.gcd(run, int(sizes[dim])) if dim and run else run
            run //= block[dim] or 1
            if run and block[dim] != sizes[dim]:
                break
        if fine.scale is self.scale and run <= 1:
            return self.scale, block
        # Always a copy, so that the view is read-only even where there was one row to repeat for.
        scale = fine.scale.flatten(first, last).repeat_interleave(run or 1, first)
        count = math.prod(grid_shape(sizes, block))
        return scale[(*[slice(None)] * first, slice(count))], block


def _regrouped(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, Sequence[int]]]:
    """Yields the dimensions that a reshape merges or splits, and their new sizes, last first.

    The first dimensions of the two shapes always go together, so that one row is treated as many.
    """
    i, j = len(old), len(new)
    while i:
        old_stop, new_stop, i, j = i, j, i - 1, j - 1
        old_count, new_count = old[i], new[j]
        while i and j and old_count != new_count:
            if not new_count or 0 < old_count < new_count:
                i, old_count = i - 1, old_count * old[i - 1]
            else:
                j, new_count = j - 1, new_count * new[j - 1]
        # An empty shard's 0 hides what it was merged with, but the earlier dimensions show it.
        while i and j and not old_count and (more := math.prod(old[:i]) - math.prod(new[:j])):
            i, j = (i - 1, j) if more > 0 else (i, j - 1)
        # A shard of one column may be any of several new dimensions of 1, so all take its blocks.
        while old_count == 1 and j > i and _ones_at_end(new[:j]) > _ones_at_end(old[:i]):
            j -= 1
        if not (i and j):
            i = j = 0
        if old_stop - i > 1 or new_stop - j > 1:
            yield slice(i, old_stop), new[j:new_stop]


def _ones_at_end(shape: Sequence[int]) -> int:
    return next((count for count, size in enumerate(reversed(shape)) if size != 1), len(shape))


def concatenated(pieces: Sequence[Blocks], dim: int) -> Blocks:
    first, sizes = pieces[0], [piece.qdata.size(dim) for piece in pieces]
    has_runs = any(piece.block[dim] != 1 for piece in pieces)
    block_size_may_differ = has_runs or any(piece.block_size_may_differ for piece in pieces)
    for other in range(first.qdata.ndim):
        if other != dim and len({(p.block[other], p.is_whole(other)) for p in pieces}) > 1:
            size = math.gcd(*(piece.extent(other) for piece in pieces))
            pieces, block_size_may_differ = [piece.refined(other, size) for piece in pieces], True
    symbolic = isinstance(sizes[0], torch.SymInt) and all(
        not p.block[dim] and p.scale.size(dim) == first.scale.size(dim) and size == sizes[0]
        for p, size in zip(pieces, sizes, strict=True)
    )
    if has_runs and not symbolic:
        *inner, last = [piece for piece in pieces if piece.qdata.size(dim)] or pieces
        ends = [int(piece.qdata.size(dim)) for piece in inner]
        size = math.gcd(*ends, *(piece.extent(dim) for piece in (*inner, last)))
        size = size or int(last.qdata.size(dim)) or 1
        pieces = [piece.refined(dim, size) for piece in (*inner, last)]
    codes = torch.cat([piece.qdata.view(torch.uint8) for piece in pieces], dim)
    scale = torch.cat([piece.scale for piece in pieces], dim)
    return Blocks(codes.view(first.qdata.dtype), scale, pieces[0].block, block_size_may_differ)


def _multiples(step: int, count: int, like: Tensor) -> Tensor:
    """Is ``arange``, but fake if ``like`` is: the compiler replays views outside its fake mode."""
    return like.new_full((count,), step, dtype=torch.int64).cumsum(0) - step


def with_size(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])
