"""The Triton kernels, for GPU tensors. ``codec/__init__.py`` has checked every size."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from float8comm import hardware
from float8comm.codec.layout import Layout, Segment
from float8comm.codec.rounding import PLAIN, Rounding
from float8comm.codec.triton import plan
from float8comm.codec.triton.kernel import transcode

_NATIVE_TYPES = {
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.float8_e4m3fnuz: tl.float8e4b8,
    torch.float8_e5m2fnuz: tl.float8e5b16,
}
_NO_SKIP = 2**31 - 1
_converts: dict[tuple[torch.device, torch.dtype], bool] = {}


def encode(
    layout: Layout,
    values: Tensor,
    codes: Tensor,
    scales: Tensor,
    skip: int | None,
    rounding: Rounding,
) -> None:
    _run(layout, _reading_values(values, skip) | _writing_codes(codes, scales, rounding))


def decode(layout: Layout, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    reading = _reading_codes(codes[None], scales, 0, 1.0) | _value_type(out)
    _run(layout, reading | _writing_values(out))


def decode_sum(
    layout: Layout, messages: Tensor, own: Tensor, own_at: int, factor: float, out: Tensor
) -> None:
    reading = _reading_values(own, None) | _reading_codes(messages, messages, own_at, factor)
    _run(layout, reading | _writing_values(out))


def decode_sum_encode(
    layout: Layout,
    messages: Tensor,
    own: Tensor,
    own_at: int,
    factor: float,
    out: Tensor,
    rounding: Rounding,
) -> None:
    reading = _reading_values(own, None) | _reading_codes(messages, messages, own_at, factor)
    _run(layout, reading | _writing_codes(out, out, rounding))


_UNUSED: dict[str, Any] = {
    **dict.fromkeys(["values", "codes", "scales", "out_scales"]),
    **dict.fromkeys(["limits", "amaxes", "saturated", "maxima"]),
    **dict.fromkeys(["values_pitch", "skip", "codes_pitch", "terms", "term_pitch", "own_at"], 0),
    **{"factor": 1.0, "seed": 0, "maxima_pitch": 0, "READS_VALUES": False, "READS_CODES": False},
}


def _value_type(values: Tensor) -> dict[str, Any]:
    return {"VALUES": plan.type_name(values.dtype), "LARGEST_VALUE": torch.finfo(values.dtype).max}


def _addressed(values: Tensor) -> Tensor:
    return values.view(torch.int16) if values.dtype == torch.bfloat16 else values


def _pitch(tensor: Tensor, dim: int) -> int:
    return tensor.stride(dim) if tensor.size(dim) > 1 else 0  # 0 does not spoil the alignment


def _reading_values(values: Tensor, skip: int | None) -> dict[str, Any]:
    return _value_type(values) | {
        "READS_VALUES": True,
        "values": _addressed(values),
        "values_pitch": _pitch(values, 0),
        "skip": _NO_SKIP if skip is None else skip,
    }


def _reading_codes(codes: Tensor, scales: Tensor, own_at: int, factor: float) -> dict[str, Any]:
    return {
        "READS_CODES": True,
        "codes": codes,
        "scales": scales,
        "codes_pitch": _pitch(codes, 1),
        "terms": codes.size(0),
        "term_pitch": _pitch(codes, 0),
        "own_at": own_at,
        "factor": float(factor),
    }


def _writing_values(out: Tensor) -> dict[str, Any]:
    return {
        "WRITES": plan.type_name(out.dtype),
        "out": _addressed(out),
        "out_pitch": _pitch(out, 0),
    }


def _writing_codes(codes: Tensor, scales: Tensor, rounding: Rounding) -> dict[str, Any]:
    arguments = {
        "WRITES": "codes",
        "out": codes,
        "out_scales": scales,
        "out_pitch": _pitch(codes, 0),
    }
    arguments["seed"] = rounding.seed - (rounding.seed >> 31 << 32)  # always an int32
    if rounding.limits is not None:
        limit, amax, saturated = rounding.limits
        arguments |= {"limits": limit, "amaxes": amax.view(torch.int32), "saturated": saturated}
    return arguments


def _run(layout: Layout, arguments: dict[str, Any], native: bool | None = None) -> None:
    out, encodes = arguments["out"], arguments["WRITES"] == "codes"
    with torch.cuda.device(out.device) if out.is_cuda else nullcontext():
        for launch in plan.launches(layout, encodes):
            dtype, grid = launch.kind.dtype, (launch.tiles, out.size(0))
            converts = _hardware_converts(out.device, dtype) if native is None else native
            own = _UNUSED | arguments | launch.constants
            own |= {"HARDWARE": out.is_cuda, "NATIVE": _NATIVE_TYPES[dtype] if converts else None}
            own |= {
                "table": plan.table_on(out.device, launch.entries),
                "entries": len(launch.entries),
            }
            if encodes and launch.kind.wide and launch.kind.compressed:
                maxima = out.new_zeros((out.size(0), launch.groups), dtype=torch.int32)
                own |= {"maxima": maxima, "maxima_pitch": launch.groups}
                _start(grid, own | {"WRITES": "maxima"})
            _start(grid, own)


def _start(grid: tuple[int, int], arguments: dict[str, Any]) -> None:
    backend = "hip" if torch.version.hip else "cuda"
    transcode[grid](**arguments, **_compiler_options(arguments, backend))


def _compiler_options(arguments: dict[str, Any], backend: str) -> dict[str, Any]:
    # A fused multiply-add would round sums differently from the reference.
    options: dict[str, Any] = {"enable_fp_fusion": False}
    if backend == "cuda" and arguments["READS_VALUES"] and arguments["READS_CODES"]:
        options["maxnreg"] = 128  # given no limit, the assembler picks a low one and sums spill
    return options


def _hardware_converts(device: torch.device, dtype: torch.dtype) -> bool:
    """The first call for a device and a type waits for a check on that device."""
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
        _run(
            layout, _reading_values(values, None) | _writing_codes(message, message, PLAIN), native
        )
        reading = _reading_codes(message[None], message, 0, 1.0) | _value_type(decoded)
        _run(layout, reading | _writing_values(decoded), native)
        return torch.cat([message, decoded.view(torch.uint8)], 1)

    expected = round_trip(False)
    try:
        return torch.equal(round_trip(True), expected)
    except Exception as error:  # Triton's front end, passes and assembler each raise their own
        warnings.warn(f"converting to {dtype} in software: {error}", RuntimeWarning, stacklevel=2)
        return False
