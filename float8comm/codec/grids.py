"""Rounds a tensor to codes with a grid of scales, and back, on the kernels."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from float8comm import _compat, codec
from float8comm.codec.segment import Segment, ceil_div
from float8comm.format import INT4, LARGEST_BLOCK

# A block size that is left to the shapes: the dimension divides evenly among its scales. That is
# one scale, except under torch.compile, where a block's size may be symbolic.
EVEN = 0


def grid_shape(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [ceil_div(size, b) if b else 1 for size, b in zip(shape, block, strict=True)]


def _row_segment(shape: Sequence[int], block: Sequence[int], dtype: torch.dtype) -> Segment | None:
    """The kernels' form of a grid, if it has one."""
    numel = math.prod(shape)
    if not any(block):
        return Segment.compressed(numel, numel, numel, dtype)
    if all(size == 1 for size in block[:-1]):
        return Segment.compressed(numel, shape[-1], block[-1] or shape[-1], dtype)
    *lead, height, width = block
    # A stack of matrices is one tall matrix, if no block would then straddle two of them.
    is_matrix = all(size == 1 for size in lead) and (
        math.prod(shape[:-2]) == 1 or (height and shape[-2] % height == 0)
    )
    if is_matrix and 0 < height <= LARGEST_BLOCK and 0 < width <= LARGEST_BLOCK and dtype != INT4:
        return Segment.blocked(numel, shape[-1], (height, width), dtype)
    return None


def _quantize(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    grid = grid_shape(values.shape, block)
    if not values.numel():
        return values.new_empty(values.shape, dtype=dtype), values.new_ones(
            grid, dtype=torch.float32
        )
    if segment := _row_segment(values.shape, block, dtype):
        codes, scales = codec.quantize(segment, values)
        return codes, scales.view(grid)
    # Any other grid: make each block a row.
    sizes = [b or size for b, size in zip(block, values.shape, strict=True)]
    padding = [n for b, size in zip(sizes, values.shape, strict=True) for n in (-size % b, 0)]
    padded = F.pad(values, padding[::-1])
    tiles = padded.reshape([n for pair in zip(grid, sizes, strict=True) for n in pair])
    order = [*range(0, tiles.ndim, 2), *range(1, tiles.ndim, 2)]
    row = math.prod(sizes)
    codes, scales = codec.quantize(
        Segment.compressed(padded.numel(), row, row, dtype), tiles.permute(order)
    )
    codes = codes.permute([order.index(dim) for dim in range(tiles.ndim)]).reshape(padded.shape)
    return codes[tuple(map(slice, values.shape))].contiguous(), scales.view(grid)


_quantize_operator = _compat.custom_op("quantize")(_quantize)


@_quantize_operator.register_fake
def _(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = values.new_empty(grid_shape(values.shape, block), dtype=torch.float32)
    return values.new_empty(values.shape, dtype=dtype), scale


def _dequantize(qdata: Tensor, scale: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(qdata, dtype=dtype)
    if not out.numel():
        return out
    segment = _row_segment(qdata.shape, block, qdata.dtype) if out.is_contiguous() else None
    if segment and segment.scale_count == scale.numel():
        codec.dequantize(segment, qdata, scale, out)
        return out
    # Work in the order of memory, so that a transposed tensor needs no copy.
    order = sorted(range(out.ndim), key=out.stride().__getitem__, reverse=True)
    qdata, scale, sizes = qdata.permute(order), scale.permute(order), [block[d] for d in order]
    if scale.numel() == 1:
        sizes = [EVEN] * out.ndim
    else:
        sizes = [
            b or n // count for b, n, count in zip(sizes, qdata.shape, scale.shape, strict=True)
        ]
        for dim in range(out.ndim - 1):  # the kernels take a row's scales from that row alone
            if sizes[dim] > 1:
                scale = scale.repeat_interleave(sizes[dim], dim).narrow(dim, 0, qdata.size(dim))
                sizes[dim] = 1
    segment = _row_segment(qdata.shape, sizes, qdata.dtype)
    assert segment is not None
    codec.dequantize(segment, qdata, scale, out.permute(order))
    return out


_dequantize_operator = _compat.custom_op("dequantize")(_dequantize)


@_dequantize_operator.register_fake
def _(qdata: Tensor, scale: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_like(qdata, dtype=dtype)
