"""The kernels in plain PyTorch. They define the bytes that the C and Triton kernels must match.

For a scale group ``x`` and an FP8 type whose largest value is ``M``, all in fp32::

    scale = max(amax(x) / M, 2**-126)     1 if x is all zeros, NaN if any of x is not finite
    code  = nearest(x * (1 / scale))      0 if the scale is NaN
    value = code * scale

The floor is fp32's smallest normal number. It keeps the reciprocal finite and costs no accuracy:
under it, every normal bf16 or fp32 number still maps to a code of 1 or more.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from float8comm.layout import Layout, Segment, Slot, ceil_div

_SMALLEST_NORMAL = 2.0**-126


def encode(layout: Layout, values: Tensor, codes: Tensor, scales: Tensor, skip: int | None) -> None:
    if skip is not None:
        values = torch.cat([values[:skip], values[skip + 1 :]])
    for slot in layout.slots:
        segment = slot.segment
        if not segment.group:
            _codes(slot, codes).copy_(_values(slot, values))
            continue
        groups = _grouped(segment, _values(slot, values).float())
        amax = groups.abs().amax(-1, keepdim=True)
        # A GPU divides by a Python number by multiplying with its reciprocal, which rounds twice.
        largest = amax.new_full((), torch.finfo(segment.dtype).max)
        scale = (amax / largest).clamp(min=_SMALLEST_NORMAL)
        scale = torch.where(amax == 0, 1.0, torch.where(amax.isfinite(), scale, torch.nan))
        scaled = torch.where(scale.isnan(), 0.0, groups * scale.reciprocal())
        _codes(slot, codes).copy_(_ungrouped(segment, scaled.clamp(-largest, largest)))
        _scales(slot, scales).copy_(scale.flatten(1))


def decode(layout: Layout, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    for slot in layout.slots:
        decoded = _decoded(slot, codes, scales, 1.0) if slot.segment.group else _codes(slot, codes)
        _values(slot, out).copy_(decoded)


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor, own_at: int, factor: float, out: Tensor
) -> None:
    for slot in layout.slots:
        terms: list[Tensor | None] = [*messages]
        terms.insert(own_at, None)
        total = None
        for message in terms:
            if message is None:
                term = _values(slot, own).float() * factor
            else:
                term = _decoded(slot, message, message, factor)
            total = term if total is None else total + term
        assert total is not None
        _values(slot, out).copy_(total)


def decode_sum_encode(
    layout: Layout, messages: Tensor, own: Tensor, own_at: int, factor: float, out: Tensor
) -> None:
    total = own.new_empty(own.shape, dtype=torch.float32)
    decode_sum(layout, messages, own, own_at, factor, total)
    encode(layout, total, out, out, None)


def _decoded(slot: Slot, codes: Tensor, scales: Tensor, factor: float) -> Tensor:
    segment = slot.segment
    values = _codes(slot, codes).float()
    if not segment.group:
        return values * factor
    groups = _grouped(segment, values)
    return _ungrouped(segment, groups * (_scales(slot, scales) * factor).view(*groups.shape[:3], 1))


def _grouped(segment: Segment, values: Tensor) -> Tensor:
    """(parts, rows, groups, group), with a row's short last group padded with zeros."""
    rows = values.unflatten(1, (-1, segment.row))
    if segment.row % segment.group:
        rows = F.pad(rows, (0, -segment.row % segment.group))
    return rows.unflatten(2, (ceil_div(segment.row, segment.group), segment.group))


def _ungrouped(segment: Segment, groups: Tensor) -> Tensor:
    return groups.flatten(2)[..., : segment.row].flatten(1)


def _values(slot: Slot, values: Tensor) -> Tensor:
    return values.narrow(1, slot.start, slot.segment.numel)


def _codes(slot: Slot, buffer: Tensor) -> Tensor:
    dtype = slot.segment.dtype
    return buffer.narrow(1, slot.codes_at, slot.segment.numel * dtype.itemsize).view(dtype)


def _scales(slot: Slot, buffer: Tensor) -> Tensor:
    return buffer.narrow(1, slot.scales_at, 4 * slot.segment.scale_count).view(torch.float32)
