"""Scaling state is made and stepped alike, whatever mode or optimiser is in use."""

import copy

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, assert_same_on_all_ranks, on_ranks
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from training import (
    assert_same_gradients,
    shard,
    step,
    twins,
)

from float8comm import (
    CommState,
    DelayedScaling,
    Float8CommConfig,
    quantize_,
)

pytestmark = pytest.mark.off_route
DELAYED = Float8CommConfig(grad_scaling=DelayedScaling(), weight_scaling=DelayedScaling())


@on_ranks(3)
def test_a_sharded_optimizer_that_leaves_a_rank_nothing():
    quantize_(layer := nn.Linear(8, 8), DELAYED)
    model = DDP(layer)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for _ in range(3):
        model(torch.randn(8) + dist.get_rank()).sum().backward()
        optimizer.step()
    assert CommState(model).state_dict()["counts"]["replicate"]["weight"]["steps"] == 3
    assert_same_on_all_ranks(layer.weight)


@parameterized.expand([(w, m) for w in (shard, DDP) for m in ("inference", "autocast", "meta")])
@on_ranks(2)
def test_state_does_not_depend_on_how_the_first_call_ran(wrap, mode):
    config = Float8CommConfig(grad_scaling=DelayedScaling(), error_feedback=True)
    ours = twins(Llama(32, 1), config)[1]
    ours, usual = wrap(copy.deepcopy(ours)), wrap(ours)
    modes = {
        "inference": torch.inference_mode(),
        "autocast": torch.autocast(DEVICE),
        "meta": torch.device("meta"),
    }
    with modes[mode]:
        CommState(ours)
    for model in ours, usual:
        for _ in range(2):
            step(model)
            with torch.inference_mode(model is ours):
                CommState(model).step()
    assert_same_gradients(ours, usual, 0)
    CommState(ours).load_state_dict(CommState(usual).state_dict())
