"""Rounds a tensor to codes with a grid of scales, and back, on the kernels."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from float8comm import _compat, codec
from float8comm.codec import microscaling
from float8comm.codec.segment import UNBOUNDED, Segment, ceil_div
from float8comm.format import E8M0, INT4, LARGEST_BLOCK, MICRO_GROUPS, stored_dtypes

# A block size that is left to the shapes: the dimension divides evenly among its scales. That is
# one scale, except under torch.compile, where a block's size may be symbolic.
INFER_BLOCK_SIZE = 0


def grid_shape(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [ceil_div(size, b) if b else 1 for size, b in zip(shape, block, strict=True)]


def block_amax(values: Tensor, block: Sequence[int]) -> Tensor:
    """Returns the largest element of each block of a tensor that is not empty."""
    for dim in range(values.ndim):
        length = values.size(dim)
        if (size := min(block[dim] or length, length)) > 1:
            full, short = values.split([length - length % size, length % size], dim)
            values = full.unflatten(dim, (-1, size)).amax(dim + 1)
            if short.size(dim):
                values = torch.cat([values, short.amax(dim, keepdim=True)], dim)
    return values


def _exponent_of_each(exponents: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """Returns MXFP8's scales, repeated for each element where they do not broadcast."""
    for dim, (size, count) in enumerate(zip(shape, exponents.shape, strict=True)):
        if 1 < count < size:
            exponents = exponents.repeat_interleave(block[dim] or size // count, dim)
            exponents = exponents.narrow(dim, 0, size)
    return exponents


def _row_segment(shape: Sequence[int], block: Sequence[int], dtype: torch.dtype) -> Segment | None:
    """Returns the kernels' form of a grid, if it has one."""
    numel = math.prod(shape)
    if dtype == E8M0:
        group = MICRO_GROUPS[E8M0]
        fits = tuple(block) == (*[1] * (len(shape) - 1), group) and shape[-1] % group == 0
        return Segment.compressed(numel, numel, group, dtype) if fits else None
    if not any(block):
        return Segment.compressed(numel, numel, UNBOUNDED, dtype)
    if all(size == 1 for size in block[:-1]):
        # A single row takes the kernel of several.
        group = min(block[-1] or UNBOUNDED, shape[-1] if len(shape) > 1 else UNBOUNDED)
        return Segment.compressed(numel, shape[-1], group, dtype)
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
        codes, scales = _unfilled(values, block, dtype)
        return codes, scales.fill_(1.0)
    if segment := _row_segment(values.shape, block, dtype):
        codes, scales = codec.quantize(segment, values)
        return codes, scales.view(grid)
    if dtype == E8M0:
        exponents = microscaling.exponents_for(block_amax(values.abs(), block).float())
        codes = microscaling.mx_codes(values, _exponent_of_each(exponents, values.shape, block))
        return codes.contiguous(), exponents.contiguous()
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


def _unfilled(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    code_dtype, scale_dtype = stored_dtypes(dtype)
    scale = values.new_empty(grid_shape(values.shape, block), dtype=scale_dtype)
    return values.new_empty(values.shape, dtype=code_dtype), scale


_quantize_operator.register_fake(_unfilled)


def _dequantize(qdata: Tensor, scale: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(qdata, dtype=dtype)
    if not out.numel():
        return out
    if scale.dtype == torch.uint8:
        return _dequantize_mx(qdata, scale, block, out)
    segment = _row_segment(qdata.shape, block, qdata.dtype) if out.is_contiguous() else None
    if segment and segment.scale_count == scale.numel():
        codec.dequantize(segment, qdata, scale, out)
        return out
    # Work in the order of memory, so that a transposed tensor needs no copy.
    order = sorted(range(out.ndim), key=out.stride().__getitem__, reverse=True)
    qdata, scale, sizes = qdata.permute(order), scale.permute(order), [block[d] for d in order]
    if scale.numel() == 1:
        sizes = [INFER_BLOCK_SIZE] * out.ndim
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


def _dequantize_mx(qdata: Tensor, scale: Tensor, block: Sequence[int], out: Tensor) -> Tensor:
    order = sorted(range(out.ndim), key=out.stride().__getitem__, reverse=True)
    in_memory = out.permute(order)
    if segment := _row_segment(in_memory.shape, [block[dim] for dim in order], E8M0):
        codec.dequantize(segment, qdata.permute(order), scale.permute(order), in_memory)
        return out
    exponents = _exponent_of_each(scale, qdata.shape, block)
    return out.copy_(microscaling.mx_values(qdata, exponents, out.dtype))


_dequantize_operator = _compat.custom_op("dequantize")(_dequantize)


@_dequantize_operator.register_fake
def _(qdata: Tensor, scale: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_like(qdata, dtype=dtype)
