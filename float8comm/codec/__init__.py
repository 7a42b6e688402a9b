"""Encode, decode and decode-and-sum, on the fastest kernels that the device has.

``messages`` are uint8 of shape (parts, layout.nbytes). ``values`` are fp32, bf16 or fp16, with a
row for each part unless the layout says otherwise. Each row is contiguous; the rows need not be.
"""

import importlib
import os
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from types import ModuleType

import torch
from torch import Tensor

from float8comm import _compat
from float8comm.codec import reference
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING, AmaxState, Rounding
from float8comm.codec.segment import Segment
from float8comm.format import HIGH_PRECISION_DTYPES, stored_dtypes

_VALUES, _BYTES = HIGH_PRECISION_DTYPES, (torch.uint8,)
_OPERATIONS = ["encode", "decode", "decode_sum", "decode_sum_encode"]
_OPERATIONS += ["encode_delta", "apply_deltas", "checksum"]
_DEVICE_TYPES = {"native": "cpu", "triton": "cuda"}
_REMEDIES = {
    "native": "Install a C compiler and Python's headers, then reinstall float8comm.",
    "triton": "Install Triton, and the C compiler and Python's headers that it needs.",
}


def encode(
    layout: Layout,
    values: Tensor,
    out: Tensor | None = None,
    *,
    rounding: Rounding = DEFAULT_ROUNDING,
) -> Tensor:
    """Returns a message for each part."""
    parts = _check_values(layout, values)
    if out is None:
        out = values.new_empty((parts, layout.nbytes), dtype=torch.uint8)
    else:
        check_tensor("messages", out, (parts, layout.nbytes), _BYTES)
    _check_limits(layout, rounding.limits, out)
    select(values, out).encode(layout, values, out, out, rounding)
    return out


def decode(layout: Layout, messages: Tensor, out: Tensor) -> None:
    check_tensor("messages", messages, (_check_values(layout, out), layout.nbytes), _BYTES)
    select(messages, out).decode(layout, messages, messages, out)


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor | None, own_at: int, factor: float, out: Tensor
) -> None:
    """Sums, in fp32 and in order, ``factor`` times each term, into a row of ``out`` for each part.

    The terms are ``messages``, of shape (terms, parts, nbytes). The unrounded values ``own``, if
    given, replace term ``own_at``, which is not read. ``out`` may be that part of ``own``.
    """
    check_tensor("sums", out, (_check_terms(layout, messages, own, own_at), layout.numel), _VALUES)
    chosen = select(messages, out) if own is None else select(messages, own, out)
    chosen.decode_sum(layout, messages, own, -1 if own is None else own_at, factor, out)


def decode_sum_encode(
    layout: Layout,
    messages: Tensor,
    own: Tensor,
    own_at: int,
    factor: float,
    out: Tensor,
    rounding: Rounding = DEFAULT_ROUNDING,
) -> None:
    """Sums as ``decode_sum`` does, and encodes the fp32 sums as the messages ``out``."""
    parts = _check_terms(layout, messages, own, own_at)
    check_tensor("messages", out, (parts, layout.nbytes), _BYTES)
    _check_limits(layout, rounding.limits, out)
    select(messages, own, out).decode_sum_encode(
        layout, messages, own, own_at, factor, out, rounding
    )


def pack(layout: Layout, values: Tensor, factor: float, out: Tensor) -> None:
    """Copies ``factor`` times the values that the layout names into a row of ``out`` each."""
    parts = _check_values(layout, values)
    check_tensor("packed values", out, (parts, layout.numel), _VALUES)
    # A sum whose only term is the values. The kernels skip the message that they replace.
    unread = out.new_empty_strided((1, parts, layout.nbytes), (0, 0, 1), dtype=torch.uint8)
    select(values, out).decode_sum(layout, unread, values, 0, factor, out)


def prepare(like: Tensor, *, to_encode: Layout, to_decode: Layout) -> None:
    """Puts two new layouts on the device of ``like`` in one upload, where it would take two."""
    if upload := getattr(select(like), "upload", None):
        upload(like.device, (to_encode, True), (to_decode, False))


