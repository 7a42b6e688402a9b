"""What compress_collectives and the integrations save, counted at the network interfaces.

The torchtitan table needs requirements/frameworks.txt.
"""

import copy
import os
import statistics
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
import torch.distributed as dist
from host import count_calls, fake_cluster
from report import Table, report
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp

from float8comm import Float8CommConfig, WireFormat, quantize_, track
from float8comm.cli.measure import Row, alternate
from float8comm.distributed import compress_collectives

# isort: split
import trainer


class Block(nn.Module):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


def parallel(layers: list[nn.Module], plan: list[tp.ParallelStyle], mesh: DeviceMesh) -> nn.Module:
    block = Block(layers).bfloat16()
    tp.parallelize_module(block.layers, mesh, {str(n): style for n, style in enumerate(plan)})
    return nn.Sequential(OrderedDict(block=block))


def styles(is_compiled: bool, repeats: int) -> list[Row]:
    harness.keep_freed_memory()
    mesh, rows = init_device_mesh("cpu", (2,)), []
    for sequence in False, True:
        layers = [nn.RMSNorm(2048)] * sequence + [
            nn.Linear(2048, 32, False),
            nn.Linear(32, 2048, False),
        ]
        between = Shard(1) if sequence else Replicate()
        plan = [tp.SequenceParallel()] * sequence
        plan += [
            tp.ColwiseParallel(input_layouts=between),
            tp.RowwiseParallel(output_layouts=between),
        ]
        in_context, configured = (parallel(copy.deepcopy(layers), plan, mesh) for _ in range(2))
        quantize_(configured, Float8CommConfig(activation_format=WireFormat()))
        if is_compiled:
            for model in in_context, configured:
                model.block.compile(fullgraph=True)
        x = torch.randn(1, 1024 if sequence else 2048, 2048, dtype=torch.bfloat16).requires_grad_()

        def step(model: nn.Module, context: Any = None, x: torch.Tensor = x) -> None:
            with context or nullcontext():
                torch.autograd.grad(model(x), [x, *model.parameters()], x)[0][0, 0].sum()

        steps = {
            "PyTorch": partial(step, in_context),
            "context": partial(step, in_context, compress_collectives(mesh)),
            "activation_format": partial(step, configured),
        }
        times = alternate(steps, repeats)
        sent = {side: harness.bytes_out_of(call) for side, call in steps.items()}
        row = {"styles": "with SequenceParallel" if sequence else "Colwise and Rowwise"}
        row |= {
            "mode": "compiled" if is_compiled else "eager",
            "PyTorch ms": times["PyTorch"] * 1e3,
        }
        for side in "context", "activation_format":
            row[f"{side}, speed-up"] = times["PyTorch"] / times[side]
            row[f"{side}, bytes"] = sent[side] / sent["PyTorch"]
        rows.append(row)
    return rows


def bytes_sent_anywhere() -> int:
    """Between the two nodes and inside each, as the kernel counts them."""
    dist.barrier()
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()[2:]
    node = sum(int(line.split(":")[1].split()[8]) for line in lines)
    dist.all_reduce(total := torch.tensor(node))
    return int(total) * 2 // dist.get_world_size()


def trained(train: Callable[[], list[float]]) -> Row:
    before = bytes_sent_anywhere()
    with track() as traffic:
        losses = train()
    return {
        "loss": statistics.mean(losses[-10:]),
        "MB a step": (bytes_sent_anywhere() - before) / len(losses) / 1e6,
        "tracked": traffic.bytes_sent / (traffic.bytes_uncompressed or 1),
    }


def as_under_torchrun() -> None:
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")


