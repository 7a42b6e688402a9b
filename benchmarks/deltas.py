"""The "4bit" recipe beside plain bf16 FSDP2. The speeds need root."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import harness
import torch
import torch.distributed as dist
from convergence import CPU, text
from report import Table, report
from steps import compared, sharded, step_of
from torch import Tensor, nn

from float8comm import Float8CommConfig, quantize_, track
from float8comm.check.measure import Row

# isort: split
import train_fsdp2
import trainer
from llama import Llama

FOUR_BITS = Float8CommConfig.from_recipe_name("4bit")
DEEP = 256, 32  # as many blocks as an 8B model, since the buffers in use follow one block


def speed(gbit: float, repeats: int) -> list[Row]:
    steps = {side: step_of(sharded(side), 32) for side in ("PyTorch", "4bit")}
    plain, ours = compared(steps, repeats)
    with track() as traffic:
        steps["4bit"]()
    ranks = dist.get_world_size()
    row = {"ranks a node": ranks // 2, "Gbit/s": f"{gbit:g}", "PyTorch ms": plain["ms"]}
    row |= {"4bit ms": ours["ms"], "speed-up": ours["speed-up"], "bytes": ours["bytes"]}
    # NCCL's rings send out of a node what each rank sends to the next.
    return [row | {"bytes beside NCCL's": ours["MB"] * 1e6 / traffic.bytes_uncompressed}]


def memory(config: Float8CommConfig | None) -> int:
    """The peak of two steps."""
    before, model = harness.resident_bytes(), Llama(*DEEP)
    if config is not None:
        quantize_(model, config)
    step = step_of(train_fsdp2.shard(model, CPU, torch.bfloat16), 32)
    return harness.peak_resident_bytes(lambda: (step(), step())) - before


def training(steps: int) -> list[Row]:
    rows = []
    for seed in range(3):
        row: Row = {"seed": str(seed)}
        for side, config in ("plain", None), ("4bit", FOUR_BITS):
            torch.manual_seed(seed)
            run = train_fsdp2.build(model := Llama(64, 2), config, CPU, torch.bfloat16)
            errors = watch_weights(model)
            row[f"{side} loss"] = trainer.train(run, text(), steps, seed=seed).loss
            dist.all_reduce(sums := torch.stack(errors[:steps]))
            row[f"{side} weights, worst %"] = 100 * (sums[:, 0] / sums[:, 1]).sqrt().max().item()
            harness.progress(str(row))
        rows.append(row)
    mean = {name: statistics.mean(row[name] for row in rows) for name in [*rows[0]][1:]}
    rows.append({"seed": "mean"} | mean)
    return [row | {"change, %": 100 * (row["4bit loss"] / row["plain loss"] - 1)} for row in rows]


def watch_weights(model: nn.Module) -> list[Tensor]:
    """For each forward, the squared error and the square of this rank's part of what it saw."""
    masters, found = dict(model.named_parameters()), []

    def look(module: nn.Module, name: str) -> None:
        if module is model.embedding:
            found.append(torch.zeros(2))
        master = masters[name].to_local().detach()
        seen = module.weight.detach().chunk(dist.get_world_size())[dist.get_rank()]
        found[-1] += torch.stack([(seen - master).square().sum(), master.square().sum()])

    for name in masters:
        module = model.get_submodule(name.removesuffix(".weight"))
        module.register_forward_pre_hook(lambda module, _, name=name: look(module, name))
    return found


def memories() -> list[Row]:
    with torch.device("meta"):
        rows, whole = [], 2 * sum(p.numel() for p in Llama(*DEEP).parameters())
    for ranks in 2, 4:
        plain = harness.on_ranks(memory, None, ranks=ranks, gbit=10)
        for has_feedback in False, True:
            config = replace(FOUR_BITS, error_feedback=has_feedback)
            extra = harness.on_ranks(memory, config, ranks=ranks, gbit=10) - plain
            stated = whole * (1 + has_feedback) / (ranks // 2)
            row = {"ranks a node": ranks // 2, "error feedback": "yes" if has_feedback else "no"}
            row |= {"stated MB": stated / 1e6, "extra MB": extra / 1e6}
            rows.append(row | {"ratio": extra / stated})
    return rows


def tables(only: list[str], quick: bool) -> Iterator[Table]:
    if "speed" in only:
        rows = []
        for gbit, ranks, repeats in (0.1, 2, 3), (1, 2, 7), (1, 4, 3):
            rows += harness.on_ranks(speed, gbit, 1 if quick else repeats, ranks=ranks, gbit=gbit)
        yield Table("deltas-speed", "A step of the 13M-parameter Llama on 2 nodes", rows)
    if "memory" in only:
        yield Table("deltas-memory", "Peak memory of a rank, beyond plain FSDP2's", memories())
    if "training" in only:
        rows = harness.on_ranks(training, 20 if quick else 1000, gbit=10)
        yield Table("deltas-training", "Held-out loss, and the error of the weights", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "speed", "memory", "training").parse_args()
    report(args, tables(args.only, args.quick))
