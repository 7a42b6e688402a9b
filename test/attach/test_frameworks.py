"""The first step's warning under other frameworks. test/slow/engines has the real packages."""

import types
import warnings

import pytest
import torch
from parameterized import parameterized
from ranks import on_ranks
from support import each
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from float8comm import Float8CommConfig, WireFormat, quantize_

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]

ACTIVATIONS_ALONE = Float8CommConfig(
    weight_format=None, grad_format=None, activation_format=WireFormat()
)


def wrapped_by(source, model):
    """Wraps the model in a class that seems to be defined in that Python module."""

    def forward(self, x):
        return self.module(x)

    forward = types.FunctionType(forward.__code__, {"__name__": source})
    wrapper = type("Wrapper", (nn.Module,), {"__module__": source, "forward": forward})()
    wrapper.module = model
    return wrapper


def new_model(config=None):
    model = nn.Sequential(nn.Sequential(nn.Linear(64, 64)), nn.Sequential(nn.Linear(64, 64)))
    if config:
        quantize_(model, config)
    return model


def warnings_of_training(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model(torch.ones(4, 64)).sum().backward()
    return [str(each.message) for each in caught if "quantize_" in str(each.message)]


@parameterized.expand(
    [
        ("megatron.core.distributed.data_parallel_base", "Megatron", "TorchFullySharded"),
        ("deepspeed.runtime.engine", "DeepSpeed", "fully_shard"),
        ("colossalai.interface.model", "ColossalAI", "TorchDDPPlugin"),
    ]
)
@on_ranks(2, backend="gloo")
def test_a_frameworks_own_data_parallelism_is_named_once(source, name, advice):
    for config in "fp8", "lossless", ACTIVATIONS_ALONE:
        quantize_(late := wrapped_by(source, new_model()), config)
        for model in wrapped_by(source, new_model(config)), late:
            (message,) = warnings_of_training(model)
            assert message.startswith(name) and advice in message


@parameterized.expand(each(DistributedDataParallel, fully_shard))
@on_ranks(2, backend="gloo")
def test_a_wrapper_that_leaves_the_work_to_pytorch_is_not(wrap):
    for config in "fp8", ACTIVATIONS_ALONE:
        model = wrapped_by("colossalai.interface.model", wrap(new_model(config)))
        assert not warnings_of_training(model)


@parameterized.expand([({}, 1), ({"POOLED_EMBEDDINGS_ALL_TO_ALL": "a codec"}, 0)])
@on_ranks(2, backend="gloo")
def test_sharded_embeddings_are_named_until_they_have_a_codec(codecs, count):
    model = new_model("fp8")
    model.append(nn.Identity())  # TorchRec adds its sharded modules after quantize_
    model[-1].qcomm_codecs_registry = codecs
    found = warnings_of_training(DistributedDataParallel(model))
    assert [message.split()[0] for message in found] == ["TorchRec"] * count
