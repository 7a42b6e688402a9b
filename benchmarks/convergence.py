"""Held-out loss after training on real text, beside the uncompressed run."""

import importlib
import statistics
from collections.abc import Iterator

import harness
import torch
import torch.distributed as dist
from report import Plot, Table, report

from float8comm import AutoScaling, DelayedScaling, Float8CommConfig, PerTensor, WireFormat
from float8comm.cli.measure import Row

# isort: split
import train_fsdp2
import trainer
from llama import Llama

CPU = torch.device("cpu")
ROTATED, POOR = WireFormat(torch.int8, rotate=True), WireFormat(torch.int4, PerTensor())
CONFIGS = {
    "uncompressed": None,
    "FP8 default": Float8CommConfig(),
    "int8, rotated": Float8CommConfig(weight_format=ROTATED, grad_format=ROTATED),
    "delayed scaling": Float8CommConfig(
        weight_scaling=DelayedScaling(), grad_scaling=DelayedScaling()
    ),
    "auto scaling": Float8CommConfig(grad_scaling=AutoScaling()),
    "int4 gradients, error feedback": Float8CommConfig(
        grad_format=WireFormat(torch.int4), error_feedback=True
    ),
    "int4 per tensor (poor)": Float8CommConfig(weight_format=POOR, grad_format=POOR),
}
EXAMPLES = {
    "data_parallel": 2,
    "hybrid_sharded": 4,
    "tensor_parallel": 2,
    "pipeline_parallel": 2,
    "expert_parallel": 4,
    "three_dimensions": 8,
}


def text() -> torch.Tensor:
    return trainer.bytes_of(trainer.read_text(None))


def by_format(steps: int) -> list[Row]:
    rows, plain = [], []
    for name, config in CONFIGS.items():
        losses = []
        for seed in range(3):
            torch.manual_seed(seed)
            run = train_fsdp2.build(Llama(64, 2), config, CPU, torch.float32)
            losses.append(trainer.train(run, text(), steps, seed=seed).loss)
            harness.progress(f"{name}, seed {seed}: {losses[-1]:.4f}")
        plain = plain or losses
        rows.append(
            {
                "config": name,
                "spread, %": 100 * statistics.stdev(losses) / statistics.mean(losses),
                "change, %": 100 * (sum(losses) / sum(plain) - 1),
            }
        )
    return rows


def example(name: str, steps: int) -> Row:
    tokens, settings, make = text(), {}, Llama
    if name == "distilgpt2":
        make, tokens = train_fsdp2.from_hugging_face(
            "distilbert/distilgpt2", trainer.read_text(None)
        )
        settings = train_fsdp2.FINE_TUNING
    losses = []
    for compress in False, True:
        torch.manual_seed(0)
        if name in EXAMPLES:
            run = importlib.import_module(name).build(compress, CPU)
        else:
            config = Float8CommConfig() if compress else None
            run = train_fsdp2.build(make(), config, CPU, torch.float32)
        losses.append(trainer.train(run, tokens, steps, **settings).loss)
    row = {"example": name, "ranks": dist.get_world_size(), "steps": steps}
    row |= {"stock": f"{losses[0]:.4f}", "float8comm": f"{losses[1]:.4f}"}
    if trainer.is_reporting():  # an earlier pipeline stage has no loss
        row["change, %"] = 100 * (losses[1] / losses[0] - 1)
    return row


def tables(only: list[str], quick: bool) -> Iterator[Table]:
    if "formats" in only:
        rows = harness.on_ranks(by_format, 20 if quick else 1000)
        title = "Held-out loss under FSDP2, against the uncompressed run"
        yield Table("convergence", title, rows, Plot("config", "change, %"))
    if "examples" in only:
        runs = [("train_fsdp2", 2, 300), ("distilgpt2", 2, 20)]
        runs += [(name, ranks, 100 if ranks == 8 else 300) for name, ranks in EXAMPLES.items()]
        rows = []
        for name, ranks, steps in runs:
            rows.append(harness.on_ranks(example, name, 3 if quick else steps, ranks=ranks))
            harness.progress(str(rows[-1]))
        yield Table("examples", "Held-out loss of each example", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "formats", "examples").parse_args()
    report(args, tables(args.only, args.quick))
