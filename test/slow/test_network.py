"""``bytes_between_nodes``, beside what a network interface counts on 2 nodes of 2 ranks."""

import os
import sys

import harness
import network
import pytest
import torch
import torch.distributed as dist
from llama import Llama
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from training import BF16, shard, step, twins

from float8comm import track
from float8comm.config import RECIPES

MESHES = {
    "FSDP2": lambda: init_device_mesh("cpu", (4,)),
    "HSDP": lambda: init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")),
    "HSDP, sharded across nodes": lambda: dist.DeviceMesh(
        "cpu", [[0, 2], [1, 3]], mesh_dim_names=("replicate", "shard")
    ),
}


def counted_over_sent(model):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for _ in range(2):
        step(model, optimizer)
    dist.barrier()
    before = network.bytes_out()
    dist.barrier()
    with track() as traffic:
        step(model, optimizer)
    dist.barrier()
    own = traffic.bytes_between_nodes, network.bytes_out() - before
    dist.all_gather_object(every := [None] * 4, own)
    return [(first + second) / sent for (first, sent), (second, _) in (every[:2], every[2:])]


def on_two_nodes():
    ratios = {}
    for recipe in RECIPES:
        for name, mesh in MESHES.items():
            model = shard(twins(Llama(384, 2), recipe)[1], mesh=mesh(), mp_policy=BF16)
            ratios[name, recipe] = counted_over_sent(model)
        if RECIPES[recipe].get("grad_format", True):  # or DDP keeps its own all-reduce
            ratios["DDP", recipe] = counted_over_sent(DDP(twins(Llama(384, 2), recipe)[1]))
    return ratios


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="namespaces need root on Linux")
def test_each_node_sends_what_its_ranks_count():
    for case, ratios in harness.on_ranks(on_two_nodes, ranks=4, gbit=10).items():
        print(case, ratios)
        assert ratios == pytest.approx([1, 1], abs=0.06), case
