"""The GPU kernels at 64 MiB of bf16, beside torchao's casts and a copy; then the host's cost."""

import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import harness
import torch
from host import count_calls, dispatch, fake_cluster
from report import Plot, Table, report
from torch import Tensor
from torchao.quantization import Float8Tensor

from float8comm import MXFP8, NVFP4, PerBlock, PerRow, WireFormat, codec, hardware
from float8comm.cli.measure import COLLECTIVES, Row, alternate, collective, synchronize
from float8comm.codec import deltas
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment

BURST = 20  # calls for each timing, so that the host keeps ahead of the device


def torchao_cast(x: Tensor) -> tuple[Tensor, Tensor]:
    cast = Float8Tensor.from_hp(x, granularity=PerRow(), kernel_preference="torch")
    return cast.qdata, cast.scale


def torchao_uncast(codes: Tensor, scale: Tensor) -> Tensor:
    return (codes.float() * scale).bfloat16()


def calls_on(x: Tensor) -> dict[str, tuple[Callable[[], object], float]]:
    """Each call, and the bytes that it must read and write for each element."""
    out, flat, cast = torch.empty_like(x), x.view(1, -1), torchao_cast(x)
    compiled_cast, compiled_uncast = torch.compile(torchao_cast), torch.compile(torchao_uncast)
    calls = {
        "copy": (lambda: out.copy_(x), 4.0),
        "encode: torchao": (lambda: torchao_cast(x), 3),
        "encode: torchao, compiled": (lambda: compiled_cast(x), 3),
        "decode: torchao": (lambda: torchao_uncast(*cast), 3),
        "decode: torchao, compiled": (lambda: compiled_uncast(*cast), 3),
    }

    if x.is_cuda and not hardware.native_dtypes(x.device):  # where Triton has no FP8 type
        calls = {name: call for name, call in calls.items() if "compiled" not in name}

    def add(name: str, format: WireFormat) -> None:
        layout = Layout.packed([Segment.of(x.shape, format, x.dtype, x.device)])
        message, each = codec.encode(layout, flat), layout.nbytes / x.numel()
        terms, again = (layout, message.expand(2, 1, -1), flat, 0, 0.5), torch.empty_like(message)
        calls[f"encode: {name}"] = lambda: codec.encode(layout, flat, again), 2 + each
        calls[f"decode: {name}"] = (
            lambda: codec.decode(layout, message, out.view(1, -1)),
            2 + each,
        )
        if isinstance(format.granularity, PerBlock):
            return
        calls[f"sum: {name}"] = lambda: codec.decode_sum(*terms, out.view(1, -1)), 4 + each
        calls[f"sum and encode: {name}"] = (
            lambda: codec.decode_sum_encode(*terms, again),
            2 + 2 * each,
        )

    add("per row", WireFormat(None, PerRow()))
    add("per 128", WireFormat())
    add("per block", WireFormat(None, PerBlock([128, 128])))
    add("int8, rotated", WireFormat(torch.int8, rotate=True))
    add("int4, rotated", WireFormat(torch.int4, rotate=True))
    add("MXFP8", MXFP8)
    add("NVFP4", NVFP4)
    masters = 0.02 * flat[0].float()
    base, moved = masters.bfloat16(), (masters + 6e-5 * torch.randn_like(masters)).bfloat16()
    delta, copy = deltas.encode(moved, base)[0][None], base[None].clone()
    calls["encode a delta of 6e-5"] = lambda: deltas.encode(moved, base), 4.35
    calls["copy, and apply that delta"] = lambda: deltas.apply_(delta, copy.copy_(base)), 8.35
    calls["checksum"] = lambda: deltas.checksum(base), 2
    return calls


def in_bursts(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    if device.type == "cpu":
        return lambda: [call() for _ in range(BURST)][-1]
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(BURST):
            call()
    return graph.replay


def measure(x: Tensor, repeats: int) -> list[Row]:
    calls = calls_on(x)
    bursts = {name: in_bursts(call, x.device) for name, (call, _) in calls.items()}
    times = {name: t / BURST for name, t in alternate(bursts, repeats, x.device).items()}
    rates = {name: each * x.numel() / times[name] for name, (_, each) in calls.items()}
    rows = []
    for name, rate in rates.items():
        row = {"kernel": name, "µs": times[name] * 1e6, "GB/s": rate / 1e9}
        row["share of the copy's"] = rate / rates["copy"]
        peer = times.get(f"{name.split(':')[0]}: torchao, compiled")
        row["speed-up over compiled"] = peer and peer / times[name]
        if ": per " in name:
            is_met = rate >= 0.85 * rates["copy"] and (peer is None or peer > times[name])
            row["target"] = "met" if is_met else "MISSED"
        rows.append(row)
    return rows


def host_costs(device: torch.device, repeats: int) -> list[Row]:
    """The kernels are real and NCCL is fake, so this is all of the host's time but NCCL's own."""
    whole, rows = torch.zeros(8 << 20, dtype=torch.bfloat16, device=device), []
    for ranks in 8, 512:
        with fake_cluster(ranks):
            makers = {name: partial(collective, name, whole) for name in COLLECTIVES[:4]}
            makers["new splits"] = partial(dispatch, whole.view(-1, 256), new_splits=True)
            for name, make in makers.items():
                plain, ours = make(None), make(WireFormat())
                row = {"ranks": ranks, "collective": name, "calls": count_calls(ours)}
                with torch.profiler.profile() as profile:
                    ours()
                    synchronize(device)
                events = [event.name for event in profile.events()]
                row["kernels"] = sum("transcode" in event for event in events)
                row["NCCL calls"] = sum(event.startswith("c10d::") for event in events)
                for side, call in ("PyTorch", plain), ("float8comm", ours):
                    times = timeit.repeat(
                        call, lambda: synchronize(device), number=1, repeat=repeats
                    )
                    row[f"{side}, host µs"] = statistics.median(times) * 1e6
                rows.append(row)
    return rows


def tables(device: torch.device, repeats: int) -> Iterator[Table]:
    rows = measure(torch.randn(8192, 4096, device=device).bfloat16(), repeats)
    title = f"Kernels on {torch.cuda.get_device_name()}; the target is 0.85, and ahead of compiled"
    yield Table("gpu", title, rows, Plot("kernel", "GB/s"))
    yield Table("gpu-host", "One collective of 8M elements", host_costs(device, 4 * repeats))


if __name__ == "__main__":
    args = harness.options(__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    report(args, tables(torch.device("cuda", 0), 5 if args.quick else 25))
