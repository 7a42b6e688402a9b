"""The vectorised C kernels, for CPU tensors. ``codec/__init__.py`` has checked every size."""

from array import array
from functools import lru_cache

import torch
from torch import Tensor

import float8comm.codec._native as _native
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import Rounding
from float8comm.format import INT4

INSTRUCTION_SETS: tuple[str, ...] = _native.instruction_sets()  # fastest first
instruction_set = 0

_TYPE_IDS = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e5m2: 4,
    torch.float8_e4m3fnuz: 5,
    torch.float8_e5m2fnuz: 6,
    torch.int8: 7,
    INT4: 8,
}


def encode(
    layout: Layout,
    values: Tensor,
    codes: Tensor,
    scales: Tensor,
    skip: int | None,
    rounding: Rounding,
) -> None:
    job, skip = _job(layout, codes), -1 if skip is None else skip
    _native.encode(job, _values(values), _encoded(codes, scales), skip, _options(rounding))


def decode(layout: Layout, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    _native.decode(_job(layout, out), _encoded(codes, scales), _values(out))


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor, own_at: int, factor: float, out: Tensor
) -> None:
    _native.decode_sum(_job(layout, out), _terms(messages, own, own_at, factor), _values(out))


def decode_sum_encode(
    layout: Layout,
    messages: Tensor,
    own: Tensor,
    own_at: int,
    factor: float,
    out: Tensor,
    rounding: Rounding,
) -> None:
    terms = _terms(messages, own, own_at, factor)
    _native.decode_sum_encode(_job(layout, out), terms, _encoded(out, out), _options(rounding))


def _terms(messages: Tensor, own: Tensor, own_at: int, factor: float) -> tuple[object, ...]:
    first = _encoded(messages, messages)
    return first, messages.size(0), messages.stride(0), _values(own), own_at, factor


def _options(rounding: Rounding) -> tuple[int, ...]:
    limits = (0, 0, 0) if rounding.limits is None else map(Tensor.data_ptr, rounding.limits)
    return rounding.seed, *limits


def _job(layout: Layout, out: Tensor) -> tuple[int, bytes, int, int]:
    return instruction_set, _table(layout), out.size(0), torch.get_num_threads()


@lru_cache(maxsize=1024)
def _table(layout: Layout) -> bytes:
    """The layout as an array of ``Segment`` in csrc/codec.h."""
    table = array("q")
    for segment, *offsets in layout.slots:
        table.extend((_TYPE_IDS[segment.dtype], *segment[1:], segment.row_bytes, *offsets))
    return table.tobytes()


def _values(values: Tensor) -> tuple[int, int, int]:
    return values.data_ptr(), values.stride(0) * values.itemsize, _TYPE_IDS[values.dtype]


def _encoded(codes: Tensor, scales: Tensor) -> tuple[int, int, int]:
    return codes.data_ptr(), scales.data_ptr(), codes.stride(-2)
