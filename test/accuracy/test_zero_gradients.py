"""A weight whose gradient is zero must not move, though Adam scales any noise up to a full step."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from ranks import on_ranks, topology
from support import each
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from training import full

from float8comm import MXFP8, Float8CommConfig, WireFormat, quantize_

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]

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

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.zeros(63, WIDTH), freeze=False)
        self.experts = nn.Parameter(torch.zeros(4, 64, WIDTH))
        for name in "adapter", "positions", "dead_unit", "dead_input":
            setattr(self, name, nn.Parameter(torch.zeros(64, WIDTH)))

    def forward(self, generator):
        loss = torch.zeros(())
        for name, idle in IDLE.values():
            gradient = torch.randn((weight := self.get_parameter(name)).shape, generator=generator)
            gradient[idle] = 0
            loss = loss + (weight * gradient).sum()
        return loss


def idle_parts_that_move(config, wrap):
    quantize_(model := PartlyIdle(), config)
    parallel, generator = wrap(model), torch.Generator().manual_seed(dist.get_rank())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(2):
        parallel(generator).backward()
        optimizer.step()
        optimizer.zero_grad()
    moved = {name: full(parameter) != 0 for name, parameter in model.named_parameters()}
    assert moved["experts"][0].float().mean() > 0.95
    return {case for case, (name, idle) in IDLE.items() if moved[name][idle].any()}


def hybrid(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))


@parameterized.expand(each(fully_shard, hybrid, DDP))
@on_ranks(4)
def test_idle_weights_do_not_move(wrap):
    configs = [*map(Float8CommConfig.from_recipe_name, ("fp8", "accurate", "4bit"))]
    configs += replace(configs[2], error_feedback=True), Float8CommConfig(grad_format=MXFP8)
    rotated = Float8CommConfig(grad_format=WireFormat(torch.int8, rotate=True))
    with topology([0, 0, 1, 1]):
        for config in configs:
            assert not idle_parts_that_move(config, wrap), config
        assert "unused rows of an nn.Embedding" not in idle_parts_that_move(rotated, wrap)
