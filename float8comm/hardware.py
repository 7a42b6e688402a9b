"""What a device supports."""

from collections.abc import Sequence
from ctypes import byref
from dataclasses import replace
from typing import NamedTuple

import pynvml
import torch
from torchao.quantization import PerTensor

from float8comm.format import E8M0, FP8_DTYPES, INT4, MXFP8, NVFP4, WireFormat, describe


class UnsupportedHardwareError(RuntimeError):
    """The device has no hardware support for the FP8 weight format that was asked for."""


class _Gpu(NamedTuple):
    name: str
    per_tensor: bool
    per_row: bool
    fnuz: bool = False
    microscaled: tuple[WireFormat, ...] = ()


def _describe(device: torch.device) -> _Gpu:
    if device.type != "cuda":
        return _Gpu(str(device), per_tensor=False, per_row=False)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        sm = 10 * properties.major + properties.minor
        name, microscaled = f"{properties.name} (sm{sm})", (MXFP8, NVFP4) if sm >= 100 else ()
        return _Gpu(name, per_tensor=sm >= 89, per_row=sm >= 90, microscaled=microscaled)
    arch = properties.gcnArchName.split(":")[0]
    # gfx94x is MI300 and gfx95x MI350. Of the Radeon lines, gfx12 is the first with FP8.
    generation = int(arch[3:], 16) >> 4
    has_fp8 = 0x94 <= generation < 0x100 or generation >= 0x120
    name, has_mx = f"{properties.name} ({arch})", (MXFP8,) if generation == 0x95 else ()
    return _Gpu(name, has_fp8, has_fp8, fnuz=generation == 0x94, microscaled=has_mx)


def wire_dtype(format: WireFormat, device: torch.device) -> torch.dtype:
    """Returns the type by which the kernels know the format. ``None`` is the device's e4m3."""
    if format.scale_dtype == E8M0:
        return E8M0
    if format.dtype is not None:
        return format.dtype
    return torch.float8_e4m3fnuz if _has_fnuz(device) else torch.float8_e4m3fn


def _has_fnuz(device: torch.device) -> bool:
    return torch.version.hip is not None and _describe(device).fnuz


def resolved(format: WireFormat | None, device: torch.device) -> WireFormat | None:
    """Returns the format with the dtype that ``None`` means here. Ranks may differ in that."""
    if format is None or format.dtype is not None:
        return format
    return replace(format, dtype=wire_dtype(format, device))


def likely_device() -> torch.device:
    """Returns where this process computes, for when no tensor shows it."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def nvlink_domain(device: torch.device) -> str | None:
    """Names the NVLink fabric that joins this GPU to other hosts' GPUs, as in an NVL72 rack."""
    if device.type != "cuda" or torch.version.hip is not None or not torch.cuda.is_available():
        return None
    return fabric_of(f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def fabric_of(gpu_uuid: str) -> str | None:
    fabric = pynvml.c_nvmlGpuFabricInfoV_t()
    try:
        pynvml.nvmlInit()
        pynvml.nvmlDeviceGetGpuFabricInfoV(
            pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid), byref(fabric)
        )
    except pynvml.NVMLError:  # the GPU or its driver knows of no fabrics
        return None
    cluster = bytes(fabric.clusterUuid)
    if fabric.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED or not any(cluster):
        return None
    return f"{cluster.hex()}/{fabric.cliqueId}"


def is_capturing(device: torch.device) -> bool:
    """Returns whether a CUDA graph is recording the current stream."""
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    return is_gpu and torch.cuda.is_current_stream_capturing()


def native_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """Returns the FP8 types that the device converts in hardware."""
    gpu = _describe(device)
    if not gpu.per_tensor:
        return ()
    return tuple(dtype for dtype in FP8_DTYPES if str(dtype).endswith("fnuz") == gpu.fnuz)


def can_multiply(shape: Sequence[int]) -> bool:
    """Returns whether cuBLAS and hipBLASLt take an FP8 weight of this shape."""
    return all(size % 16 == 0 for size in shape)


def check_weight_format(format: WireFormat, device: torch.device) -> None:
    """Refuses FP8 and FP4 weights on a device that has no hardware for them."""
    if device.type in ("cpu", "meta") or format.dtype in (torch.int8, INT4, torch.bfloat16):
        return
    gpu = _describe(device)
    if format in gpu.microscaled:
        return
    if format in (MXFP8, NVFP4):
        raise UnsupportedHardwareError(
            f"{describe(format)} weights need NVIDIA sm100 or later"
            f"{', or AMD MI350' * (format == MXFP8)}, but the device is {gpu.name}. In "
            "Float8CommConfig, pass emulate=True to send the same bytes converted in software."
        )
    per_tensor = isinstance(format.granularity, PerTensor)
    if gpu.per_tensor if per_tensor else gpu.per_row:
        return
    raise UnsupportedHardwareError(
        f"FP8 weights with {format.granularity} need NVIDIA {'sm89' if per_tensor else 'sm90'} or "
        f"AMD MI300 or later, but the device is {gpu.name}. In Float8CommConfig, pass emulate=True "
        "to send the same bytes converted in software, "
        + ("granularity=PerTensor(), which this device has, " if gpu.per_tensor else "")
        + "or weight_format=None to compress only the gradients."
    )
