"""The cost model, beside measurements on a limited link (which needs root) and for GPUs."""

import itertools
import math
from collections.abc import Iterator

import harness
import torch
import torch.distributed as dist
from report import Table, report

from float8comm import Float8CommConfig
from float8comm.cli import check
from float8comm.cli.measure import COLLECTIVES, Row, ranks_by_node
from float8comm.distributed.algorithms.cost_model import (
    Cluster,
    compressed_seconds,
    step_seconds,
    stock_seconds,
)

CPU = torch.device("cpu")
NBYTES = 16 << 20


def against_measurements(gbit: float, repeats: int) -> list[Row]:
    """With the rates that ``python -m float8comm`` measures."""
    per_node = dist.get_world_size() // 2
    rates = {"local": math.inf} | check.link_rates(ranks_by_node(CPU), NBYTES // 4, CPU)
    cluster = Cluster(2, per_node, **rates, codec=check.codec_rate(CPU), on_gloo=True)
    row = {"Gbit/s": f"{gbit:g}", "ranks a node": per_node}
    for name in COLLECTIVES:
        measured = check.time_collective(name, NBYTES, CPU, repeats).compressed
        row[name] = f"{compressed_seconds(cluster, name, NBYTES) / measured - 1:+.0%}"
    return [row]


def on_paper() -> list[Row]:
    """Speed-ups for one layer of a model of 70B parameters."""
    rows, nbytes = [], 2 * 855e6
    for gbit, nodes in itertools.product((100, 400, 3200), (2, 8, 64, 512)):
        cluster = Cluster(nodes, 8, gbit * 1e9 / 8, local=370e9, codec=1500e9)
        row = {"Gbit/s a node": gbit, "nodes": nodes}
        for name in COLLECTIVES[:2]:
            row[name] = stock_seconds(cluster, name, nbytes) / compressed_seconds(
                cluster, name, nbytes
            )
        for recipe in "lossless", "4bit":
            ours = step_seconds(cluster, "FSDP2", nbytes, Float8CommConfig.from_recipe_name(recipe))
            row[f"FSDP2 layer, {recipe}"] = step_seconds(cluster, "FSDP2", nbytes) / ours
        rows.append(row)
    return rows


def tables(only: list[str], repeats: int) -> Iterator[Table]:
    if "measured" in only:
        rows = []
        for gbit, ranks in (0.5, 2), (1, 2), (1, 4), (10, 2):
            rows += harness.on_ranks(against_measurements, gbit, repeats, ranks=ranks, gbit=gbit)
        yield Table("model-error", "The cost model's error against measured times", rows)
    if "paper" in only:
        yield Table("projection", "Projected speed-up: 855M elements, nodes of 8 GPUs", on_paper())


if __name__ == "__main__":
    args = harness.options(__doc__, "measured", "paper").parse_args()
    report(args, tables(args.only, 2 if args.quick else 9))
