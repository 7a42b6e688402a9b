"""Each collective beside torch.distributed in bf16, on a limited link. It needs root."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import harness
import torch
import torch.distributed as dist
from host import dispatch
from report import Plot, Table, report

import float8comm.distributed as dist8
from float8comm import MXFP8, NVFP4, WireFormat
from float8comm.cli.measure import COLLECTIVES, Row, alternate, collective
from float8comm.distributed import functional
from float8comm.distributed.transport.state import state_of

MIB = 1 << 20


def normal(nbytes: int) -> torch.Tensor:
    torch.manual_seed(dist.get_rank())
    return torch.randn(nbytes // 2, dtype=torch.bfloat16)


def both(name: str, nbytes: int) -> dict[str, object]:
    formats = {"bf16": None, "fp8": WireFormat()}
    if name == "new splits":
        tokens = normal(nbytes).view(-1, 2048)
        return {side: dispatch(tokens, format, new_splits=True) for side, format in formats.items()}
    return {side: collective(name, normal(nbytes), format) for side, format in formats.items()}


def speed(gbit: float, repeats: int) -> list[Row]:
    rows = []
    for name in (*COLLECTIVES, "new splits"):
        calls = both(name, 16 * MIB * (2 if name == "all_gather" else 1))
        times = alternate(calls, repeats)
        sent = {side: harness.bytes_out_of(call) for side, call in calls.items()}
        row = {"Gbit/s": gbit, "collective": name}
        for side in calls:
            row[f"{side} ms"] = times[side] * 1e3
            row[f"{side} bytes / rate, ms"] = sent[side] * 8 / gbit / 1e6
        row["speed-up"], row["bytes"] = times["bf16"] / times["fp8"], sent["fp8"] / sent["bf16"]
        rows.append(row | {"link use": row["fp8 bytes / rate, ms"] / row["fp8 ms"]})
    return rows


def sizes(gbit: float, kibs: list[int]) -> list[Row]:
    rows = []
    for kib in kibs:
        harness.progress(f"{kib} KiB at {gbit} Gbit/s")
        times = alternate(
            both("all_reduce", kib << 10), 201 if kib < 4096 else 15 if kib <= 16384 else 5
        )
        row = {"Gbit/s": gbit, "KiB": kib, "bf16 ms": times["bf16"] * 1e3}
        rows.append(row | {"fp8 ms": times["fp8"] * 1e3, "speed-up": times["bf16"] / times["fp8"]})
    return rows


def every_call(gbit: float, shapes: list[tuple[int, int]]) -> list[Row]:
    """Returns each format's speed-up through each call, at sizes that no chunk divides."""
    formats = {"e4m3": WireFormat(), "MXFP8": MXFP8, "NVFP4": NVFP4}
    formats |= {"rotated int8": WireFormat(torch.int8, rotate=True)}
    formats |= {"bf16, of fp32": WireFormat(torch.bfloat16)}

    def call(name: str, x: torch.Tensor, format: WireFormat | None) -> Callable[[], object]:
        def intercepted() -> None:
            with dist8.compress_collectives(None, format=format, min_bytes=0):
                dist.all_reduce(x)

        world = dist.group.WORLD
        if name == "functional all_reduce":
            return lambda: functional.all_reduce(x, "sum", world, format=format)
        return collective(name, x, format) if name in COLLECTIVES else intercepted

    rows = []
    for shape, name in product(shapes, (*COLLECTIVES, "functional all_reduce", "context")):
        rows.append({"Gbit/s": gbit, "elements": math.prod(shape), "call": name})
        for label, format in formats.items():
            x = torch.randn(shape, dtype=torch.float32 if "fp32" in label else torch.bfloat16)
            calls = {"stock": call(name, x.clone(), None), "ours": call(name, x, format)}
            times = alternate(calls, 9 if x.numel() > MIB else 51)
            rows[-1][label] = times["stock"] / times["ours"]
    return rows


def memory(mibs: list[int]) -> list[Row]:
    harness.resident_bytes()
    rows = []
    for name in COLLECTIVES:
        rows.append({"collective": name})
        collective(name, normal(MIB), WireFormat())()
        for mib in mibs:
            call = collective(name, normal(mib * MIB), WireFormat())
            state_of(dist.group.WORLD).transports.clear()  # so that their pooled buffers count
            before = harness.resident_bytes()
            extra = torch.tensor(harness.peak_resident_bytes(call) - before)
            dist.all_reduce(extra, dist.ReduceOp.MAX)
            rows[-1][f"{mib} MiB"] = extra.item() / (mib * MIB)
    return rows


def across_nodes() -> list[Row]:
    rows = []
    for name in COLLECTIVES[:3]:
        sent = {side: harness.bytes_out_of(call) for side, call in both(name, 16 * MIB).items()}
        rows.append({"collective": name} | {side: n / (16 * MIB) for side, n in sent.items()})
    return rows


def errors() -> Row:
    x, world = normal(2 * MIB), dist.get_world_size()
    dist.all_reduce(exact := x.float())
    dist.all_gather(every := [torch.empty_like(x) for _ in range(world)], x)
    dist8.all_gather_into_tensor(gathered := x.new_empty(world * len(x)), x)
    dist8.reduce_scatter_tensor(part := x.new_empty(len(x) // world), x)
    dist8.all_reduce(x)
    pairs = {
        "all_gather, %": (gathered, torch.cat(every).float()),
        "reduce_scatter, %": (part, exact.chunk(world)[dist.get_rank()]),
        "all_reduce, %": (x, exact),
    }
    percent = {name: 100 * ((a - b).norm() / b.norm()).item() for name, (a, b) in pairs.items()}
    return {"ranks": world} | percent


def tables(only: list[str], quick: bool) -> Iterator[Table]:
    run = harness.on_ranks
    if "speed" in only:
        rows = [
            row
            for gbit in (1, 10)
            for row in run(speed, gbit, 3 if quick else 21 if gbit == 1 else 61, gbit=gbit)
        ]
        title = "16 MiB of bf16 a rank, 2 ranks"
        yield Table("collectives", title, rows, Plot("collective", "speed-up", "Gbit/s"))
    if "sizes" in only:
        kibs = [1, 16, 64, 256, 1024, 4096, 16384, 65536, 163840][: 5 if quick else None]
        rows = [row for gbit in (1, 10) for row in run(sizes, gbit, kibs, gbit=gbit)]
        yield Table("sizes", "All-reduce by size, 2 ranks", rows, Plot("KiB", "speed-up", "Gbit/s"))
    if "calls" in only:
        shapes = [(26, 200), (1366, 5000)][: 1 if quick else None]
        rows = [row for gbit in (1, 10) for row in run(every_call, gbit, shapes, gbit=gbit)]
        yield Table("every-call", "Speed-up through each call, 2 ranks", rows)
    if "memory" in only:
        rows = run(memory, [1, 16, 160][: 2 if quick else None])
        yield Table("extra-memory", "Extra memory, as a share of the larger tensor", rows)
    if "nodes" in only:
        rows = run(across_nodes, ranks=4, gbit=10)
        yield Table("nodes", "Bytes that leave a node, as a share of S; 2 nodes of 2 ranks", rows)
    if "error" in only:
        rows = [run(errors, ranks=ranks) for ranks in (2, 4, 8)]
        yield Table("error", "Relative error on normal data", rows)


if __name__ == "__main__":
    parts = "speed", "sizes", "calls", "memory", "nodes", "error"
    args = harness.options(__doc__, *parts).parse_args()
    report(args, tables(args.only, args.quick))
