"""The vectorised C kernels, for CPU tensors. ``codec/__init__.py`` has checked every size."""

import torch
from torch import Tensor

import float8comm.codec._native as _native
from float8comm.codec.delta_reference import MALFORMED, MANTISSA_BITS
from float8comm.codec.layout import TYPE_IDS, Layout
from float8comm.codec.rounding import Rounding

INSTRUCTION_SETS: tuple[str, ...] = _native.instruction_sets()  # fastest first
instruction_set = 0


def encode(
    layout: Layout, values: Tensor, codes: Tensor, scales: Tensor, rounding: Rounding
) -> None:
    job = _job(layout, codes)
    _native.encode(job, _values(values), _encoded(codes, scales), _options(rounding))


def decode(layout: Layout, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    _native.decode(_job(layout, codes), _encoded(codes, scales), _values(out))


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor | None, own_at: int, factor: float, out: Tensor
) -> None:
    exact = (0, 0, TYPE_IDS[out.dtype]) if own is None else _values(own)
    _native.decode_sum(_job(layout, out), _terms(messages, exact, own_at, factor), _values(out))


def decode_sum_encode(
    layout: Layout,
    messages: Tensor,
    own: Tensor,
    own_at: int,
    factor: float,
    out: Tensor,
    rounding: Rounding,
) -> None:
    terms = _terms(messages, _values(own), own_at, factor)
    _native.decode_sum_encode(_job(layout, out), terms, _encoded(out, out), _options(rounding))


def encode_delta(values: Tensor, base: Tensor, out: Tensor) -> None:
    _native.encode_delta(*_delta_job(base), _rows(values), _rows(base), _rows(out))


def apply_deltas(messages: Tensor, bases: Tensor) -> None:
    if not _native.apply_deltas(*_delta_job(bases), _rows(messages), _rows(bases), len(bases)):
        raise ValueError(MALFORMED)


def checksum(words: Tensor) -> Tensor:
    found = _native.checksum(instruction_set, torch.get_num_threads(), _rows(words))
    return words.new_full((1,), found)


def _delta_job(base: Tensor) -> tuple[object, ...]:
    return instruction_set, torch.get_num_threads(), (base.itemsize, MANTISSA_BITS[base.dtype])


def _rows(tensor: Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, tensor.shape[-1]


def _terms(messages: Tensor, own: object, own_at: int, factor: float) -> tuple[object, ...]:
    address, (term_pitch, part_pitch, _) = messages.data_ptr(), messages.stride()
    return (address, address, part_pitch), messages.shape[0], term_pitch, own, own_at, factor


def _options(rounding: Rounding) -> tuple[int, ...]:
    limits = (0, 0, 0) if rounding.limits is None else map(Tensor.data_ptr, rounding.limits)
    return rounding.seed, *limits


def _job(layout: Layout, parts: Tensor) -> tuple[object, ...]:
    threads = torch.get_num_threads()
    return instruction_set, layout.table_bytes, parts.shape[0], threads, layout.rows_bytes


def _values(values: Tensor) -> tuple[int, int, int]:
    return values.data_ptr(), values.stride(0) * values.itemsize, TYPE_IDS[values.dtype]


def _encoded(codes: Tensor, scales: Tensor) -> tuple[int, int, int]:
    address = codes.data_ptr()
    return address, address if scales is codes else scales.data_ptr(), codes.stride(0)
