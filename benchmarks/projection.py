"""The cost model, beside measurements on a limited link (which needs root) and for GPUs."""

import math
from collections.abc import Iterator

import harness
import torch
import torch.distributed as dist
from report import Table, report

from float8comm.check import launcher, links, machine
from float8comm.check.cost_model import Cluster, compressed_seconds, plain_seconds
from float8comm.check.measure import COLLECTIVES, Row

CPU = torch.device("cpu")
NBYTES = 16 << 20


def against_measurements(gbit: float, repeats: int) -> list[Row]:
    """With the rates that ``python -m float8comm`` measures."""
    per_node = dist.get_world_size() // 2
    rates = {"local": math.inf} | links.link_rates(launcher.nodes(CPU), NBYTES // 4, CPU)
    cluster = Cluster(2, per_node, **rates, codec=machine.codec_rate(CPU), on_gloo=True)
    row = {"Gbit/s": f"{gbit:g}", "ranks a node": per_node}
    for name in COLLECTIVES:
        measured = links.time_collective(name, NBYTES, CPU, repeats).compressed
        row[name] = f"{compressed_seconds(cluster, name, NBYTES) / measured - 1:+.0%}"
    return [row]


def on_paper() -> list[Row]:
    rows, nbytes = [], 1 << 30
    for gbit in 25, 100, 400, 3200:
        cluster = Cluster(8, 8, gbit * 1e9 / 8, local=370e9, codec=1500e9)
        flat = compressed_seconds(cluster, "all_to_all", nbytes)
        for name in COLLECTIVES[:3]:
            plain, ours = (f(cluster, name, nbytes) for f in (plain_seconds, compressed_seconds))
            row = {"Gbit/s a node": gbit, "collective": name, "bf16 ring, ms": plain * 1e3}
            row["flat FP8, ms"] = flat * 1e3 if name == "reduce_scatter" else None
            rows.append(row | {"float8comm, ms": ours * 1e3, "speed-up": plain / ours})
    return rows


def tables(only: list[str], repeats: int) -> Iterator[Table]:
    if "measured" in only:
        rows = []
        for gbit, ranks in (0.5, 2), (1, 2), (1, 4), (10, 2):
            rows += harness.on_ranks(against_measurements, gbit, repeats, ranks=ranks, gbit=gbit)
        yield Table("model-error", "The cost model's error against measured times", rows)
    if "paper" in only:
        yield Table("projection", "Projection: 1 GiB of bf16, 8 nodes of 8 GPUs", on_paper())


if __name__ == "__main__":
    args = harness.options(__doc__, "measured", "paper").parse_args()
    report(args, tables(args.only, 2 if args.quick else 9))
