import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torchao.quantization
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import (
    DEVICE,
    ON_GLOO,
    assert_same_on_all_ranks,
    measured,
    on_ranks,
    slow_on_strict,
    topology,
)
from support import GRANULARITIES, assert_between, assert_equal, assert_near, each, randn, rounded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import BF16, assert_same_gradients, full, shard, step, tokens, twins

from float8comm import (
    Float8CommConfig,
    Float8CommTensor,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    UnsupportedHardwareError,
    WireFormat,
    _compat,
    hardware,
    quantize_,
)
from float8comm.distributed import compress_gradients

pytestmark = pytest.mark.route(part="data-parallel")


@parameterized.expand(each(*GRANULARITIES))
@on_ranks(1, 3, 4)
def test_gathered_weights_equal_the_local_round_trip(granularity):
    world, format = dist.get_world_size(), WireFormat(None, granularity)
    trip = partial(rounded, format=format) if world > 1 else torch.clone  # alone, nothing travels
    for rows, dim in (16, 0), (2, 0), (5, 1):
        layer = nn.Linear(36, rows)
        weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
        quantize_(layer, Float8CommConfig(granularity=granularity))
        fully_shard(layer, shard_placement_fn=lambda p, dim=dim: Shard(dim if p.ndim == 2 else 0))
        layer.unshard()
        assert_equal(layer.weight, torch.cat([trip(w) for w in weight.chunk(world, dim)], dim))
        assert_equal(layer.bias, bias)
        layer(x := randn(8, 36, seed=0)).sum().backward()
        assert_near(full(layer.weight.grad), x.sum(0).expand(rows, -1))
        assert_equal(full(layer.weight), weight)


@parameterized.expand(each(PerTensor(), PerRow(), PerGroup(128)))
@on_ranks(2)
def test_bytes_and_gradients(granularity):
    plain, ours = twins(Llama(256, 2), Float8CommConfig(granularity=granularity))
    wire = []
    for model in plain, ours:
        shard(model, mp_policy=BF16)
        with measured() as sent:
            step(model)
        wire.append(sent.wire)
    # Gloo's own reduce-scatter sends double.
    assert_between(wire[1] / wire[0], *((0.35, 0.41) if ON_GLOO else (0.5, 0.54)))
    for row in sent.traffic.operations.values():
        assert_between(row.bytes_sent / row.bytes_uncompressed, 0.5, 0.54)
    assert set(sent.traffic.operations) == {"fsdp all_gather", "fsdp reduce_scatter"}
    assert_between(sent.traffic.bytes_sent / sent.wire, 0.98, 1)
    assert_same_gradients(ours, plain)


@on_ranks(2)
def test_through_torchao():
    plain = Llama(128, 1)
    torchao.quantization.quantize_(ours := copy.deepcopy(plain), Float8CommConfig())
    step(shard(plain))
    with measured() as sent:
        step(shard(ours))
    assert_between(
        sent.traffic.operations["fsdp reduce_scatter"].bytes_sent
        / sum(p.numel() for p in plain.parameters()),
        0.5,
        0.53,
    )
    assert_between(sent.wire / sent.traffic.bytes_uncompressed, 0.25, 0.35)
    assert_same_gradients(ours, plain, 0.15)


@on_ranks(2)
def test_either_half_alone():
    for config, compressed in [
        (Float8CommConfig(weight_format=None), "fsdp reduce_scatter"),
        (Float8CommConfig(grad_format=None), "fsdp all_gather"),
    ]:
        quantize_(model := Llama(128, 1), config)
        with measured() as sent:
            step(shard(model))
        for name, row in sent.traffic.operations.items():
            assert (row.bytes_sent < row.bytes_uncompressed / 2) == (name == compressed)