def with_transformers(config: Float8CommConfig | None, steps: int, folder: str) -> Row:
    from accelerate import ParallelismConfig
    from transformers import (
        LlamaConfig,
        LlamaForCausalLM,
        PrinterCallback,
        Trainer,
        TrainingArguments,
    )
    from transformers.distributed import DistributedConfig

    from float8comm.integrations.transformers import enable

    as_under_torchrun()
    ParallelismConfig._validate_accelerator = lambda *_: None  # it refuses CPUs, which work
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    shape = LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    LlamaForCausalLM(shape).bfloat16().save_pretrained(folder)
    dist.barrier()
    model = LlamaForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(tp_size=2)
    )
    rows = trainer.bytes_of(trainer.read_text(None)).unfold(0, 64, 16)
    options = {"per_device_train_batch_size": 64, "logging_steps": 1, "save_strategy": "no"}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    settings = TrainingArguments(folder, max_steps=steps, learning_rate=1e-3, **options, **quiet)
    run = Trainer(model, settings, train_dataset=[{"input_ids": r, "labels": r} for r in rows])
    run.remove_callback(PrinterCallback)
    if config:
        enable(run, config)
    return trained(lambda: run.train() and [entry["loss"] for entry in run.state.log_history[:-1]])


def with_torchtitan(config: Float8CommConfig | None, steps: int, folder: str) -> Row:
    from with_torchtitan import enable, small_recipe

    as_under_torchrun()
    recipe, losses = small_recipe("tp", steps, 4096, folder), []
    recipe.comm.train_timeout_seconds = 1800  # for a busy machine
    run = (enable(recipe, config) if config else recipe).build()
    run.metrics_processor.log = lambda step, loss, *_, **__: losses.append(loss)
    return trained(lambda: run.train() or losses)


def compared(job: Callable[..., Row], steps: int, ranks: int) -> list[Row]:
    rows = []
    for side, config in ("exact", None), ("float8comm", Float8CommConfig()):
        harness.progress(f"{job.__name__}, {side}")
        with tempfile.TemporaryDirectory() as folder:
            rows.append(
                {"side": side} | harness.on_ranks(job, config, steps, folder, ranks=ranks, gbit=10)
            )
    exact, ours = rows
    del exact["tracked"]
    ours["loss change, %"] = 100 * (ours["loss"] / exact["loss"] - 1)
    ours["bytes"] = ours["MB a step"] / exact["MB a step"]
    return rows


def exact_calls() -> list[Row]:
    x, out = torch.zeros(8, 128), torch.zeros(64, 128)
    calls = {
        "all_reduce": lambda: dist.all_reduce(x),
        "all_gather": lambda: dist.all_gather_into_tensor(out, x),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(x, out),
        "all_to_all": lambda: dist.all_to_all_single(out, out),
    }
    with fake_cluster(8):
        before = {name: count_calls(call) for name, call in calls.items()}
        with compress_collectives(None):
            inside = {name: count_calls(call) for name, call in calls.items()}
        after = {name: count_calls(call) for name, call in calls.items()}
    return [{"when": "before"} | before, {"when": "inside"} | inside, {"when": "after"} | after]


def tables(only: list[str], is_quick: bool) -> Iterator[Table]:
    steps, repeats = (10, 2) if is_quick else (200, 9)
    if "styles" in only:
        rows = [r for c in (False, True) for r in harness.on_ranks(styles, c, repeats, gbit=0.5)]
        yield Table("stock-styles", "PyTorch's own styles in bf16, 2 ranks, 500 Mbit/s", rows)
    if "calls" in only:
        yield Table("exact-calls", "Python and C calls of a call that stays exact", exact_calls())
    if "transformers" in only:
        rows = compared(with_transformers, steps, ranks=2)
        yield Table("transformers", "transformers' tensor parallelism on 2 ranks", rows)
    if "torchtitan" in only:
        rows = compared(with_torchtitan, steps, ranks=4)
        yield Table("torchtitan", "torchtitan with FSDP2 and tensor parallelism, 2 by 2", rows)


if __name__ == "__main__":
    args = harness.options(__doc__, "styles", "calls", "transformers", "torchtitan").parse_args()
    report(args, tables(args.only, args.quick))
