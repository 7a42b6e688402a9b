import copy
import warnings
from itertools import count
from unittest import mock

import pytest
import torch
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, on_ranks
from support import assert_equal, each
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from training import shard, step, tokens

from float8comm import disabled, quantize_
from float8comm.attach import audit

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]

SEEDS = count(1)


def warnings_of(model):
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        model(tokens()), model(tokens())
    return [str(each.message) for each in caught if "reference" in str(each.message)]


def equal_models(recipe):
    torch.manual_seed(next(SEEDS))  # an earlier test's sharded model may not be collected yet
    models = (first := Llama(32, 1)), copy.deepcopy(first)
    for model in models:
        quantize_(model, recipe)
    return models


@parameterized.expand(each("its own call", "a copy", "bf16", "under DDP"))
@on_ranks(2)
def test_an_unsharded_reference_is_warned_of_once(way):
    policy, reference = equal_models("fp8")
    if way == "a copy":
        reference = copy.deepcopy(policy)
    elif way == "bf16":
        reference.bfloat16()
    elif way == "under DDP":
        reference = DDP(reference)
    assert not warnings_of(shard(policy))
    with disabled():
        assert not warnings_of(reference)
    (message,) = warnings_of(reference)
    assert '"lossless"' in message
    with mock.patch.object(audit, "_is_sharded", side_effect=AssertionError):
        reference(tokens())


@parameterized.expand(each("lossless", "both sharded", "DDP", "one rank"))
@on_ranks(2)
def test_models_that_agree_get_no_warning(way):
    policy, reference = equal_models("lossless" if way == "lossless" else "fp8")
    if way == "one rank":
        shard(policy, mesh=init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("a", "b")))
    else:
        policy = DDP(policy) if way == "DDP" else shard(policy)
    assert not warnings_of(shard(reference) if way == "both sharded" else reference)
    assert_equal(reference(tokens()), policy(tokens()))


@on_ranks(2)
def test_a_moving_average_gets_no_warning():
    model, average = equal_models("fp8")
    step(shard(model), torch.optim.SGD(model.parameters(), 0.1))
    for own, parameter in zip(average.parameters(), model.parameters(), strict=True):
        own.detach().lerp_(parameter.detach().full_tensor(), 0.1)
    assert not warnings_of(average)
