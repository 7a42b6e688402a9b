"""The Triton kernels, for GPU tensors. ``codec/__init__.py`` has checked every size."""

import math
import warnings
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from float8comm import hardware
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING, Rounding
from float8comm.codec.segment import ALIGNMENT, Segment
from float8comm.codec.triton import plan
from float8comm.codec.triton.delta_encoder import encode_delta  # noqa: F401
from float8comm.codec.triton.deltas import apply_deltas, checksum  # noqa: F401
from float8comm.codec.triton.kernel import transcode
from float8comm.format import stored_dtypes

_NATIVE_TYPES = {
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.float8_e4m3fnuz: tl.float8e4b8,
    torch.float8_e5m2fnuz: tl.float8e5b16,
}
_converts: dict[tuple[torch.device, torch.dtype], bool] = {}


def load_driver() -> None:
    """Starts Triton's driver.

    Triton compiles a C module the first time that its driver is used, and that can fail.
    """
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it raises its own errors, the compiler's, and assertions
        raise ImportError(f"Triton cannot load its driver: {error}") from error


def encode(
    layout: Layout, values: Tensor, codes: Tensor, scales: Tensor, rounding: Rounding
) -> None:
    _run(layout, "codes", (values, None, None, codes, scales), rounding=rounding)


def decode(layout: Layout, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    _run(layout, "values", (out, codes, scales, None, None))


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor | None, own_at: int, factor: float, out: Tensor
) -> None:
    _run(layout, "sums", (own, messages, messages, out, None), own_at, factor)


def decode_sum_encode(
    layout: Layout,
    messages: Tensor,
    own: Tensor,
    own_at: int,
    factor: float,
    out: Tensor,
    rounding: Rounding,
) -> None:
    _run(layout, "codes", (own, messages, messages, out, out), own_at, factor, rounding)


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
        ready = [(launch, next(tensors)) for launch in launches]
        layout.launches[device, encodes] = tables, None if layout.rows is None else rows, ready


class _Call:
    """One launch, with every argument that does not change from call to call."""

    def __init__(self, launch: plan.Launch, arguments: dict[str, Any]) -> None:
        self.tiles, self.arguments = launch.tiles, arguments
        self.options = {"num_warps": launch.kind.warps}
        self.fixed = [arguments[name] for name in transcode.arg_names if name in arguments]
        self.writes_maxima = arguments["WRITES"] == "maxima"
        self.compiled: Any = None

    def compile_and_run(self, grid: tuple[int, int, int], changing: tuple[Any, ...]) -> None:
        options = self.options | _compiler_options(self.arguments)
        # Later calls skip Triton's search for this kernel. Its interpreter returns none.
        self.compiled = transcode[grid](*changing, *self.fixed, **options)


class _Calls(NamedTuple):
    tables: plan.Tables
    calls: list[_Call]


# The kernel's first five arguments: values, codes, scales, out and out_scales.
_Operands = tuple[Any, Any, Any, Any, Any]


def _run(
    layout: Layout,
    writes: str,
    operands: _Operands,
    own_at: int = -1,
    factor: float = 1.0,
    rounding: Rounding = DEFAULT_ROUNDING,
    native: bool | None = None,
) -> None:
    device = (operands[1] if operands[0] is None else operands[0]).device
    if device.type != "cpu" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _run(layout, writes, operands, own_at, factor, rounding, native)
    # This has all that Triton specialises a kernel on, and all that the fixed arguments come from.
    # The number of parts only sets the grid, so an all-to-all's rows share a launch.
    parts = operands[1 if operands[3] is None else 3].shape[0]
    if not parts:
        return None
    forms = [
        x is None or (x.dtype, x.shape[:-2], x.shape[-2] > 1, x.stride(), x.data_ptr() % 16)
        for x in operands
    ]
    key = writes, device, own_at, rounding.limits is None, native, *forms
    if key not in layout.launches:
        layout.launches[key] = _calls(layout, writes, operands, own_at, device, native)
    tables, calls = layout.launches[key]
    stream = None
    if device.type != "cpu":
        tables.use_on(stream := triton.runtime.driver.active.get_current_stream(device.index))
    seed = rounding.seed - (rounding.seed >> 31 << 32)  # always an int32
    changing = *operands, float(factor), seed, *(rounding.limits or (None,) * 3)
    maxima = None
    for call in calls:
        grid, groups = (call.tiles * parts, 1, 1), call.arguments["maxima_pitch"]
        if call.writes_maxima:
            maxima = torch.zeros((parts, groups), dtype=torch.int32, device=device)
        arguments = *changing, maxima if groups else None
        if call.compiled is None:
            call.compile_and_run(grid, arguments)
        else:
            call.compiled[grid](*arguments, *call.fixed, stream=stream)
    return None


