"""FP8 codes with a grid of scales, and the ways to rearrange them without rounding again.

Along dimension ``d``, scale ``i`` covers elements ``[i * block[d], (i + 1) * block[d])``, and the
last block may be short. An operation that cuts across blocks first divides them into smaller ones
that repeat their scale.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import PerBlock, PerGroup, PerRow

from float8comm import _compat
from float8comm.codec.grids import (
    INFER_BLOCK_SIZE,
    _dequantize,
    _dequantize_operator,
    _quantize,
    _quantize_operator,
    grid_shape,
)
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


_E4M3_VARIANTS = torch.float8_e4m3fn, torch.float8_e4m3fnuz


class Blocks(NamedTuple):
    qdata: Tensor
    scale: Tensor  # fp32, or the bytes of MXFP8's
    block: tuple[int, ...]
    # Uneven slices can give ranks different block sizes. This is set by the kind of operation and
    # not by its arguments, so that all ranks agree on when to compare theirs.
    block_size_may_differ: bool = False

    @staticmethod
    def quantize(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> "Blocks":
        # An operator costs more to call than a small tensor does to encode.
        call = _quantize_operator if _compat.is_being_traced(values) else _quantize
        qdata, scale = call(values.detach(), block, dtype)
        return Blocks(qdata, scale, tuple(block))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        call = _dequantize_operator if _compat.is_being_traced(self.qdata) else _dequantize
        return call(self.qdata, self.scale, self.block, dtype)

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
        """Returns the size of a block.

        That is 0, which every size divides, for a whole dimension.
        """
        if self.block[dim] or self.is_whole(dim):
            return self.block[dim]
        return int(self.qdata.size(dim) // self.scale.size(dim))

    def extents(self) -> tuple[int, ...]:
        return tuple(map(self.extent, range(self.qdata.ndim)))

    def has_grid_of(self, other: "Blocks") -> bool:
        """Returns whether a tensor of the same shape has the same blocks.

        Sizes do not matter where there is a single block.
        """
        return self.scale.shape == other.scale.shape and all(
            count <= 1 or self.extent(dim) == other.extent(dim)
            for dim, count in enumerate(self.scale.shape)
        )

    def refined(self, dim: int, size: int) -> "Blocks":
        """Returns it with blocks along ``dim`` that also end at every multiple of ``size``."""
        old = self.extent(dim)
        new = math.gcd(old, size)
        scale, count = self.scale, ceil_div(self.qdata.size(dim), new) if new else 1
        if not old:
            scale = scale.expand(_replaced(scale.shape, dim, count))
        elif new != old:
            scale = scale.repeat_interleave(old // new, dim).narrow(dim, 0, count)
        return self._replace(scale=scale, block=_replaced(self.block, dim, new))

    def refined_to(self, block: Sequence[int]) -> "Blocks":
        for dim, size in enumerate(block):
            if size and size != self.block[dim]:
                self = self.refined(dim, size)
        return self

    def per_element(self) -> "Blocks":
        return self.refined_to([1] * self.qdata.ndim)

    def cloned(self) -> "Blocks":
        return self._replace(qdata=self.qdata.clone(), scale=self.scale.contiguous().clone())

    def permuted(self, dims: list[int]) -> "Blocks":
        block = tuple(self.block[dim] for dim in dims)
        return Blocks(
            self.qdata.permute(dims), self.scale.permute(dims), block, self.block_size_may_differ
        )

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
        block = (*self.block[:dim], 1, *self.block[dim:])
        return Blocks(
            self.qdata.unsqueeze(dim), self.scale.unsqueeze(dim), block, self.block_size_may_differ
        )

    def expanded(self, shape: Sequence[int]) -> "Blocks":
        """Returns the tensor expanded to a ``shape`` that has no -1."""
        while self.qdata.ndim < len(shape):
            self = self.unsqueezed(0)
        sizes = zip(self.block, self.qdata.shape, shape, strict=True)
        block = tuple(size if old == new else INFER_BLOCK_SIZE for size, old, new in sizes)
        return Blocks(self.qdata.expand(shape), self.scale, block, block_size_may_differ=True)

    def rearranged(self, view: Callable[[Tensor], Tensor]) -> "Blocks":
        """Applies any view at all, at the cost of a scale for each element."""
        qdata, scale = view(self.qdata), view(self.per_element().scale)
        return Blocks(qdata, scale, (1,) * qdata.ndim, block_size_may_differ=True)

    def squeezed(self, dims: list[int]) -> "Blocks":
        block = tuple(size for dim, size in enumerate(self.block) if dim not in dims)
        return Blocks(
            self.qdata.squeeze(dims), self.scale.squeeze(dims), block, self.block_size_may_differ
        )

    def selected(self, dim: int, index: int) -> "Blocks":
        scale = self.scale.select(dim, 0 if self.is_whole(dim) else index // self.extent(dim))
        block = self.block[:dim] + self.block[dim + 1 :]
        return Blocks(self.qdata.select(dim, index), scale, block, self.block_size_may_differ)

    def sliced(self, dim: int, start: int, stop: int, step: int = 1) -> "Blocks":
        """Needs ``0 <= start <= stop <= size``."""
        along = (slice(None),) * dim
        qdata = self.qdata[(*along, slice(start, stop, step))]
        if self.is_whole(dim):
            return self._replace(qdata=qdata)
        if self.block[dim] == 1:
            scale = self.scale[(*along, slice(start, stop, step))]
            return self._replace(qdata=qdata, scale=scale)
        fine = self.refined(dim, int(start) if step == 1 else 1)
        size = fine.block[dim]
        scale = fine.scale[(*along, slice(start // size, ceil_div(stop, size), step))]
        return Blocks(qdata, scale, fine.block, block_size_may_differ=True)

    def is_cut_between_blocks(self, dim: int, start: int, stop: int, step: int = 1) -> bool:
        """Returns whether that slice shares no scale with the rest."""
        if (size := self.block[dim]) <= 1:
            return size == 1
        return (
            step == 1 and start % size == 0 and (stop % size == 0 or stop == self.qdata.size(dim))
        )

    def piece(self, dim: int, start: int, stop: int, size: int) -> "Blocks":
        """Returns one result of ``split``, with blocks of ``size``, at a cost like its own size."""
        if self.is_whole(dim) or self.block[dim] == 1:
            return self.sliced(dim, start, stop)
        if start == stop:  # perhaps at the very end, which is no multiple of the size
            return self.sliced(dim, 0, 0).refined(dim, size)
        first = start - start % self.extent(dim)
        near = self.sliced(dim, first, stop).refined(dim, size)
        return near.sliced(dim, start - first, stop - first)

    def split(self, dim: int, sizes: Sequence[int]) -> list["Blocks"]:
        """Pieces that all have the same block size."""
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
        old, qdata = self.qdata.shape, self.qdata.reshape(shape)
        if not any(self.block) and self.scale.numel() == 1:
            block = (INFER_BLOCK_SIZE,) * len(shape)
            return Blocks(
                qdata, self.scale.reshape([1] * len(shape)), block, self.block_size_may_differ
            )
        # The dimensions that both shapes end with keep their blocks.
        kept = 0
        while kept < min(len(old), len(shape)) and old[-1 - kept] == shape[-1 - kept]:
            kept += 1
        lead, new_lead = len(old) - kept, shape[: len(shape) - kept]
        tail_block, tail_grid = self.block[lead:], self.scale.shape[lead:]
        if all(
            b == 1 or old[dim] == 1 == self.scale.size(dim)
            for dim, b in enumerate(self.block[:lead])
        ):
            scale = self.scale.reshape(*new_lead, *tail_grid) if shape else self.scale.reshape(())
            return Blocks(
                qdata, scale, (1,) * len(new_lead) + tail_block, self.block_size_may_differ
            )
        if not qdata.numel():
            block = (1,) * len(new_lead) + tail_block
            return Blocks(qdata, self.scale.new_ones((*new_lead, *tail_grid)), block, True)
        # Among the rest, a scale covers a run of consecutive positions. Fit such runs to the shape.
        run, contiguous = 1, True
        for dim in reversed(range(lead)):
            self = self.refined(dim, int(old[dim]) if contiguous else 1)
            run *= self.block[dim]
            contiguous = self.block[dim] == old[dim] and contiguous
        block_reversed, contiguous = [], True
        for size in reversed(new_lead):
            block_reversed.append(math.gcd(run, size) if contiguous else 1)
            run //= block_reversed[-1]
            contiguous = block_reversed[-1] == size and contiguous
        block = tuple(reversed(block_reversed))
        scale = self.scale.reshape(-1, *tail_grid)
        scale = scale.repeat_interleave(run, 0) if run > 1 else scale
        scale = scale.reshape(*grid_shape(new_lead, block), *tail_grid)
        return Blocks(qdata, scale, block + tail_block, block_size_may_differ=True)


def concatenated(pieces: Sequence[Blocks], dim: int) -> Blocks:
    first, sizes = pieces[0], [piece.qdata.size(dim) for piece in pieces]
    block_size_may_differ = any(
        piece.block_size_may_differ or piece.block[dim] != 1 for piece in pieces
    )
    for other in range(first.qdata.ndim):
        if other != dim and len({(p.block[other], p.is_whole(other)) for p in pieces}) > 1:
            size = math.gcd(*(piece.extent(other) for piece in pieces))
            pieces, block_size_may_differ = [piece.refined(other, size) for piece in pieces], True
    symbolic = isinstance(sizes[0], torch.SymInt) and all(
        not p.block[dim] and p.scale.size(dim) == first.scale.size(dim) and size == sizes[0]
        for p, size in zip(pieces, sizes, strict=True)
    )
    if not symbolic and any(piece.block[dim] != 1 for piece in pieces):
        *inner, last = [piece for piece in pieces if piece.qdata.size(dim)] or pieces
        ends = [int(piece.qdata.size(dim)) for piece in inner]
        size = math.gcd(*ends, *(piece.extent(dim) for piece in (*inner, last)))
        size = size or int(last.qdata.size(dim)) or 1
        pieces = [piece.refined(dim, size) for piece in (*inner, last)]
    codes = torch.cat([piece.qdata.view(torch.uint8) for piece in pieces], dim)
    scale = torch.cat([piece.scale for piece in pieces], dim)
    return Blocks(codes.view(first.qdata.dtype), scale, pieces[0].block, block_size_may_differ)


def _replaced(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])
