"""The files in samples/ stay as they are: every later version must open them."""

import copy
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parameterized import parameterized
from ranks import on_ranks
from support import assert_equal, each
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.hooks import RemovableHandle
from torchao.core.config import config_from_dict

from float8comm import (
    AutoScaling,
    CommState,
    DelayedScaling,
    Float8CommConfig,
    Float8CommTensor,
    WireFormat,
    dequantize_,
    quantize_,
    track,
)
from float8comm.distributed import DDPHookState, ddp_hook
from float8comm.module_formats import row_of, rows_under

pytestmark = pytest.mark.off_route

SAMPLES = Path(__file__).parent / "samples"
CONFIG = Float8CommConfig(
    grad_format=WireFormat(torch.int4), grad_scaling=AutoScaling(interval=1), error_feedback=True
)


@parameterized.expand(each("tensors-1.pt", "tensors-blocks.pt", "tensors-edges.pt", "tensors-2.pt"))
def test_tensors(name):
    for tensor, values in torch.load(SAMPLES / name, weights_only=True):
        assert isinstance(tensor, Float8CommTensor)
        assert_equal(tensor.dequantize().detach(), values)
        assert_equal(
            tensor.reshape(1, tensor.numel()).dequantize().detach(),
            values.reshape(1, tensor.numel()),
        )


def test_a_config_of_version_1():
    assert config_from_dict(json.loads((SAMPLES / "config-1.json").read_text())) == CONFIG


def test_pickled_configs_and_hooks_of_version_1():
    found = pickle.loads((SAMPLES / "objects-1.pkl").read_bytes())
    assert found["config"] == found["hook_state"].config == CONFIG
    assert found["delayed"] == Float8CommConfig(weight_scaling=DelayedScaling(history_len=2))
    assert type(found["hook_state"]) is DDPHookState and found["hook"] is ddp_hook


@on_ranks(2)
def test_a_pickled_model_of_version_1():
    model = torch.load(SAMPLES / "model-1.pt", weights_only=False)
    assert isinstance(model[1].weight, Float8CommTensor)
    with track(error=True) as traffic:
        fully_shard(model)(torch.ones(4, 32)).sum().backward()
    for row in traffic.operations.values():
        assert row.bytes_sent < 0.45 * row.bytes_uncompressed
    assert {error.name for error in traffic.errors if error.kind == "weight"} == {"0.weight"}
    model.unshard()
    assert [type(layer.weight) is Float8CommTensor for layer in model] == [False, True, True]


@on_ranks(2)
def test_a_pickled_model_with_weight_deltas():
    model = fully_shard(torch.load(SAMPLES / "model-2.pt", weights_only=False))
    for _ in range(2):  # the first gather is whole
        with track() as traffic:
            model(torch.ones(4, 128)).sum().backward()
        for parameter in model.parameters():
            parameter.data.to_local().add_(1e-8)
    gathered = traffic.operations["fsdp all_gather"]
    assert 0 < gathered.bytes_sent < 0.2 * gathered.bytes_uncompressed
    masters = [parameter.full_tensor() for parameter in model.parameters()]
    model.unshard()
    assert all(map(torch.equal, model.parameters(), masters))


@pytest.mark.skipif(
    not hasattr(torch.nn.parallel.distributed, "_BucketCapacityConfig"),
    reason="the sample holds PyTorch 2.13's DDP, which this version cannot unpickle",
)
@on_ranks(2)
def test_pickled_replicas():
    saved = [torch.load(SAMPLES / name, weights_only=False) for name in ("ddp-1.pt", "ddp-2.pt")]
    for name, model in (*saved[0].items(), *saved[1].items()):
        with track() as traffic, model.join(enable=model in saved[1].values()):  # no scaling
            model(torch.ones(32)).sum().backward()
        assert 0 < traffic.bytes_sent < 0.25 * traffic.bytes_uncompressed, name  # INT4 of fp32


def test_a_copy_has_the_hooks_of_its_original():
    model = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 4), nn.Tanh())  # LSTM has its __getstate__
    quantize_(model, Float8CommConfig(activation_format=WireFormat()))
    model[0].register_forward_pre_hook(max)
    hooks = [len(module._forward_pre_hooks) for module in model.modules()]
    assert "__reduce_ex__" not in vars(nn.Module)
    for twin in model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert [len(module._forward_pre_hooks) for module in twin.modules()] == hooks
        assert repr(twin) == repr(model) and "__setstate__" not in vars(twin)
        dequantize_(twin := copy.deepcopy(twin))
        assert b"float8comm." not in pickle.dumps(twin)


def test_a_shallow_copy_outlives_its_original():
    quantize_(layer := nn.Linear(4, 4), Float8CommConfig(activation_format=WireFormat()))
    layer = copy.copy(layer)
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert repr(twin).startswith("Linear(") and row_of(twin).weights == row_of(layer).weights
        assert_equal(twin(torch.zeros(4)), layer.bias)


def test_a_graph_module_can_be_pickled():
    quantize_(model := torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))), "fp8")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert list(row_of(twin.get_submodule("0")).weights) == ["weight"]


@parameterized.expand(each("model-1.pt", "model-2.pt", "model-3.pt"))
def test_a_released_model_can_be_pickled_again(name):
    model = torch.load(SAMPLES / name, weights_only=False)
    twin = pickle.loads(pickle.dumps(model))
    assert [row.weights for row in rows_under(twin)] == [row.weights for row in rows_under(model)]
    assert any(row.weights for row in rows_under(twin))