@lru_cache(maxsize=1024)
def precompile(
    segment: Segment, dtype: torch.dtype, device: torch.device, *operations: str
) -> None:
    """Compiles a GPU's kernels for such segments, where only a later batch might need them.

    An operation is "encode", "decode", "sum", "sum in fp32" or "sum and encode".
    """
    values = torch.empty((0, 1), dtype=dtype, device=device)
    if not hasattr(select(values), "upload"):
        return
    # A call with no parts launches nothing.
    layout = Layout.packed([segment.resized(1)])
    messages = values.new_empty((0, layout.nbytes), dtype=torch.uint8)
    terms = layout, messages[None], values, 0, 1.0
    calls: dict[str, Callable[[], object]] = {
        "encode": lambda: encode(layout, values, messages),
        "decode": lambda: decode(layout, messages, values),
        "sum": lambda: decode_sum(*terms, values),
        "sum in fp32": lambda: decode_sum(*terms, values.float()),
        "sum and encode": lambda: decode_sum_encode(*terms, messages),
    }
    for operation in operations:
        calls[operation]()


def quantize(
    segment: Segment, values: Tensor, rounding: Rounding = DEFAULT_ROUNDING
) -> tuple[Tensor, Tensor]:
    """Returns the FP8 codes of one tensor, in its shape, and its scales, flat."""
    layout, flat = Layout.unpacked(segment), values.contiguous().view(1, -1)
    _check_values(layout, flat)
    code_dtype, scale_dtype = stored_dtypes(segment.dtype)
    codes = flat.new_empty(values.shape, dtype=code_dtype)
    scales = flat.new_empty(segment.scale_bytes // scale_dtype.itemsize, dtype=scale_dtype)
    _check_limits(layout, rounding.limits, flat)
    select(flat).encode(layout, flat, _bytes(codes), _bytes(scales), rounding)
    return codes, scales


def dequantize(segment: Segment, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """Undoes ``quantize``, into a contiguous ``out``."""
    layout, flat = Layout.unpacked(segment), out.view(1, -1)
    _check_values(layout, flat)
    if not segment.numel:
        return
    code_bytes, scale_bytes = _bytes(codes), _bytes(scales)
    check_tensor("codes", code_bytes, (1, segment.numel), _BYTES)
    check_tensor("scales", scale_bytes, (1, segment.scale_bytes), _BYTES)
    select(codes, scales, out).decode(layout, code_bytes, scale_bytes, flat)


def select(*tensors: Tensor) -> ModuleType:
    """Returns the kernels for these tensors."""
    device, has_memory = tensors[0].device, True
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"expected tensors on one device, got {[t.device for t in tensors]}")
        if type(tensor) is not Tensor and _compat.has_own_dispatch(tensor):
            has_memory = False
    if not has_memory:
        return reference
    kernels = _load(os.environ.get("FLOAT8COMM_KERNELS", ""), device.type)
    return _with_profiler_ranges(kernels) if _compat.is_profiling() else kernels


@cache
def _with_profiler_ranges(kernels: ModuleType) -> ModuleType:
    wrapped = ModuleType(kernels.__name__)
    vars(wrapped).update(vars(kernels))
    for name in _OPERATIONS:
        setattr(wrapped, name, _compat.profiled(f"float8comm::{name}")(getattr(kernels, name)))
    return wrapped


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
        kernels = importlib.import_module(f"{__name__}.{name}")
        if name == "triton" and not interpreted:
            kernels.load_driver()
        return kernels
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


def _check_values(layout: Layout, values: Tensor) -> int:
    """Returns the number of parts."""
    rows = values.shape[0]
    if layout.partitioned_numel:
        shape = 1, layout.partitioned_numel
    else:
        shape = max(rows, layout.last_row + 1), layout.numel
    check_tensor("values", values, shape, _VALUES)
    return layout.parts or rows


def _check_terms(layout: Layout, messages: Tensor, own: Tensor | None, own_at: int) -> int:
    """Returns the number of parts."""
    terms = messages.shape[0]
    parts = (layout.parts or messages.shape[1]) if own is None else _check_values(layout, own)
    check_tensor("messages", messages, (terms, parts, layout.nbytes), _BYTES)
    if not 0 <= own_at < terms:
        raise ValueError(f"cannot replace term {own_at} of {terms}")
    return parts


def _check_limits(layout: Layout, limits: AmaxState | None, like: Tensor) -> None:
    if limits is None:
        return
    count = max(len(limits.limit), layout.last_key + 1)
    for column, dtype in zip(limits, (torch.float32, torch.float32, torch.int64), strict=True):
        check_tensor("limits", column, (count,), (dtype,))
    select(like, *limits)


def check_tensor(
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
