"""What one process can tell: versions, the device, and whether its kernels are right and fast."""

from importlib import metadata

import torch
from torchao.quantization import PerRow, PerTensor

from float8comm import codec, hardware
from float8comm.cli.measure import alternate
from float8comm.codec import reference
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import DEFAULT_ROUNDING
from float8comm.codec.segment import Segment
from float8comm.format import MXFP8, NVFP4, WIRE_DTYPES, WireFormat, describe


def versions() -> str:
    found = []
    for package in "float8comm", "torch", "torchao", "triton":
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def gate(device: torch.device) -> str:
    answers = []
    for name, granularity in ("per tensor", PerTensor()), ("per row or group", PerRow()):
        try:
            hardware.check_weight_format(WireFormat(None, granularity), device)
            answers.append(f"{name}: yes")
        except hardware.UnsupportedHardwareError:
            answers.append(f"{name}: only with emulate=True")
    return "; ".join(answers)


def kernels_in_use(device: torch.device) -> str:
    chosen = codec.select(torch.empty(0, device=device))
    name = chosen.__name__.rpartition(".")[2]
    if name == "native":
        return f"native ({chosen.INSTRUCTION_SETS[chosen.instruction_set]})"
    return f"{name} (slow)" if chosen is reference else name


def self_test(device: torch.device) -> list[str]:
    """Returns the formats in which the kernels differ from the reference."""
    values = torch.randn(2, 5008, generator=torch.Generator().manual_seed(0)).bfloat16()
    values[0, :128], values[1, 300] = 0, torch.inf
    formats = [*map(WireFormat, WIRE_DTYPES), WireFormat(torch.int8, rotate=True), MXFP8, NVFP4]
    failed = []
    for format in formats:
        layout = Layout.packed([Segment.of(values.shape[1:], format, values.dtype, values.device)])
        results: list[torch.Tensor] = []
        for x in values.to(device), values:
            chosen = reference if results else codec.select(x)
            messages, out = x.new_zeros((2, layout.nbytes), dtype=torch.uint8), torch.zeros_like(x)
            chosen.encode(layout, x, messages, messages, DEFAULT_ROUNDING)
            chosen.decode(layout, messages[:1], messages[:1], out[:1])
            chosen.decode_sum(layout, messages[:, None], x[:1], 1, 0.5, out[1:])
            results.append(torch.cat([messages, out.float().nan_to_num(-1)], 1).cpu())
        if not torch.equal(*results):
            failed.append(describe(format))
    return failed


def codec_rate(device: torch.device) -> float:
    """Bytes of bf16 a second, in one direction."""
    x = torch.randn(1, 1 << (23 if device.type == "cpu" else 26), device=device).bfloat16()
    layout = Layout.packed([Segment.of(x.shape, WireFormat(), x.dtype, x.device)])
    message = codec.encode(layout, x)
    calls = {"both": lambda: codec.decode(layout, codec.encode(layout, x, message), x)}
    return 2 * x.nbytes / alternate(calls, 7, device)["both"]