def test_a_loaded_model_keeps_the_users_hooks(monkeypatch):
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    layer = nn.Linear(4, 4).requires_grad_(False)
    layer.register_forward_pre_hook(max), layer.register_load_state_dict_pre_hook(max)
    quantize_(layer, Float8CommConfig(store_frozen=True))
    torch.save(layer, file := io.BytesIO())
    for next_id in 0, 1:  # as in a new process
        monkeypatch.setattr(RemovableHandle, "next_id", next_id)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert len(loaded._forward_pre_hooks) == len(loaded._load_state_dict_pre_hooks) == 2


def test_a_copys_handles_remove_its_own_hooks():
    quantize_(layer := nn.Linear(4, 4), Float8CommConfig(activation_format=WireFormat()))
    layer.handles = layer.register_forward_pre_hook(max), layer.register_forward_hook(max)
    layer._forward_debug_hooks = None
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        for handle in twin.handles:
            handle.remove()
        assert_equal(twin(torch.zeros(4)), layer.bias)
    assert max in layer._forward_pre_hooks.values()


@parameterized.expand(each("model-3.pt", "model-4.pt"))
@on_ranks(2)
def test_a_pickled_model_with_a_stored_weight_and_activations(name):
    model = torch.load(SAMPLES / name, weights_only=False)
    model.load_state_dict({"1.weight": torch.ones(8, 256)}, strict=False, assign=True)
    assert isinstance(model[1].weight, Float8CommTensor)
    parallelize_module(
        model[0], init_device_mesh("cpu", (2,)), ColwiseParallel(output_layouts=Replicate())
    )
    with track() as traffic:
        model(torch.ones(4, 8))
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_a_pickled_model_with_activations_has_its_blocks_marked():
    """Its second block was dequantized."""

    def sum_a_tensor(*_):
        torch.distributed.all_reduce(torch.ones(4, 64))

    loaded = torch.load(SAMPLES / "model-activations-1.pt", weights_only=False)
    for model in loaded, pickle.loads(pickle.dumps(loaded)):
        compressed = []
        for name, module in model.named_modules():
            with module.register_forward_pre_hook(sum_a_tensor), track() as traffic:
                model(torch.zeros(2, dtype=torch.long))
            compressed += [name] * (traffic.bytes_sent < traffic.bytes_uncompressed)
        assert compressed == [f"layers.{i}{part}" for i in (0, 2) for part in ("", ".0", ".1")]


@on_ranks(2)
def test_a_copy_of_a_module_that_copies_its_own_attributes():
    quantize_(
        layer := nn.utils.parametrizations.weight_norm(nn.Linear(128, 128)),
        Float8CommConfig(weight_format=None),
    )
    with track() as traffic:
        (model := DDP(copy.deepcopy(layer)))(torch.ones(128)).sum().backward()
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed and model.module is not layer


@on_ranks(2)
def test_a_distributed_checkpoint_of_version_1():
    rank, path = dist.get_rank(), SAMPLES / "checkpoint-1"
    weight, next_gradient = torch.load(path / "expected.pt", weights_only=True)[rank]
    quantize_(model := nn.Linear(32, 2), CONFIG)
    dcp.load(
        {"model": fully_shard(model).state_dict(), "comm": CommState(model)}, checkpoint_id=path
    )
    model((torch.arange(32.0) + 2) ** (1 + rank)).sum().backward()
    assert_equal((model.weight.to_local(), model.weight.grad.to_local()), (weight, next_gradient))


def replica():
    quantize_(layer := nn.Linear(32, 2), CONFIG)
    return DDP(layer)


def gradient(model):
    model.zero_grad()
    model(torch.arange(32.0) ** (1 + dist.get_rank())).sum().backward()
    return model.module.weight.grad.clone()


@parameterized.expand(each("state-1.pt", "state-2.pt"))
@on_ranks(2)
def test_state(name):
    state, next_gradient = torch.load(SAMPLES / name, weights_only=True)[dist.get_rank()]
    CommState(model := replica()).load_state_dict(state)
    assert_equal(gradient(model), next_gradient)
    assert not torch.equal(gradient(replica()), next_gradient)


@parameterized.expand(
    each(
        {0: 3},
        {1: torch.zeros(4, 32)},
        {1: torch.zeros(5, 32, dtype=torch.float8_e4m3fn)},
        {2: torch.ones(3, 1)},
        {2: torch.ones(4)},
        {2: None},
        {3: (1, 8)},
        {3: (1, -1)},
        {3: None},
        {5: torch.int64},
        {8: torch.int8},
    )
)
def test_an_inconsistent_tensor_gets_an_error(damage):
    rebuild, fields = Float8CommTensor.from_hp(torch.ones(4, 32)).__reduce_ex__(2)

    class Damaged:
        def __reduce__(self):
            return rebuild, tuple(damage.get(i, field) for i, field in enumerate(fields))

    torch.save(Damaged(), file := io.BytesIO())
    with pytest.raises(ValueError, match=r"damaged|upgrade"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_truncated_file_gets_an_error():
    data = (SAMPLES / "tensors-1.pt").read_bytes()
    for length in range(100, len(data), 997):
        with pytest.raises((RuntimeError, OSError, ValueError)):
            torch.load(io.BytesIO(data[:length]), weights_only=True)
