"""The "4bit" recipe beside plain bf16 FSDP2. The speeds need root."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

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


def trained(config: Float8CommConfig | None, steps: int, seed: int, watch: Any = None) -> float:
    torch.manual_seed(seed)
    run = train_fsdp2.build(model := Llama(64, 2), config, CPU, torch.bfloat16)
    if watch is not None:
        watch(model)
    loss = trainer.train(run, text(), steps, seed=seed).loss
    harness.progress(f"seed {seed}: {loss:.4f}")
    return loss


def training(steps: int) -> list[Row]:
    losses = {str(seed): [trained(c, steps, seed) for c in (None, FOUR_BITS)] for seed in range(3)}
    return loss_rows(losses)


def loss_rows(losses: dict[str, list[float]]) -> list[Row]:
    mean = [statistics.mean(side) for side in zip(*losses.values(), strict=True)]
    return [
        {"seed": seed, "plain": f"{plain:.4f}", "4bit": f"{ours:.4f}"}
        | {"change, %": 100 * (ours / plain - 1)}
        for seed, (plain, ours) in (losses | {"mean": mean}).items()
    ]


def weight_errors(steps: int) -> list[Row]:
    """Of the weights that each forward saw, against their masters."""
    energies: dict[str, list[Tensor]] = defaultdict(list)

    def look(name: str, master: Tensor, module: nn.Module, _: object) -> None:
        own = master.to_local().detach()
        seen = module.weight.detach().chunk(dist.get_world_size())[dist.get_rank()]
        energies[name].append(
            torch.stack([seen - own, own.bfloat16() - own, own]).square().flatten(1).sum(1)
        )

    def watch(model: nn.Module) -> None:
        for name, master in model.named_parameters():
            module = model.get_submodule(name.removesuffix(".weight"))
            module.register_forward_pre_hook(partial(look, name, master))

    trained(FOUR_BITS, steps, 0, watch)
    dist.all_reduce(every := torch.stack([torch.stack(found) for found in energies.values()]))
    in_blocks = torch.tensor(["layers" in name and "norm" not in name for name in energies])
    groups = {"all together": every.sum(0), "the blocks' matrices": every[in_blocks].sum(0)}
    rows = []
    for name, sums in (groups | {"the worst single parameter": every.flatten(0, 1)}).items():
        ours, bf16 = (100 * (sums[:, :2] / sums[:, 2:]).sqrt().amax(0)).tolist()
        rows.append({"weights": name, "4bit, %": ours, "bf16, %": bf16})
    return rows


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
        yield Table("deltas-training", "Held-out loss", rows)
    if "weights" in only:
        rows = harness.on_ranks(weight_errors, 20 if quick else 1000, gbit=10)
        yield Table("deltas-weights", "The largest error of the weights, at any step", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "speed", "memory", "training", "weights").parse_args()
    report(args, tables(args.only, args.quick))
