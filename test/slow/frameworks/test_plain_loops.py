"""The manual's recipes for Accelerate and Fabric."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from llama import Llama, next_token_loss
from ranks import measured
from support import assert_equal
from trainers import launch
from training import tokens
from with_fabric import parallelize

from float8comm import CommState, Float8CommConfig, _compat, quantize_


@cache
def accelerator_for(wrapper):
    plugin = None
    if wrapper == "fsdp2":  # Accelerate offers it only to what it takes for GPUs
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Block"],
        )
    return Accelerator(cpu=True, fsdp_plugin=plugin)


def under_accelerate(model, wrapper):
    accelerator, optimizer = accelerator_for(wrapper), torch.optim.SGD(model.parameters(), 0.1)
    return *accelerator.prepare(model, optimizer), accelerator.backward


def under_fabric(model, wrapper):
    sharded = ModelParallelStrategy(parallelize, data_parallel_size=2, tensor_parallel_size=1)
    fabric = Fabric(accelerator="cpu", strategy=sharded if wrapper == "fsdp2" else "ddp", devices=2)
    fabric.strategy.cluster_environment = TorchElasticEnvironment()
    fabric.launch()
    model = fabric.setup_module(model)
    return model, fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1)), fabric.backward


def _resumed(folder, set_up, wrapper):
    def start():
        torch.manual_seed(0)
        quantize_(model := Llama(128, 2), Float8CommConfig(error_feedback=True))
        return set_up(model, wrapper)

    def train(model, optimizer, backward):
        for _ in range(2):
            backward(next_token_loss(model(tokens()), tokens()))
            optimizer.step()
            optimizer.zero_grad()
        return [_compat.local_tensor(p).detach().clone() for p in model.parameters()]

    unbroken = start()
    with measured() as sent:
        train(*unbroken)
    whole = sum(p.numel() * 4 for p in unbroken[0].parameters())
    assert sent.wire < 2 * whole * (0.3 if wrapper == "ddp" else 0.5)
    assert ("fsdp all_gather" in sent.traffic.operations) == (wrapper == "fsdp2")
    dcp.save({"comm": CommState(unbroken[0])}, checkpoint_id=folder)
    dist.barrier()
    resumed, forgetful = start(), start()
    for run in resumed, forgetful:
        run[0].load_state_dict(unbroken[0].state_dict())
    dcp.load({"comm": CommState(resumed[0])}, checkpoint_id=folder)
    expected = train(*unbroken)
    assert_equal(train(*resumed), expected)
    assert not all(map(torch.equal, train(*forgetful), expected))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("set_up", [under_accelerate, under_fabric])
def test_it_is_compressed_and_resumes_exactly(tmp_path, set_up, wrapper):
    launch(_resumed, tmp_path, set_up, wrapper)
