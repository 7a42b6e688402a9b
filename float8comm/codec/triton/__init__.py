"""The Triton kernels, for GPU tensors. ``codec/__init__.py`` has checked every size."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from float8comm import hardware
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING, Rounding
from float8comm.codec.triton import plan
from float8comm.codec.triton.conversions import converts_exactly
from float8comm.codec.triton.deltas import apply_deltas, checksum, encode_delta  # noqa: F401
from float8comm.codec.triton.kernel import transcode


def load_driver() -> None:
    """Starts Triton's driver. That compiles a C module the first time, which can fail."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it raises its own errors, the compiler's, and assertions
        raise ImportError(f"Triton cannot load its driver: {error}") from error


def encode(
    layout: Layout, values: Tensor, codes: Tensor, scales: Tensor, rounding: Rounding
) -> None:
    _run(layout, "values", "message", (values, None, None, codes, scales), rounding=rounding)


def decode(layout: Layout, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    _run(layout, "message", "values", (out, codes, scales, None, None))


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor | None, own_at: int, factor: float, out: Tensor
) -> None:
    # With no values of its own a sum reads none, so it can share its kernel with one that does.
    operands = out if own is None else own, messages, messages, out, None
    _run(layout, "terms", "sums", operands, own_at, factor)


def decode_sum_encode(
    layout: Layout,
    messages: Tensor,
    own: Tensor,
    own_at: int,
    factor: float,
    out: Tensor,
    rounding: Rounding,
) -> None:
    _run(layout, "terms", "message", (own, messages, messages, out, out), own_at, factor, rounding)


def upload(device: torch.device, *uses: tuple[Layout, bool]) -> None:
    """Plans the launches of each layout, to encode or not, and uploads all their tables at once."""
    planned = [(layout, encodes, plan.launches(layout, encodes)) for layout, encodes in uses]
    arrays = [
        array
        for layout, _, launches in planned
        for array in (layout.rows_array, *(launch.entries for launch in launches))
    ]
    tables = plan.Tables(arrays, device)
    tensors = iter(tables.tensors)
    for layout, encodes, launches in planned:
        rows = next(tensors)
        layout.launches[device, encodes] = tables, rows, [(one, next(tensors)) for one in launches]


class _Call(NamedTuple):
    """One launch, with all that does not change from call to call."""

    tiles: int  # in each part
    maxima: int  # in each part
    writes_maxima: bool
    arguments: tuple[Any, ...]  # the kernel's last
    options: dict[str, Any]


# The kernel's first five arguments: values, codes, scales, out and out_scales.
_Operands = tuple[Tensor, Any, Any, Any, Any]


def _run(
    layout: Layout,
    reads: str,
    writes: str,
    operands: _Operands,
    own_at: int = -1,
    factor: float = 1.0,
    rounding: Rounding = DEFAULT_ROUNDING,
) -> None:
    values, codes, _, out, _ = operands
    device = values.device
    if device.type != "cpu" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _run(layout, reads, writes, operands, own_at, factor, rounding)
    key = device, reads, writes, values.dtype, out.dtype if writes == "sums" else None
    if key not in layout.launches:
        layout.launches[key] = _calls(layout, *key)
    tables, calls = layout.launches[key]
    if device.type != "cpu":
        tables.use_on(triton.runtime.driver.active.get_current_stream(device.index))
    parts = (codes if out is None else out).shape[0]
    pitches = [0 if x is None else x.stride(-2) for x in (values, codes, out)]
    terms = (codes.stride(0), codes.shape[0]) if reads == "terms" else (0, 1)
    tensors = *operands, *(rounding.limits or (None,) * 3)
    numbers = float(factor), rounding.seed, *pitches, *terms, own_at
    maxima = None
    for call in calls:
        if call.writes_maxima:
            maxima = torch.zeros((parts, call.maxima), dtype=torch.int32, device=device)
        # Triton picks the compiled kernel at every launch. With no parts it only compiles it.
        transcode[call.tiles * parts,](
            *tensors, maxima if call.maxima else None, *numbers, *call.arguments, **call.options
        )
    return None


def _calls(
    layout: Layout,
    device: torch.device,
    reads: str,
    writes: str,
    dtype: torch.dtype,
    sums: torch.dtype | None,
) -> tuple[plan.Tables, list[_Call]]:
    encodes, backend = writes == "message", _backend()
    if (device, encodes) not in layout.launches:
        upload(device, (layout, encodes))
    tables, rows, launches = layout.launches[device, encodes]
    calls = []
    for launch, table in launches:
        kind = launch.kind
        variant = kind.variant(backend)._replace(
            native=backend != "interpreter"
            and converts_exactly(device, plan.fp8_type(kind.dtype), backend),
            has_fp8=bool(hardware.native_dtypes(device)),
            reads=reads,
            writes=writes,
            value_type=plan.type_name(dtype),
            sum_type=plan.type_name(sums) if sums else "",
            largest_value=torch.finfo(dtype).max,
        )
        if kind.dtype == dtype and reads != "terms" and dtype.itemsize == 2:
            # These may be other types' bytes, and a conversion would change any that spell NaN.
            variant = variant._replace(value_type="bits16", exact="bits16")
        maxima = launch.groups if encodes and kind.wide else 0
        fixed = table, len(launch.entries), launch.tiles, rows, int(layout.rows is not None), maxima
        passes = [variant._replace(writes="maxima"), variant] if maxima else [variant]
        calls += [
            _Call(launch.tiles, maxima, one.writes == "maxima", (*fixed, one), one.options)
            for one in passes
        ]
    return tables, calls


def _backend() -> str:
    if not isinstance(transcode, triton.JITFunction):
        return "interpreter"
    return "cuda" if torch.version.hip is None else "hip"
