"""The kernels in PyTorch operators. They define the bytes that the C and Triton kernels must match.

For a scale group ``x`` and a type whose largest code is ``M``, all in fp32::

    scale = clamp(amax(x) / M)            1 if x is all zeros, NaN if any of x is not finite
    code  = nearest(x * (1 / scale))      0 if the scale is NaN
    value = code * scale

The scale is kept from 2**-126, fp32's smallest normal number, so that its reciprocal is finite.
That costs no accuracy: every normal bf16 or fp32 number still maps to a code of 1 or more.

With a ``height``, the groups in that many rows take their maximum together, and store one scale.

With rotation, a group of ``n`` is first replaced by ``H(signs * x / n)``, where ``H`` is the
Hadamard transform of sums and differences, and its value is ``signs * H(code) * scale``.

bf16 has no scale. Its code is the nearest number, and a finite value never becomes Inf.

``microscaling.py`` defines MXFP8 and NVFP4, which take no account of a scaling policy's limits.
"""

import math
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from float8comm.codec import microscaling
from float8comm.codec.delta_reference import apply_deltas, checksum, encode_delta  # noqa: F401
from float8comm.codec.layout import SKIP, Layout, Slot
from float8comm.codec.microscaling import LARGEST_AMAX
from float8comm.codec.rounding import AmaxState, Rounding, scrambled
from float8comm.codec.segment import Segment, ceil_div
from float8comm.format import INT4, MICRO_GROUPS, largest_code

_SMALLEST_NORMAL = 2.0**-126


def encode(
    layout: Layout, values: Tensor, codes: Tensor, scales: Tensor, rounding: Rounding
) -> None:
    for parts, row in _runs(layout):
        _encode(layout, _read(layout, values, row), codes[parts], scales[parts], rounding, parts)


def decode(layout: Layout, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    for parts, row in _runs(layout):
        for slot in layout.slots:
            if slot.segment.has_scales:
                decoded = _decoded(slot, codes[parts], scales[parts], 1.0, out.dtype)
            else:
                decoded = _codes(slot, codes[parts]).view(slot.segment.dtype)
            to = _elements(slot, out, row)
            to.copy_(decoded[:, : to.size(1)])


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor | None, own_at: int, factor: float, out: Tensor
) -> None:
    dtype = out.dtype if own is None else own.dtype
    for parts, row in _runs(layout):
        exact = None if own is None else _read(layout, own, row)
        for slot in layout.slots:
            terms = (
                _values(slot, exact).float() * factor
                if index == own_at and exact is not None
                else _decoded(slot, message, message, factor, dtype)
                for index, message in enumerate(messages[:, parts])
            )
            _values(slot, out[parts]).copy_(reduce(torch.add, terms))


def decode_sum_encode(
    layout: Layout,
    messages: Tensor,
    own: Tensor,
    own_at: int,
    factor: float,
    out: Tensor,
    rounding: Rounding,
) -> None:
    total = own.new_empty((out.size(0), layout.numel), dtype=torch.float32)
    decode_sum(layout, messages, own, own_at, factor, total)
    for parts, _ in _runs(layout):
        _encode(layout, total[parts], out[parts], out[parts], rounding, parts)


def _runs(layout: Layout) -> list[tuple[slice, int | None]]:
    """Lists each part and its row, or all parts at once if they are the rows in order."""
    if layout.rows is None:
        return [(slice(0, None), None)]
    return [(slice(part, part + 1), row) for part, row in enumerate(layout.rows) if row != SKIP]


def _elements(slot: Slot, values: Tensor, row: int | None) -> Tensor:
    """Returns a view of a slot's elements. The end of a partitioned piece may have too few."""
    if row is None:
        return _values(slot, values)
    if not slot.extent:
        return _values(slot, values[row : row + 1])
    piece, numel = values.narrow(1, slot.source, slot.extent), slot.segment.numel
    return piece[:, row * numel : (row + 1) * numel]


