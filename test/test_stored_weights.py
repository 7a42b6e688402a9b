"""Stored weights through checkpoints and loaders, and their way back to plain parameters."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks, shared_directory
from support import assert_between, assert_equal, assert_near, each, expand, randn, rounded
from torch import nn
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from float8comm import (
    Float8CommConfig,
    Float8CommTensor,
    PerBlock,
    PerRow,
    PerTensor,
    WireFormat,
    dequantize_,
    quantize_,
)

pytestmark = [pytest.mark.route(part="state"), pytest.mark.same_on_any_route]

BLOCKS = PerBlock([16, 16])


def plain_model(seed=0, device=None):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(a, b, device=device) for a, b in ((40, 35), (35, 2), (2, 8))))
    for layer in model[:2]:
        layer.weight.requires_grad_(False)
    return model


def stored_model(seed=0, device=None, granularity=None):
    config = Float8CommConfig(store_frozen=True, granularity=granularity, grad_format=None)
    quantize_(model := plain_model(seed, device), config, lambda _, name: name in ("0", "1"))
    return model


def is_stored(weight):
    return isinstance(
        weight.to_local() if isinstance(weight, DTensor) else weight, Float8CommTensor
    )


def values_of(state):
    whole = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in state.items()}
    return {name: (t.dequantize() if is_stored(t) else t).clone() for name, t in whole.items()}


@expand(each(PerRow()), slow=each(BLOCKS))
@on_ranks(3, gloo_only="an asynchronous checkpoint needs a CPU backend")
def test_asynchronous_checkpoints(granularity):
    expected = values_of(stored_model(0, None, granularity).state_dict())
    unpinned = StagingOptions(False, True, False, False)
    for stager in None, DefaultStager(unpinned), BlockingAsyncStager():
        model, other = (fully_shard(stored_model(seed, None, granularity)) for seed in (0, 1))
        with shared_directory() as path:
            dcp.save(model.state_dict(), checkpoint_id=path / "now")
            saving = dcp.async_save(
                model.state_dict(), checkpoint_id=path / "later", async_stager=stager
            )
            model[0].weight.to_local().zero_()
            saving.result()
            if not isinstance(stager, BlockingAsyncStager):  # which stages plain values
                name = f"__{dist.get_rank()}_0.distcp"
                assert (path / "later" / name).read_bytes() == (path / "now" / name).read_bytes()
                dcp.load(other.state_dict(), checkpoint_id=path / "later")
                assert_equal(values_of(other.state_dict()), expected)
            dcp.load(state := plain_model(2).state_dict(), checkpoint_id=path / "later")
            assert_equal(dict(state), expected)


@parameterized.expand([(sharded, device) for sharded in (True, False) for device in (None, "meta")])
@on_ranks(3)
def test_loading_from_rank_0(is_sharded, device):
    state, model = stored_model().state_dict(), stored_model(1, device)
    expected = values_of(state)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    model = fully_shard(model) if is_sharded else model
    set_model_state_dict(model, {} if dist.get_rank() else state, options=options)
    assert is_stored(model[0].weight)
    assert_equal(values_of(get_model_state_dict(model)), expected)
    assert_equal(model(x := randn(2, 40, seed=0)), stored_model()(x))


@parameterized.expand([(g, shape) for g in (BLOCKS, PerTensor()) for shape in ((1, 2), (2, 1))])
@on_ranks(2)
def test_loading_blocks_from_rank_0_rounds_nothing_again(granularity, shape):
    state, model = (
        stored_model(0, None, granularity).state_dict(),
        stored_model(1, None, granularity),
    )
    expected = values_of(state)
    fully_shard(model, mesh=init_device_mesh(DEVICE, shape, mesh_dim_names=("copies", "shards")))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else state, options=options)
    assert_equal(values_of(get_model_state_dict(model)), expected)


@parameterized.expand([(layers, bias) for layers in (1, 2) for bias in (False, True)])
@on_ranks(2)
def test_ddp_gives_every_rank_the_first_ranks_foreign_blocks(layers, bias):
    def weight(seed):
        qdata, scale = randn(32, 32, seed=seed).to(torch.float8_e4m3fn), torch.full((2, 2), 0.125)
        return Float8CommTensor.from_qdata(qdata, scale, dtype=torch.bfloat16)

    frozen = nn.Sequential(*(nn.Linear(32, 32, bias) for _ in range(layers))).bfloat16()
    for layer in frozen:
        layer.weight = nn.Parameter(weight(dist.get_rank()), requires_grad=False)
    nn.parallel.DistributedDataParallel(nn.Sequential(frozen, nn.Linear(32, 2)))
    for layer in frozen:
        assert_equal(layer.weight.dequantize(), weight(0).dequantize())


@on_ranks(2)
def test_loading_as_accelerate_does():
    """With cpu_ram_efficient_loading: a broadcast, a scatter and an assignment."""
    model, state = fully_shard(stored_model(1, "meta")), {}
    for name, value in stored_model().state_dict().items():
        like = model.get_parameter(name)
        value = torch.empty(like.shape) if dist.get_rank() else value
        dist.broadcast(value, 0)
        state[name] = distribute_tensor(value, like.device_mesh, like.placements)
    model.load_state_dict(state, assign=True)
    assert is_stored(model[0].weight)
    assert_equal(model(x := randn(2, 40, seed=0)), stored_model()(x))


@parameterized.expand([(g, swaps) for g in (PerRow(), BLOCKS) for swaps in (False, True)])
def test_plain_weights_assigned_on_meta_are_stored(granularity, swaps):
    state, model = plain_model().state_dict(), stored_model(1, "meta", granularity)
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        model.load_state_dict(state, assign=True)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert is_stored(model[0].weight) and not is_stored(state["0.weight"])
    assert not is_stored(model[2].weight) and not model[0].weight.requires_grad
    assert_equal(
        model[0].weight.dequantize(), rounded(state["0.weight"], WireFormat(None, granularity))
    )


def test_casting_a_model():
    model = stored_model()
    expected = model[0].weight.dequantize(torch.bfloat16)
    assert_equal(model.bfloat16()[0].weight.dequantize(), expected)
    with pytest.raises(TypeError, match=r"float64.*dequantize_"):
        model.double()
    assert_equal(model[0].weight.dequantize(), expected)
    dequantize_(model)
    assert_equal(model.double()[0].weight.detach(), expected.double())


@on_ranks(1, 2, 3)
def test_blocks_under_fsdp():
    config = Float8CommConfig(store_frozen=True, granularity=PerBlock([128, 128]))
    layer = nn.Linear(1024, 300, bias=False).bfloat16().requires_grad_(False)
    expected, world = rounded(layer.weight, config.weight_format), dist.get_world_size()
    quantize_(layer, config)
    assert layer.weight.scale.shape == (3, 8)
    fully_shard(layer).unshard(), layer.reshard()
    with measured() as sent:
        layer.unshard()
    assert_equal(layer.weight.dequantize(), expected)
    if world > 1:
        assert_between(sent.wire / (expected.nbytes * (world - 1) / world), 0.5, 0.53)


@parameterized.expand(each(None, "meta"))
def test_dequantize_keeps_ties_and_notes(device):
    model = stored_model(0, device)
    model.twin = nn.Linear(40, 35, device=device)
    weight = model.twin.weight = model[0].weight
    weight.note, expected = "kept", weight.dequantize()
    dequantize_(model[0])
    assert model.twin.weight is model[0].weight is weight and is_stored(model[1].weight)
    assert type(weight) is nn.Parameter and not weight.requires_grad
    assert vars(weight) == {"note": "kept"} and not model[0]._load_state_dict_pre_hooks
    assert weight.device == expected.device
    if device is None:
        assert_equal(weight.data, expected)


def test_dequantize_changes_nothing_if_a_weight_is_in_use():
    model = stored_model()
    held = model[1].weight.T
    with pytest.raises(ValueError, match=r"1\.weight cannot be replaced"):
        dequantize_(model)
    assert is_stored(model[0].weight) and is_stored(held)


@parameterized.expand(
    each("fresh", "trained", "gathered", "prefetched", "offloaded", "part", "meta")
)
@on_ranks(1, 3)
def test_dequantize_under_fsdp(case):
    x, plain = randn(2, 40, seed=1), plain_model()
    plain.load_state_dict(expected := values_of(stored_model().state_dict()))
    model = stored_model(0, "meta" if case == "meta" else None)
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if case == "offloaded" else {}
    fully_shard(model[1], **options), fully_shard(model, **options)
    if case not in ("fresh", "meta"):
        model(x).sum().backward()
        model.zero_grad()
    if case == "gathered":
        with torch.no_grad():
            model(x)
    if case == "prefetched":
        model.unshard(async_op=True)
    for part in [model[0], model[1]] if case == "part" else [model]:
        dequantize_(part)
        assert case == "meta" or torch.equal(model(x).detach(), plain(x))
    if case == "meta":
        model.to_empty(device=DEVICE)
        set_model_state_dict(model, expected, options=StateDictOptions(full_state_dict=True))
    assert not any(map(is_stored, model.state_dict().values()))
    for twin in plain, model:  # it is the master weight now, so it can be trained
        optimizer = torch.optim.SGD(twin.requires_grad_().parameters(), 0.1)
        twin(x).sum().backward()
        optimizer.step()
    assert_near(model(x), plain(x), 1e-5)


@on_ranks(4)
def test_dequantize_on_two_dimensions():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    layer, x = nn.Linear(32, 16).requires_grad_(False), randn(2, 32, seed=2)
    parallelize_module(layer, mesh["tp"], ColwiseParallel())
    quantize_(layer, Float8CommConfig(store_frozen=True))
    expected = fully_shard(layer, mesh=mesh["dp"])(x)
    dequantize_(layer)
    assert not is_stored(layer.weight)
    assert_equal(layer(x), expected)
