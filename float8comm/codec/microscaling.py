"""MXFP8 and NVFP4 in PyTorch operators, which defines the results of the other kernels.

MXFP8 has e4m3 codes, and for each 32 a scale that is a power of two, stored as its exponent::

    scale = the least power of two for which amax(x) / scale <= 448
    code  = nearest(x / scale)

As in torchao, a group whose scale would be 2**-127 or less becomes zeros. The dtype's largest
numbers round up to a power of two that it cannot hold, so that one value decodes as its largest.

NVFP4 has e2m1 codes, an e4m3 scale for each 16, and an fp32 scale for each tile of 2,048::

    outer = amax(tile) / (6 * 448)
    inner = nearest(amax(x) * (1 / outer) * (1 / 6)), from 2**-9 to 448
    code  = nearest(x * (1 / (inner * outer))), from -6 to 6

But a code is 0 only up to 3/16, where the nearest would be up to 1/4. Adam divides each element by
its own size, so losing one costs it more than overstating one.

What is not finite makes its group's scale NaN, or in NVFP4 its tile's, and those codes zero.

In a segment of tokens each row starts a group, and the segment's smaller groups are NVFP4's tiles.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from float8comm.codec.segment import Segment, ceil_div
from float8comm.format import E2M1, E8M0, MICRO_GROUPS

# Two steps below fp32's largest number, so that M * (amax / M) cannot round up to infinity.
LARGEST_AMAX = float.fromhex("0x1.fffffap127")
SMALLEST_OUTER = 2.0**-117  # so that its product with any inner scale has a finite reciprocal
LARGEST_ZERO = 3 / 16

_E4M3 = torch.float8_e4m3fn
_NAN_EXPONENT = 255


def exponents_for(amax: Tensor) -> Tensor:
    """Returns MXFP8's scales as uint8, given fp32 maxima."""
    bits = amax.view(torch.int32) & 0x7FFFFFFF
    # 448 is 1.75 * 2**8, so the sum carries into the exponent for any mantissa above 1.75.
    exponents = ((bits.clamp(max=0x7F800000) + 0x1FFFFF >> 23) - 8).clamp(min=0)
    return torch.where(amax.isfinite(), exponents, _NAN_EXPONENT).to(torch.uint8)


def mx_codes(values: Tensor, exponents: Tensor) -> Tensor:
    inverse = torch.where(exponents > 0, 254 - exponents.int(), 127).bitwise_left_shift(23)
    scaled = values.float() * inverse.view(torch.float32)
    return torch.where(exponents == _NAN_EXPONENT, 0.0, scaled).to(_E4M3)


def mx_values(codes: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns fp32 values, which are finite in ``dtype`` if they came from finite ones."""
    wide, top = codes.float(), top_exponent(dtype)
    scale = (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)
    values = wide * torch.where(exponents == _NAN_EXPONENT, torch.nan, scale)
    is_rounded_up = (exponents == top) & (wide.abs() == 256)
    return torch.where(is_rounded_up, wide.sign() * torch.finfo(dtype).max, values)


def top_exponent(dtype: torch.dtype) -> int:
    """Returns the scale under which a code of 256 lies just beyond the dtype's range."""
    return 135 if dtype == torch.float16 else 247


def encoded(segment: Segment, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the bytes of the codes and of the scales, for each row of values."""
    tiles = _padded(values.float().reshape(-1, segment.row), segment.group)
    groups = tiles.unflatten(2, (-1, MICRO_GROUPS[segment.dtype]))
    amax = groups.abs().amax(-1, keepdim=True)
    if segment.dtype == E8M0:
        scales = exponents_for(amax)
        codes = mx_codes(groups, scales).view(torch.uint8)
    else:
        codes, scales = _nvfp4(groups, amax)
    rows = segment.numel // segment.row
    codes = codes.flatten(1)[:, : segment.row_bytes].reshape(-1, segment.code_bytes)
    scales = scales.flatten(1)[:, : segment.scale_bytes // rows].reshape(-1, segment.scale_bytes)
    return codes, scales


def decoded(
    segment: Segment, codes: Tensor, scales: Tensor, factor: float, dtype: torch.dtype
) -> Tensor:
    """Returns ``factor`` times the values, in fp32."""
    codes = codes.reshape(-1, segment.row_bytes)
    scales = scales.reshape(-1, segment.scale_bytes // (segment.numel // segment.row))
    if segment.dtype == E8M0:
        groups = _padded(codes, MICRO_GROUPS[E8M0]).view(_E4M3)
        values = mx_values(groups, scales[..., None], dtype) * factor
    else:
        tiles = _padded(scales, 4 + segment.group // MICRO_GROUPS[E2M1])
        pairs = _padded(codes, segment.group // 2).int()
        outer = tiles[..., :4].clone(memory_format=torch.contiguous_format).view(torch.float32)
        scale = tiles[..., 4:].view(_E4M3).float() * outer * factor
        nibbles = torch.stack([pairs & 15, pairs >> 4], -1).view(*scale.shape, -1)
        exponent, mantissa = nibbles >> 1 & 3, nibbles & 1
        magnitude = torch.where(exponent > 0, (2 + mantissa) << exponent, 2 * mantissa) / 4
        values = torch.where(nibbles > 7, -magnitude, magnitude) * scale[..., None]
    return values.flatten(1)[:, : segment.row].reshape(-1, segment.numel)


def _nvfp4(groups: Tensor, amax: Tensor) -> tuple[Tensor, Tensor]:
    largest = amax.amax(2, keepdim=True)
    # A GPU divides by a Python number by multiplying with its reciprocal, which rounds twice.
    outer = largest.clamp(max=LARGEST_AMAX) / largest.new_full((), 6 * 448)
    outer = torch.where(largest.isfinite(), outer.clamp(min=SMALLEST_OUTER), torch.nan)
    inner = (amax * outer.reciprocal() * (1 / 6)).clamp(2.0**-9, 448)
    inner = torch.where(outer.isnan(), 0.0, inner).to(_E4M3)
    scaled = torch.where(outer.isnan(), 0.0, groups * (inner.float() * outer).reciprocal())
    # The codes are 0.5 apart up to 2, then 1 apart up to 4, and then 2 apart.
    size = scaled.abs().clamp(max=6)
    size = torch.where(size > LARGEST_ZERO, size.clamp(min=0.5), size)
    steps = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    nibbles = torch.where(size < 2, (2 * size).round(), steps).byte() | scaled.signbit().byte() << 3
    scales = torch.cat([outer[..., 0].view(torch.uint8), inner[..., 0].view(torch.uint8)], 2)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales


def _padded(rows: Tensor, size: int) -> Tensor:
    """Cuts each row into runs of this size, and fills the last with zeros."""
    count = ceil_div(rows.size(1), size)
    return F.pad(rows, (0, count * size - rows.size(1))).unflatten(1, (count, size))
