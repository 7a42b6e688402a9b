"""Encode, decode and decode-and-sum, on the fastest kernels that the device has.

``values`` are fp32, bf16 or fp16 of shape (parts, layout.numel), and ``messages`` are uint8 of
shape (parts, layout.nbytes). Each part is contiguous; the parts need not be.
"""

import importlib
import os
import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from float8comm import _compat
from float8comm.codec import reference
from float8comm.codec.layout import Layout, Segment
from float8comm.codec.rounding import PLAIN, Rounding
from float8comm.format import HIGH_PRECISION_DTYPES

_DEVICE_TYPES = {"native": "cpu", "triton": "cuda"}
_REMEDIES = {
    "native": "Install a C compiler and Python's headers, then reinstall float8comm.",
    "triton": "Install Triton.",
}


def encode(
    layout: Layout,
    values: Tensor,
    out: Tensor | None = None,
    *,
    skip: int | None = None,
    rounding: Rounding = PLAIN,
) -> Tensor:
    """Returns one message for each part of ``values`` but part ``skip``."""
    _check_values(layout, values, values.size(0))
    if skip is not None and not 0 <= skip < values.size(0):
        raise ValueError(f"cannot skip part {skip} of {values.size(0)}")
    parts = values.size(0) - (skip is not None)
    if out is None:
        out = values.new_empty((parts, layout.nbytes), dtype=torch.uint8)
    _check_messages(layout, out, parts)
    _check_limits(layout, rounding, out)
    if parts:
        select(values, out).encode(layout, values, out, out, skip, rounding)
    return out


def decode(layout: Layout, messages: Tensor, out: Tensor) -> None:
    _check_values(layout, out, out.size(0))
    _check_messages(layout, messages, out.size(0))
    select(messages, out).decode(layout, messages, messages, out)


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor, own_at: int, factor: float, out: Tensor
) -> None:
    """Sums, in fp32 and in order, ``factor`` times each term.

    The terms are ``messages``, of shape (terms, parts, nbytes), with the unrounded ``own`` inserted
    at ``own_at``. ``out`` may be ``own``.
    """
    _check_terms(layout, messages, own, own_at)
    _check_values(layout, out, own.size(0))
    select(messages, own, out).decode_sum(layout, messages, own, own_at, factor, out)


def decode_sum_encode(
    layout: Layout,
    messages: Tensor,
    own: Tensor,
    own_at: int,
    factor: float,
    out: Tensor,
    rounding: Rounding = PLAIN,
) -> None:
    """As ``decode_sum``, but encodes the fp32 sums as the messages ``out``."""
    _check_terms(layout, messages, own, own_at)
    _check_messages(layout, out, own.size(0))
    _check_limits(layout, rounding, out)
    chosen = select(messages, own, out)
    chosen.decode_sum_encode(layout, messages, own, own_at, factor, out, rounding)


def quantize(segment: Segment, values: Tensor, rounding: Rounding = PLAIN) -> tuple[Tensor, Tensor]:
    """Returns the FP8 codes of one tensor, in its shape, and its scales, flat."""
    layout, flat = Layout.unpacked(segment), values.contiguous().view(1, -1)
    _check_values(layout, flat, 1)
    codes = flat.new_empty(values.shape, dtype=segment.dtype)
    scales = flat.new_empty(segment.scale_count, dtype=torch.float32)
    _check_limits(layout, rounding, flat)
    select(flat).encode(layout, flat, _bytes(codes), _bytes(scales), None, rounding)
    return codes, scales


def dequantize(segment: Segment, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """The inverse of ``quantize``, into a contiguous ``out``."""
    layout, flat = Layout.unpacked(segment), out.view(1, -1)
    _check_values(layout, flat, 1)
    if not segment.numel:
        return
    code_bytes, scale_bytes = _bytes(codes), _bytes(scales)
    _check("codes", code_bytes, (1, segment.numel), (torch.uint8,))
    _check("scales", scale_bytes, (1, 4 * segment.scale_count), (torch.uint8,))
    select(codes, scales, out).decode(layout, code_bytes, scale_bytes, flat)


def select(*tensors: Tensor) -> ModuleType:
    """The kernels for these tensors."""
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors):
        raise ValueError(f"expected tensors on one device, got {[t.device for t in tensors]}")
    if any(map(_compat.has_own_dispatch, tensors)):
        return reference  # these have no memory to point at
    return _load(os.environ.get("FLOAT8COMM_KERNELS", ""), device.type)


@cache
def _load(forced: str, device_type: str) -> ModuleType:
    if forced not in ("", "reference", *_DEVICE_TYPES):
        raise ValueError(
            f"FLOAT8COMM_KERNELS={forced} is unknown; use reference, native or triton, or unset it"
        )
    name = forced or next((n for n, t in _DEVICE_TYPES.items() if t == device_type), "reference")
    if name == "reference" or device_type == "meta":
        return reference
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if _DEVICE_TYPES[name] != device_type and not interpreted:
        raise ValueError(f"FLOAT8COMM_KERNELS={name} cannot run on {device_type} tensors; unset it")
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        problem = f"float8comm's {name} kernels are not available ({error})."
        if forced:
            raise RuntimeError(f"{problem} {_REMEDIES[name]}") from error
        warnings.warn(
            f"{problem} Using the PyTorch reference, which is many times slower. {_REMEDIES[name]}",
            RuntimeWarning,
            stacklevel=2,
        )
        return reference


def _bytes(tensor: Tensor) -> Tensor:
    # as_strided, because a contiguous tensor of one element or none may have any stride.
    count = tensor.numel()
    return tensor.contiguous().as_strided((1, count), (count, 1)).view(torch.uint8)


def _check_values(layout: Layout, values: Tensor, parts: int) -> None:
    _check("values", values, (parts, layout.numel), HIGH_PRECISION_DTYPES)


def _check_messages(layout: Layout, messages: Tensor, *leading: int) -> None:
    _check("messages", messages, (*leading, layout.nbytes), (torch.uint8,))


def _check_terms(layout: Layout, messages: Tensor, own: Tensor, own_at: int) -> None:
    _check_values(layout, own, own.size(0))
    _check_messages(layout, messages, messages.size(0), own.size(0))
    if not 0 <= own_at <= messages.size(0):
        raise ValueError(f"cannot insert a term at {own_at} among {messages.size(0)}")


def _check_limits(layout: Layout, rounding: Rounding, like: Tensor) -> None:
    if rounding.limits is None:
        return
    limits = rounding.limits
    count = max([len(limits.limit), *(slot.segment.key + 1 for slot in layout.slots)])
    for column, dtype in zip(limits, (torch.float32, torch.float32, torch.int64), strict=True):
        _check("limits", column, (count,), (dtype,))
    select(like, *limits)


def _check(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
) -> None:
    # The C and Triton kernels trust these, so this is all that stands before a wild pointer.
    if (
        tensor.shape != shape
        or tensor.dtype not in dtypes
        or (shape[-1] > 1 and tensor.stride(-1) != 1)
    ):
        raise ValueError(
            f"expected {name} of shape {shape} with contiguous parts and a dtype among {dtypes}, "
            f"got {tuple(tensor.shape)}, strides {tensor.stride()} and {tensor.dtype}"
        )
