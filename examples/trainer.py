"""What the examples share: ranks, text, the training loop and the closing table."""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from llama import next_token_loss
from tabulate import tabulate
from torch import Tensor, nn

import float8comm
from float8comm.cli.measure import is_launched, join_ranks


class Run(NamedTuple):
    """A parallel model. ``loss`` takes inputs and targets, and runs backward if grad mode is on."""

    parameters: Iterable[nn.Parameter]
    loss: Callable[[Tensor, Tensor], Tensor]
    data_rank: int  # ranks with the same number get the same batches


class Result(NamedTuple):
    loss: float
    bytes_sent: float  # a step
    bytes_uncompressed: float
    seconds: float


def run_of(model: nn.Module, data_rank: int) -> Run:
    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        output = model(inputs)
        value = next_token_loss(getattr(output, "logits", output), targets)
        if torch.is_grad_enabled():
            value.backward()
        return value.detach()

    return Run(model.parameters(), loss, data_rank)


def options(description: str | None, steps: int = 300) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.error = lambda message: sys.exit(f"{parser.prog}: {message}")
    parser.add_argument("--steps", type=positive, default=steps)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own manual)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def start(multiple_of: int = 1) -> torch.device:
    """Joins torchrun's ranks: on NCCL if each has a GPU, else on gloo."""
    if not is_launched() or int(os.environ.get("WORLD_SIZE", 0)) % multiple_of:
        sys.exit(f"run this with torchrun --nproc-per-node {max(multiple_of, 2)} {sys.argv[0]}")
    return join_ranks()


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        # Topics repeat each other's paragraphs, which would leak into the held-out text.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read --text: {error}")


def bytes_of(text: str) -> Tensor:
    return torch.tensor(list(text.encode()))


def adamw(parameters: Iterable[nn.Parameter], rate: float) -> list[torch.optim.Optimizer]:
    # Fused and foreach optimisers refuse a mix of DTensors and plain tensors.
    return [torch.optim.AdamW(parameters, rate, betas=(0.9, 0.95), foreach=False)]


def train(
    run: Run,
    tokens: Tensor,
    steps: int,
    *,
    label: str | None = None,
    seed: int = 0,
    rate: float = 3e-3,
    batch: int = 8,
    context: int = 64,
    optimizers_for: Callable[..., list[torch.optim.Optimizer]] = adamw,
) -> Result:
    """Every tenth stretch of the text is held out."""
    if len(tokens) < 10 * batch * (context + 1):
        sys.exit(f"the text has {len(tokens)} tokens; it needs {10 * batch * (context + 1)}")
    windows = tokens.unfold(0, context + 1, context + 1)
    is_held_out = torch.arange(len(windows), device=tokens.device) // batch % 10 == 9
    training, held_out = windows[~is_held_out].flatten(), windows[is_held_out][: 32 * batch]
    training = training.unfold(0, context + 1, 1)
    optimizers = optimizers_for(run.parameters, rate)
    generator = torch.Generator().manual_seed(1000 * seed + run.data_rank)
    times = []
    with float8comm.track() as traffic:
        for step in range(1, steps + 1):
            warm_up, decay = min(10 * step / steps, 1), (1 + math.cos(math.pi * step / steps)) / 2
            rows = training[torch.randint(len(training), (batch,), generator=generator)]
            started = time.perf_counter()
            loss = run.loss(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate * warm_up * decay
                optimizer.step()
                optimizer.zero_grad()
            value = loss.item()
            times.append(time.perf_counter() - started)
            if label and is_reporting() and step % max(steps // 5, 1) == 0:
                print(f"{label:<12} step {step:>4}/{steps}  loss {value:.3f}", flush=True)
    with torch.no_grad():
        batches = (rows for rows in held_out.split(batch) if len(rows) == batch)
        losses = [run.loss(r[:, :-1].contiguous(), r[:, 1:].contiguous()) for r in batches]
    sizes = traffic.bytes_sent / steps, traffic.bytes_uncompressed / steps
    return Result(torch.stack(losses).mean().item(), *sizes, statistics.median(times))


def is_reporting() -> bool:
    return dist.get_rank() == dist.get_world_size() - 1  # the last pipeline stage has the loss


def compare(
    build: Callable[[bool], Run], tokens: Tensor, steps: int, **settings: float
) -> list[Result]:
    """Trains without and with compression, and prints a table."""
    results = []
    for compress, label in (False, "plain"), (True, "float8comm"):
        torch.manual_seed(0)
        results.append(train(build(compress), tokens, steps, label=label, **settings))
    plain, ours = results
    if is_reporting():
        rows = [
            (label, result.loss, sent / 1e6, result.seconds * 1e3)
            for label, result, sent in (
                ("plain", plain, ours.bytes_uncompressed),
                ("float8comm", ours, ours.bytes_sent),
            )
        ]
        headers = "held-out loss", "MB a step", "ms a step"
        print("\n" + tabulate(rows, headers, "plain", floatfmt=("", ".4f", ".3f", ".1f")))
        print(
            f"\nLoss {ours.loss / plain.loss - 1:+.2%}, with "
            f"{ours.bytes_sent / max(ours.bytes_uncompressed, 1):.2f} of the bytes. "
            "It saves time only where the network is the bottleneck."
        )
    dist.barrier()
    dist.destroy_process_group()
    return results


def main(
    description: str | None,
    build: Callable[[bool, torch.device], Run],
    ranks: int,
    steps: int = 300,
) -> None:
    args = options(description, steps).parse_args()
    tokens, device = bytes_of(read_text(args.text)), start(ranks)
    compare(lambda compress: build(compress, device), tokens.to(device), args.steps)