@on_ranks(2)
def test_compress_gradients_after_sharding():
    plain = Llama(128, 1)
    ours = shard(copy.deepcopy(plain))
    with pytest.raises(ValueError, match="already under PyTorch's fully_shard"):
        compress_gradients(plain)
    compress_gradients(ours)
    with measured() as sent:
        loss = step(ours)
    assert_equal(loss, step(shard(plain)))
    assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.25, 0.27)
    assert_same_gradients(ours, plain, 0.03)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small, self.unused, self.frozen = (nn.Linear(5, 3) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.tied = nn.Linear(5, 3)
        self.tied.weight = self.large.weight

    def forward(self, x, use_all):
        y = 1e12 * (self.large(x) + self.tied(x)) + 1e-12 * self.small(x) + self.frozen(x)
        return (y + self.unused(x) if use_all else y).sum()


@on_ranks(2)
def test_each_parameter_is_its_own_segment_whatever_is_tied_frozen_or_unused():
    plain, ours = twins(Scaled())
    assert ours.tied.weight is ours.large.weight
    fully_shard(plain), fully_shard(ours)
    for use_all in False, True, False:
        for model in plain, ours:
            model.zero_grad()
            model(randn(4, 5, seed=dist.get_rank()), use_all).backward()
        assert (ours.unused.weight.grad is not None) == use_all
        assert_same_gradients(ours, plain, 0.05)


@on_ranks(2)
def test_meta_device_construction():
    def build(device):
        with torch.device(device):
            model = Llama(64, 1)
        quantize_(model, Float8CommConfig())
        shard(model).to_empty(device=DEVICE)
        for seed, parameter in enumerate(model.parameters()):
            local = parameter.detach().to_local()
            local.copy_(randn(*local.shape, seed=seed + dist.get_rank()) / 10)
        return model

    on_meta, on_cpu = build("meta"), build(DEVICE)
    with measured() as sent:
        loss = step(on_meta)
    assert sent.traffic.bytes_sent < sent.traffic.bytes_uncompressed / 2
    assert_equal(loss, step(on_cpu))
    assert_same_gradients(on_meta, on_cpu, 0)


@on_ranks(2)
def test_the_gate_runs_at_first_use():
    quantize_(model := Llama(32, 1), Float8CommConfig())
    shard(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compat.ParameterGroup, "device", torch.device("cuda", 0))
        patch.setattr(hardware, "_describe", lambda _: hardware._Gpu("A100", False, False))
        for _ in range(2):
            with pytest.raises(UnsupportedHardwareError, match="A100"):
                step(model)


@parameterized.expand(each("fsdp", "ddp"))
@pytest.mark.slow
@on_ranks(8)
def test_replicas_whose_groups_lie_differently_on_nodes_are_refused(kind):
    mesh = init_device_mesh(DEVICE, (4, 2), mesh_dim_names=("data", "tensor"))
    for nodes, is_alike in ([0] * 4 + [1] * 4, True), ([0] * 3 + [1] * 3 + [2] * 2, False):
        model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        if kind == "fsdp":
            wrapped = fully_shard(model, mesh=mesh["data"])
        else:
            wrapped = nn.parallel.DistributedDataParallel(model, device_mesh=mesh["data"])
        quantize_(wrapped, Float8CommConfig())
        bias = model[1].bias
        refused = pytest.raises(ValueError, match="lie differently on nodes")
        with topology(nodes), nullcontext() if is_alike else refused:
            with measured() as sent:
                wrapped(randn(4, 256, seed=dist.get_rank() // 2)).square().sum().backward()
            assert 0 < sent.traffic.bytes_sent < sent.traffic.bytes_uncompressed
            gradient = bias.grad.to_local() if kind == "fsdp" else bias.grad
            assert_same_on_all_ranks(gradient, mesh.get_group("tensor"))


@on_ranks(2)
def test_mixed_precision():
    for policy in (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        MixedPrecisionPolicy(torch.float16),
    ):
        plain, ours = twins(Llama(64, 1))
        step(shard(plain, mp_policy=policy)), step(shard(ours, mp_policy=policy))
        assert_same_gradients(ours, plain)


@on_ranks(2)
def test_a_custom_comm_is_not_replaced():
    class Custom(_compat.ReduceScatter):
        allocate = __call__ = None

    quantize_(model := Llama(32, 1), Float8CommConfig())
    shard(model).set_custom_reduce_scatter(Custom())
    with pytest.raises(ValueError, match="custom reduce-scatter, Custom"):
        step(model)


@on_ranks(4)
def test_parameters_on_several_meshes():
    if torch.__version__ < "2.13":
        pytest.skip("PyTorch gives each module one mesh before 2.13")
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    pair = FSDPMeshInfo(init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("a", "b"))["b"], 0)

    def placement(parameter):
        return ShardPlacementResult(Shard(1), pair) if parameter.size(0) == 352 else None

    plain, ours = twins(Llama(128, 1))
    step(shard(plain, shard_placement_fn=placement))
    with measured() as sent:
        step(shard(ours, shard_placement_fn=placement))
    assert sent.traffic.operations["fsdp reduce_scatter"].calls == 3
    assert_between(sent.traffic.bytes_sent / sent.wire, 0.9, 1)
    assert_same_gradients(ours, plain)


@on_ranks(4)
def test_a_group_that_spans_nodes():
    plain, ours = twins(Llama(64, 1))
    step(shard(plain))
    with topology([0, 0, 1, 1]), measured() as sent:
        step(shard(ours))
    row = sent.traffic.operations["fsdp reduce_scatter"]
    assert_between(row.bytes_sent / row.bytes_uncompressed, 0.74, 0.77)  # two thirds stay inside
    assert_same_gradients(ours, plain)


@parameterized.expand([(True, True), (False, True), (True, False)])
@on_ranks(4)
def test_hsdp(shard_on, replicate_on):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    plain, ours = twins(Llama(256, 1), Float8CommConfig(weight_format=None))
    step(shard(plain, mesh=mesh, mp_policy=BF16))
    shard(ours, mesh=mesh, mp_policy=BF16)
    if not (shard_on and replicate_on):
        compress_gradients(ours, shard=shard_on, replicate=replicate_on)
    with measured() as sent:
        step(ours)
    for name, is_on in ("fsdp reduce_scatter", shard_on), ("fsdp all_reduce", replicate_on):
        row = sent.traffic.operations[name]
        assert_between(row.bytes_sent / row.bytes_uncompressed, *((0.5, 0.53) if is_on else (1, 1)))
    if shard_on:
        assert_between(sent.traffic.bytes_sent / sent.wire, 0.98, 1)
    assert_same_gradients(ours, plain, 0.05)
    for parameter in ours.parameters():
        assert_same_on_all_ranks(parameter.grad.to_local(), mesh["replicate"].get_group())


@parameterized.expand(each(*GRANULARITIES))
@slow_on_strict
@on_ranks(1, 2, 3)
def test_frozen_weights_stay_in_fp8(granularity):
    format = WireFormat(None, granularity)
    model = Llama(128, 2).requires_grad_(False)
    model.embedding.requires_grad_()
    plain, ours = twins(model, Float8CommConfig(store_frozen=True, granularity=granularity))
    for name, parameter in plain.layers.named_parameters():
        if parameter.ndim == 2:
            parameter.copy_(rounded(parameter, format))
            assert_equal(ours.layers.get_parameter(name).dequantize(), parameter)
    shard(plain), shard(ours)
    for _ in range(2):
        with measured() as sent:
            loss = step(ours)
        assert_equal(loss, step(plain))
    assert_same_gradients(ours, plain, 0.05)
    assert sent.traffic.bytes_sent <= 0.4 * sent.traffic.bytes_uncompressed
    layer = ours.layers[0]
    assert isinstance(layer.attention.wq.weight.to_local(), Float8CommTensor)
    layer.unshard()
    assert isinstance(layer.attention.wq.weight, Float8CommTensor)


@on_ranks(2)
def test_blocks_of_each_shard_and_each_expert():
    format, model = WireFormat(None, PerBlock([16, 32])), nn.Linear(70, 75, bias=False)
    model.experts = nn.Parameter(randn(4, 20, 40, seed=0))
    expected = [torch.cat([rounded(p, format) for p in x.chunk(2)]) for x in model.parameters()]
    quantize_(model, Float8CommConfig(weight_format=format), lambda *_: True)
    with measured() as sent:
        fully_shard(model).unshard()
    assert_equal(list(model.parameters()), expected)
    assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.25, 0.26)
    with pytest.raises(ValueError, match="grad_format cannot have PerBlock"):
        Float8CommConfig(grad_format=format)


@slow_on_strict
@on_ranks(2)
def test_training_follows_the_uncompressed_run():
    losses = []
    for model in twins(Llama(64, 1)):
        optimizer = torch.optim.AdamW(shard(model).parameters(), 1e-2)
        for _ in range(10):
            step(model, optimizer)
        losses.append(next_token_loss(model(tokens()), tokens()))
    assert losses[0] < 2
    assert abs(losses[1] - losses[0]) < 0.03


@on_ranks(3)
def test_a_stored_weight_needs_no_quantize():
    layer = nn.Linear(36, 7, bias=False)  # on three ranks, the last shard is short
    weight = Float8CommTensor.from_hp(layer.weight.detach())
    layer.weight = nn.Parameter(weight, requires_grad=False)
    fully_shard(layer).unshard()
    assert_equal(layer.weight.dequantize(), weight.dequantize())


@on_ranks(2)
def test_replicate_on_fsdp():
    from torch.distributed._composable.replicate_with_fsdp import replicate

    plain, ours = map(replicate, twins(Llama(128, 1)))
    step(plain)
    with measured() as sent:
        step(ours)
    assert_between(sent.wire / sum(p.nbytes for p in ours.parameters()), 0.25, 0.27)
    assert_same_gradients(ours, plain, 0.05)