def _calls(
    layout: Layout,
    writes: str,
    operands: _Operands,
    own_at: int,
    device: torch.device,
    native: bool | None,
) -> _Calls:
    values, codes, _, out, _ = operands
    encodes = writes == "codes"
    if (device, encodes) not in layout.launches:
        upload(device, (layout, encodes))
    tables, rows, launches = layout.launches[device, encodes]
    has_terms, dtype = (
        codes is not None and codes.ndim == 3,
        (out if values is None else values).dtype,
    )
    shared = {
        "rows": rows,
        "values_pitch": _pitch(values, 0),
        "codes_pitch": _pitch(codes, -2),
        "terms": len(codes) if has_terms else 1,
        "term_pitch": _pitch(codes, 0) if has_terms else 0,
        "own_at": own_at,
        "out_pitch": _pitch(out, 0),
        "VALUES": plan.type_name(dtype),
        "READS_VALUES": values is not None and writes != "values",
        "READS_CODES": codes is not None,
        "WRITES": plan.type_name(out.dtype) if writes == "sums" else writes,
        "LARGEST_VALUE": torch.finfo(dtype).max,
        "PARTITIONED": layout.partitioned_numel > 0,
        "HARDWARE": device.type != "cpu",
        "AMD": torch.version.hip is not None,
    }
    has_aligned_codes = writes != "values" or _alignment(codes, ALIGNMENT) == ALIGNMENT
    calls = []
    for launch, table in launches:
        kind = launch.kind
        code_dtype, _ = stored_dtypes(kind.dtype)
        converts = _hardware_converts(device, code_dtype) if native is None else native
        multiple = launch.source_multiple if layout.partitioned_numel else launch.start_multiple
        arguments = shared | kind.constants
        arguments |= {
            "table": table,
            "entries": len(launch.entries),
            "tiles": launch.tiles,
            "maxima_pitch": launch.groups if encodes and kind.wide and kind.compressed else 0,
            "VALUES_ALIGNMENT": (alignment := _alignment(values, multiple)),
            "REALIGNS": alignment < 8
            and has_aligned_codes
            and kind.can_realign(dtype, writes == "values"),
            "SUM_ALIGNMENT": _alignment(out if writes == "sums" else None, launch.start_multiple),
            "NATIVE": _NATIVE_TYPES[code_dtype] if converts else None,
        }
        if not kind.compressed and kind.dtype == dtype and not has_terms and dtype.itemsize == 2:
            # These may be other types' bytes, and a conversion would change any that spell NaN.
            arguments["VALUES"] = arguments["EXACT_TYPE"] = "bits16"
        if arguments["maxima_pitch"]:
            calls.append(_Call(launch, arguments | {"WRITES": "maxima"}))
        calls.append(_Call(launch, arguments))
    return _Calls(tables, calls)


def _pitch(tensor: Tensor | None, dim: int) -> int:
    # 0 does not spoil the alignment.
    return tensor.stride(dim) if tensor is not None and tensor.size(dim) > 1 else 0


def _alignment(values: Tensor | None, multiple: int) -> int:
    """Returns the alignment in bytes of every row's elements at multiples of ``multiple``."""
    if values is None:
        return ALIGNMENT
    elements = math.gcd(multiple, _pitch(values, 0))
    return math.gcd(ALIGNMENT, values.data_ptr(), elements * values.itemsize)


def _compiler_options(arguments: dict[str, Any]) -> dict[str, Any]:
    # A fused multiply-add would round sums differently from the reference.
    options: dict[str, Any] = {"enable_fp_fusion": False}
    if not arguments["AMD"] and arguments["READS_VALUES"] and arguments["READS_CODES"]:
        options["maxnreg"] = 128  # given no limit, the assembler picks a low one and sums spill
    return options


def _hardware_converts(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether the GPU's own conversion gives the reference's codes.

    The first call for a device and a type waits for a check on that device.
    """
    if (device, dtype) not in _converts:
        has_it = dtype in hardware.native_dtypes(device)
        _converts[device, dtype] = has_it and _gives_the_same_bytes(device, dtype)
    return _converts[device, dtype]


def _gives_the_same_bytes(device: torch.device, dtype: torch.dtype) -> bool:
    # Every tie, and the fp32 numbers on each side, which a detour through fp16 would get wrong.
    ties = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device) << 16
    largest = torch.finfo(dtype).max
    values = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    values = values.nan_to_num().clamp(-largest, largest).view(-1, 64).repeat(1, 2)
    values[:, -1] = largest  # so that every scale is 1
    values = values.view(1, -1)
    layout = Layout.packed([Segment.compressed(values.numel(), values.numel(), 128, dtype)])

    def round_trip(native: bool) -> Tensor:
        message = values.new_zeros((1, layout.nbytes), dtype=torch.uint8)
        decoded = torch.empty_like(values)
        _run(layout, "codes", (values, None, None, message, message), native=native)
        _run(layout, "values", (decoded, message, message, None, None), native=native)
        return torch.cat([message, decoded.view(torch.uint8)], 1)

    expected = round_trip(False)
    try:
        return torch.equal(round_trip(True), expected)
    except Exception as error:  # Triton's front end, passes and assembler each raise their own
        warnings.warn(f"converting to {dtype} in software: {error}", RuntimeWarning, stacklevel=2)
        return False