def _read(layout: Layout, values: Tensor, row: int | None) -> Tensor:
    if not layout.partitioned_numel:
        return values if row is None else values[row : row + 1]
    pieces = ((_elements(slot, values, row), slot.segment.numel) for slot in layout.slots)
    return torch.cat([F.pad(piece, (0, numel - piece.size(1))) for piece, numel in pieces], 1)


def _encode(
    layout: Layout,
    values: Tensor,
    codes: Tensor,
    scales: Tensor,
    rounding: Rounding,
    parts: slice,
) -> None:
    for slot in layout.slots:
        segment = slot.segment
        if not segment.has_scales:
            plain, most = _values(slot, values), torch.finfo(segment.dtype).max
            if segment.group and plain.dtype == torch.float32:
                plain = torch.where(plain.isfinite(), plain.clamp(-most, most), plain)
            _codes(slot, codes).view(segment.dtype).copy_(plain)
            continue
        if segment.dtype in MICRO_GROUPS:
            own_codes, own_scales = microscaling.encoded(segment, _values(slot, values))
            _codes(slot, codes).copy_(own_codes)
            _scale_bytes(slot, scales).copy_(own_scales)
            continue
        groups = _grouped(_values(slot, values).float(), segment.row, segment.group)
        if segment.rotate:
            groups = _hadamard(groups * (_signs(groups) / segment.group))
        amax = groups.abs().amax(-1, keepdim=True)
        if height := segment.height:
            bands = F.pad(amax, (0, 0, 0, 0, 0, -amax.size(1) % height)).unflatten(1, (-1, height))
            amax = bands.amax(2).repeat_interleave(height, 1)[:, : amax.size(1)]
        elif rounding.limits is not None:
            amax = _limited(groups, amax, rounding.limits, segment.key)
        # A GPU divides by a Python number by multiplying with its reciprocal, which rounds twice.
        largest = amax.new_full((), largest_code(segment.dtype))
        scale = (amax.clamp(max=LARGEST_AMAX) / largest).clamp(min=_SMALLEST_NORMAL)
        scale = torch.where(amax == 0, 1.0, torch.where(amax.isfinite(), scale, torch.nan))
        scaled = torch.where(scale.isnan(), 0.0, groups * scale.reciprocal())
        scaled = scaled.clamp(-largest, largest)
        if segment.stochastic:
            scaled = _to_random_neighbour(scaled, segment, rounding.seed, parts.start)
        _codes(slot, codes).copy_(_packed(scaled, segment))
        _scales(slot, scales).copy_(scale[:, :: height or 1].flatten(1))


def _limited(groups: Tensor, amax: Tensor, limits: AmaxState, key: int) -> Tensor:
    finite, limit = amax.isfinite(), limits.limit[key]
    applies = finite & (limit > 0)
    limits.amax[key] = torch.maximum(limits.amax[key], torch.where(finite, amax, 0).amax())
    limits.saturated[key] += (applies & (groups.abs() > limit)).sum()
    return torch.where(applies, limit, amax)


def _to_random_neighbour(scaled: Tensor, segment: Segment, seed: int, first_part: int) -> Tensor:
    def count(dim: int) -> Tensor:
        return torch.arange(scaled.size(dim), device=scaled.device).view(-1, *[1] * (3 - dim))

    position = count(1) * segment.row + count(2) * segment.group + count(3) + segment.offset
    stream = scrambled(scrambled(seed + segment.key) + first_part + count(0))
    noise = ((scrambled(stream + position) >> 16).float() + 0.5) * 2.0**-16
    step: Tensor | float = 1.0
    if segment.dtype.is_floating_point:
        power_of_two = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32)
        mantissa_bits = 3 if "e4m3" in str(segment.dtype) else 2
        step = power_of_two.clamp(min=torch.finfo(segment.dtype).tiny) * 2.0**-mantissa_bits
    magnitude = (scaled.abs() / step + noise).floor() * step
    return magnitude.clamp(max=largest_code(segment.dtype)).copysign(scaled)


