"""Rounds a tensor to codes with a grid of scales, and back, on the kernels."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from float8comm import _compat, codec, hardware
from float8comm.codec import microscaling
from float8comm.codec.segment import UNBOUNDED, Segment, ceil_div
from float8comm.format import E8M0, INT4, LARGEST_BLOCK, MICRO_GROUPS, stored_dtypes

# A block size that is left to the shapes: the dimension divides evenly among its scales. That is
# one scale, except under torch.compile, where a block's size may be symbolic.
INFER_BLOCK_SIZE = 0
_CORNER = 16  # the elements along each dimension that show whether values were FP8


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


def _spread(per_block: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """Repeats each block's number for its elements, along dimensions that do not broadcast."""
    for dim, (size, count) in enumerate(zip(shape, per_block.shape, strict=True)):
        if 1 < count < size:
            per_block = per_block.repeat_interleave(block[dim] or size // count, dim)
            per_block = per_block.narrow(dim, 0, size)
    return per_block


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


def quantize(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # An operator costs more to call than a small tensor does to encode.
    call = _quantize_operator if _compat.is_being_traced(values) else _quantize
    return call(values, block, dtype)


def dequantize(qdata: Tensor, scale: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    call = _dequantize_operator if _compat.is_being_traced(qdata) else _dequantize
    return call(qdata, scale, block, dtype)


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
        codes = microscaling.mx_codes(values, _spread(exponents, values.shape, block))
        return codes.contiguous(), exponents.contiguous()
    # Any other grid: make each block a row. Padding a block past the tensor could exhaust memory.
    sizes = [min(b or size, size) for b, size in zip(block, values.shape, strict=True)]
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


def _unfilled(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    code_dtype, scale_dtype = stored_dtypes(dtype)
    scale = values.new_empty(grid_shape(values.shape, block), dtype=scale_dtype)
    return values.new_empty(values.shape, dtype=code_dtype), scale


def _dequantize(qdata: Tensor, scale: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    out = in_memory = torch.empty_like(qdata, dtype=dtype)
    if not out.numel():
        return out
    if not out.is_contiguous():  # work in the order of memory, so that a transpose needs no copy
        order = sorted(range(out.ndim), key=out.stride().__getitem__, reverse=True)
        qdata, scale, in_memory = qdata.permute(order), scale.permute(order), out.permute(order)
        block = [block[dim] for dim in order]
    shape, is_mx = qdata.shape, scale.dtype == torch.uint8
    segment = _row_segment(shape, block, E8M0 if is_mx else qdata.dtype)
    if not is_mx and (segment is None or segment.scale_count != scale.numel()):
        rows = [INFER_BLOCK_SIZE] * out.ndim
        if scale.numel() > 1:  # give each row scales of its own, which the kernels always take
            grid = *shape[:-1], scale.size(-1)
            scale = _spread(scale, grid, block).expand(grid)
            rows = [*[1] * (out.ndim - 1), block[-1] or shape[-1] // grid[-1]]
        segment = _row_segment(shape, rows, qdata.dtype)
    if segment:
        codec.dequantize(segment, qdata, scale, in_memory)
    else:
        in_memory.copy_(microscaling.mx_values(qdata, _spread(scale, shape, block), dtype))
    return out


_quantize_operator = _compat.custom_op("quantize")(_quantize)
_quantize_operator.register_fake(_unfilled)
_dequantize_operator = _compat.custom_op("dequantize")(_dequantize)
_dequantize_operator.register_fake(lambda qdata, _, __, dtype: torch.empty_like(qdata, dtype=dtype))


def round_once(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rounds the values of a write, and keeps those that were FP8 already.

    The search for those is slow, so a corner decides whether it is made.
    """
    is_readable = not (
        values.is_meta or _compat.is_being_traced(values) or hardware.is_capturing(values.device)
    )
    if is_readable and dtype != E8M0:
        corner = values[tuple(slice(min(size or _CORNER, _CORNER)) for size in block)]
        whole = [INFER_BLOCK_SIZE] * values.ndim
        if torch.equal(dequantize(*recover(corner, whole, dtype), whole, values.dtype), corner):
            return recover(values, block, dtype)
    return quantize(values, block, dtype)


def recover(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Encodes each block exactly where some scale allows that, and otherwise rounds as usual.

    Rounding FP8 values again would do for a whole block, whose maximum has the largest code. A
    piece of a block has another maximum, and would be rounded twice.
    """
    qdata, scale = quantize(values, block, dtype)
    # Under a scale that is a power of two, rounding again changes nothing.
    if not values.numel() or values.is_meta or dtype == E8M0:
        return qdata, scale

    def misses(qdata: Tensor, scale: Tensor) -> Tensor:
        differs = dequantize(qdata, scale, block, values.dtype) != values
        return block_amax(differs.view(torch.uint8), block) > 0

    is_inexact = misses(qdata, scale)
    for top in _top_codes(dtype):
        if not is_inexact.any():
            break
        new_qdata, new_scale = _with_top_code(values, block, dtype, top)
        is_found = is_inexact & ~misses(new_qdata, new_scale)
        codes = new_qdata.view(torch.uint8), qdata.view(torch.uint8)
        qdata = torch.where(_spread(is_found, values.shape, block), *codes).view(dtype)
        scale = torch.where(is_found, new_scale, scale)
        is_inexact &= ~is_found
    return qdata, scale


def _top_codes(dtype: torch.dtype) -> list[float]:
    """Returns the largest code with each mantissa. Any other is one times a power of two."""
    every = torch.arange(128, dtype=torch.uint8, device="cpu").view(dtype).float()
    return every[every.isfinite() & (every > torch.finfo(dtype).max / 2)].flip(0).tolist()


def _with_top_code(
    values: Tensor, block: Sequence[int], dtype: torch.dtype, top: float
) -> tuple[Tensor, Tensor]:
    """Encodes the blocks, supposing that each one's maximum has the code ``top``."""
    wide = torch.float64 if values.dtype == torch.float32 else torch.float32
    size = values.abs()
    amax = _spread(block_amax(size, block), values.shape, block)
    qdata = (values.float() / amax * top).to(dtype)
    codes = qdata.float().abs_()

    def limit(toward: float) -> Tensor:
        """Returns the scale at which an element would round to its neighbour instead."""
        return (size.nextafter(size.new_tensor(toward)).to(wide) + size).div_(2 * codes)

    lowest = block_amax(limit(0).masked_fill_(codes == 0, 0), block)
    highest = 1 / block_amax(limit(torch.inf).reciprocal_(), block)
    return qdata, ((lowest + highest) / 2).float()
