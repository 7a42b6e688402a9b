"""How far Adam moves weights whose gradient is exactly zero, since rotation makes zeros noise."""

from collections.abc import Callable, Iterator

import harness
import torch
import torch.distributed as dist
from report import Table, report
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from float8comm import Float8CommConfig, quantize_
from float8comm.check.measure import Row
from float8comm.config import RECIPES

WIDTH = 200  # so that groups of 128 straddle rows
IDLE = {
    "unused rows of an nn.Embedding": ("embedding.weight", slice(1, None, 2)),
    "a whole parameter, as LoRA's A at first": ("adapter", slice(None)),
    "an expert with no tokens": ("experts", 1),
    "late positions in a bare nn.Parameter": ("positions", slice(33, None)),
    "the row of a dead unit": ("dead_unit", 5),
    "the column of an input that is always zero": ("dead_input", (slice(None), 5)),
}


class PartlyIdle(nn.Module):
    """Its gradients are random, but for the parts in ``IDLE``."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.zeros(63, WIDTH), freeze=False)
        self.experts = nn.Parameter(torch.zeros(4, 64, WIDTH))
        for name in "adapter", "positions", "dead_unit", "dead_input":
            setattr(self, name, nn.Parameter(torch.zeros(64, WIDTH)))

    def forward(self, generator: torch.Generator) -> Tensor:
        loss = torch.zeros(())
        for name, idle in IDLE.values():
            gradient = torch.randn((weight := self.get_parameter(name)).shape, generator=generator)
            gradient[idle] = 0
            loss = loss + (weight * gradient).sum()
        return loss


def movements(
    config: Float8CommConfig, wrap: Callable[[nn.Module], nn.Module], steps: int = 20
) -> dict[str, float]:
    """The mean distance of each idle part at the end, over that of weights in use."""
    quantize_(model := PartlyIdle(), config)
    parallel, generator = wrap(model), torch.Generator().manual_seed(dist.get_rank())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(steps):
        parallel(generator).backward()
        optimizer.step()
        optimizer.zero_grad()
    moved = {
        name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().abs()
        for name, p in model.named_parameters()
    }
    in_use = moved["experts"][0].mean()
    return {case: (moved[name][idle].mean() / in_use).item() for case, (name, idle) in IDLE.items()}


def rows() -> list[Row]:
    found = {
        f"{recipe}, {kind}": movements(Float8CommConfig.from_recipe_name(recipe), wrap)
        for recipe in RECIPES
        for kind, wrap in (("FSDP2", fully_shard), ("DDP", DistributedDataParallel))
    }
    return [{"zeros": case} | {name: found[name][case] for name in found} for case in IDLE]


def tables() -> Iterator[Table]:
    yield Table("zeros", "Distance moved, over that of weights in use", harness.on_ranks(rows))


if __name__ == "__main__":
    report(harness.options(__doc__).parse_args(), tables())