def _signs(groups: Tensor) -> Tensor:
    """Returns the Rudin-Shapiro sequence.

    Without it a constant group would rotate into one outlier.
    """
    index = torch.arange(groups.size(-1), device=groups.device)
    pairs = index & (index >> 1)
    for shift in 8, 4, 2, 1:
        pairs = pairs ^ (pairs >> shift)
    return 1.0 - 2.0 * (pairs & 1).float()


def _hadamard(groups: Tensor) -> Tensor:
    for _ in range(int(math.log2(groups.size(-1)))):
        even, odd = groups[..., 0::2], groups[..., 1::2]
        groups = torch.cat([even + odd, even - odd], -1)
    return groups


def _packed(scaled: Tensor, segment: Segment) -> Tensor:
    if segment.dtype.is_floating_point:
        codes = scaled.to(segment.dtype).view(torch.uint8)
    else:
        codes = scaled.round().to(torch.int8).view(torch.uint8)
    if segment.dtype == INT4:
        codes = F.pad(codes, (0, segment.group % 2))
        codes = (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)
    return _ungrouped(codes, segment.row_bytes)


def _unpacked(codes: Tensor, segment: Segment) -> Tensor:
    if segment.dtype != INT4:
        return _grouped(codes, segment.row_bytes, segment.group).view(segment.dtype).float()
    pairs = _grouped(codes, segment.row_bytes, ceil_div(segment.group, 2))
    nibbles = torch.stack([pairs << 4, pairs], -1).view(torch.int8) >> 4
    return nibbles.flatten(-2)[..., : segment.group].float()


def _decoded(
    slot: Slot, codes: Tensor, scales: Tensor, factor: float, dtype: torch.dtype
) -> Tensor:
    segment = slot.segment
    if not segment.has_scales:
        return _codes(slot, codes).view(segment.dtype).float() * factor
    if segment.dtype in MICRO_GROUPS:
        own = _codes(slot, codes), _scale_bytes(slot, scales)
        return microscaling.decoded(segment, *own, factor, dtype)
    groups = _unpacked(_codes(slot, codes), segment)
    scale = _scales(slot, scales).unflatten(1, (-1, groups.size(2), 1))
    if segment.height:
        scale = scale.repeat_interleave(segment.height, 1)[:, : groups.size(1)]
    if not segment.rotate:
        return _ungrouped(groups * (scale * factor), segment.row)
    # Its neighbours' errors can push an element past the largest number that it could have been.
    largest = torch.finfo(dtype).max
    groups = (_hadamard(groups) * _signs(groups) * scale).clamp(-largest, largest)
    return _ungrouped(groups * factor, segment.row)


def _grouped(flat: Tensor, row: int, group: int) -> Tensor:
    """Returns the values as (parts, rows, groups, group), with short groups padded with zeros."""
    rows = flat.unflatten(1, (-1, row))
    if row % group:
        rows = F.pad(rows, (0, -row % group))
    return rows.unflatten(2, (ceil_div(row, group), group))


def _ungrouped(groups: Tensor, row: int) -> Tensor:
    return groups.flatten(2)[..., :row].flatten(1)


def _values(slot: Slot, values: Tensor) -> Tensor:
    return values.narrow(1, slot.start, slot.segment.numel)


def _codes(slot: Slot, buffer: Tensor) -> Tensor:
    return buffer.narrow(1, slot.codes_at, slot.segment.code_bytes)


def _scales(slot: Slot, buffer: Tensor) -> Tensor:
    return _scale_bytes(slot, buffer).view(torch.float32)


def _scale_bytes(slot: Slot, buffer: Tensor) -> Tensor:
    return buffer.narrow(1, slot.scales_at, slot.segment.scale_bytes)
