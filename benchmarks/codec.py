"""The CPU codec on one thread, beside torchao, torch.compile, FBGEMM and a memory copy."""

from collections.abc import Callable, Iterator

import harness
import torch
from report import Plot, Table, report
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor

from float8comm import MXFP8, NVFP4, Float8CommTensor, PerRow, WireFormat, codec
from float8comm.cli.measure import alternate
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment

SHAPE = 2048, 2048


def formula(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.float().abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    return (x.float() * scale.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def inverse(codes: Tensor, scale: Tensor) -> Tensor:
    return (codes.float() * scale).bfloat16()


def against_torchao(repeats: int) -> Table:
    x = torch.randn(SHAPE).bfloat16()
    encode, decode = torch.compile(formula), torch.compile(inverse)
    calls = {
        "torchao Float8Tensor": lambda: Float8Tensor.from_hp(x, granularity=PerRow()).dequantize(),
        "torch.compile": lambda: decode(*encode(x)),
        "float8comm": lambda: Float8CommTensor.from_hp(x).dequantize(),
        "copies of as many bytes": lambda: x[: len(x) * 3 // 4].clone().clone(),
    }
    times = alternate(calls, repeats)
    peer = times["torchao Float8Tensor"]
    rows = [{"codec": name, "ms": t * 1e3, "speed-up": peer / t} for name, t in times.items()]
    title = f"from_hp and dequantize, bf16 {SHAPE}, per row, one thread"
    return Table("codec", title, rows, Plot("codec", "speed-up"))


def microscaled(repeats: int) -> Table:
    x = torch.randn(SHAPE).bfloat16()

    def nvfp4() -> Tensor:
        scale = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize()

    def mxfp8() -> Tensor:
        return MXTensor.to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL).dequantize()

    rows = []
    for name, format, peer in ("MXFP8", MXFP8, mxfp8), ("NVFP4", NVFP4, nvfp4):
        calls = {"torchao": peer, "float8comm": round_trip(x, format)}
        theirs, ours = alternate(calls, repeats).values()
        errors = [(call().float() - x).norm().item() for call in calls.values()]
        row = {"format": name, "torchao, ms": theirs * 1e3, "float8comm, ms": ours * 1e3}
        rows.append(row | {"speed-up": theirs / ours, "error / torchao's": errors[1] / errors[0]})
    return Table("microscaled-speed", f"Encode and decode bf16 {SHAPE}, one thread", rows)


def round_trip(x: Tensor, format: WireFormat) -> Callable[[], Tensor]:
    layout = Layout.packed([Segment.of(x.shape, format, x.dtype, x.device)])

    def call() -> Tensor:
        out = x.new_empty((1, x.numel()))
        codec.decode(layout, codec.encode(layout, x.view(1, -1)), out)
        return out.view(x.shape)

    return call


def by_format(repeats: int) -> Table:
    x = torch.randn(SHAPE)
    half, rows_of_128, ops = x.bfloat16(), x.view(-1, 128), torch.ops.quantized
    formats = {
        "e4m3": WireFormat(),
        "e4m3, stochastic": WireFormat(rounding="stochastic"),
        "int8": WireFormat(torch.int8),
        "int8, rotated": WireFormat(torch.int8, rotate=True),
        "int4": WireFormat(torch.int4),
        "int4, rotated": WireFormat(torch.int4, rotate=True),
        "MXFP8": MXFP8,
        "NVFP4": NVFP4,
    }
    calls = {(name, "bf16"): round_trip(half, format) for name, format in formats.items()}
    calls |= {(name, "fp32"): round_trip(x, format) for name, format in formats.items()}
    calls["FBGEMM 8-bit", "fp32"] = lambda: ops.embedding_bag_byte_unpack(
        ops.embedding_bag_byte_prepack(rows_of_128)
    )
    calls["FBGEMM 4-bit", "fp32"] = lambda: ops.embedding_bag_4bit_unpack(
        ops.embedding_bag_4bit_prepack(rows_of_128)
    )
    rows: dict[str, dict[str, object]] = {}
    for (name, dtype), seconds in alternate(calls, repeats).items():
        rows.setdefault(name, {"format": name})[f"{dtype}, ms"] = seconds * 1e3
    title = f"Encode and decode {SHAPE}, one thread"
    return Table("formats-speed", title, list(rows.values()), Plot("format", "fp32, ms"))


def tables(only: list[str], repeats: int) -> Iterator[Table]:
    torch.set_num_threads(1)
    harness.keep_freed_memory()
    for name in only:
        yield {"torchao": against_torchao, "microscaled": microscaled, "formats": by_format}[name](
            repeats
        )


if __name__ == "__main__":
    args = harness.options(__doc__, "torchao", "microscaled", "formats").parse_args()
    report(args, tables(args.only, 5 if args.quick else 41))
