import copy

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, ON_GLOO, assert_same_on_all_ranks, measured, on_ranks, slow_on_strict
from support import assert_between, assert_equal, assert_near, each, expand, randn
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from training import assert_same_gradients, full, step, tokens, twins

from float8comm import (
    DelayedScaling,
    Float8CommConfig,
    Float8CommTensor,
    WireFormat,
    dequantize_,
    disabled,
    quantize_,
    track,
)
from float8comm.distributed import DDPHookState, compress_gradients, ddp_hook

pytestmark = [pytest.mark.route(part="data-parallel"), pytest.mark.route_on_every_torch]


def assert_replicas_agree(model, group=None):
    for parameter in model.parameters():
        if parameter.grad is not None:
            assert_same_on_all_ranks(parameter.grad, group)


@parameterized.expand(each("quantize_", "compress_gradients", "hook"))
@on_ranks(2, 3)
def test_bytes_and_gradients(way):
    plain = Llama(128, 2).bfloat16()
    ours = copy.deepcopy(plain)
    if way == "quantize_":
        quantize_(ours, Float8CommConfig())
    plain, ours = DDP(plain), DDP(ours)
    if way == "compress_gradients":
        compress_gradients(ours)
    elif way == "hook":
        ours.register_comm_hook(DDPHookState(), ddp_hook)
    wire = []
    for model in plain, ours:
        with measured() as sent:
            step(model)
        wire.append(sent.wire)
    assert_between(wire[1] / wire[0], 0.5, 0.53)
    assert_same_gradients(ours, plain, 0.05)
    assert_replicas_agree(ours)


@on_ranks(2)
def test_a_recipes_name_stands_for_its_config():
    def hook(model, config):
        model.register_comm_hook(DDPHookState(config=config), ddp_hook)

    plain, expected = twins(Llama(128, 1), Float8CommConfig.from_recipe_name("4bit"))
    step(expected := DDP(expected))
    for compress in compress_gradients, hook:
        ours = DDP(copy.deepcopy(plain))
        with pytest.raises(ValueError, match="unknown recipe '3bit'; use one of 'fp8'"):
            compress(ours, "3bit")
        compress(ours, "4bit")
        with measured() as sent:
            step(ours)
        assert_between(sent.wire / sum(p.nbytes for p in plain.parameters()), 0.14, 0.15)
        for found, wanted in zip(ours.parameters(), expected.parameters(), strict=True):
            assert_equal(found.grad, wanted.grad)


@parameterized.expand(
    each(
        {},
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
        {"find_unused_parameters": True},
    )
)
@slow_on_strict
@on_ranks(3)
def test_many_buckets_rebuilt(options):
    model = Llama(64, 2)
    if "static_graph" in options or "find_unused_parameters" in options:
        model.unused = nn.Linear(7, 3)
    plain, ours = (DDP(m, bucket_cap_mb=0.02, **options) for m in twins(model))
    for seed in range(4):
        for model in plain, ours:
            model.zero_grad()
            with measured() as sent:
                step(model, batch=tokens(seed + dist.get_rank()))
        assert_same_gradients(ours, plain, 0.05)
        assert_replicas_agree(ours)
    assert sent.traffic.operations["ddp all_reduce"].calls > 5


@on_ranks(2)
def test_no_sync():
    plain, ours = map(DDP, twins(Llama(64, 1)))
    for model in plain, ours:
        with measured() as sent, model.no_sync():
            for seed in range(3):
                step(model, batch=tokens(10 * seed + dist.get_rank()))
        assert sent.traffic.bytes_sent == 0
        step(model)
    assert_same_gradients(ours, plain, 0.05)


@on_ranks(4)
def test_subgroups():
    group, _ = dist.new_subgroups(2)
    plain, ours = (DDP(model, process_group=group) for model in twins(Llama(64, 1)))
    step(plain), step(ours)
    assert_same_gradients(ours, plain, 0.05)
    assert_replicas_agree(ours, group)


@on_ranks(2)
def test_channels_last_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 3, bias=False))
    model[0].bias = None
    plain, ours = map(DDP, twins(model.to(memory_format=torch.channels_last)))
    for model in plain, ours:
        model(randn(2, 3, 8, 8, seed=dist.get_rank())).square().sum().backward()
    assert_same_gradients(ours, plain, 0.06)


@on_ranks(2)
def test_frozen_weights_are_broadcast_as_fp8():
    torch.manual_seed(dist.get_rank())
    model = Llama(64, 1).requires_grad_(False)
    model.embedding.requires_grad_()
    quantize_(model, Float8CommConfig(store_frozen=True))
    weight = model.layers[0].attention.wq.weight
    dist.broadcast(expected := weight.dequantize().detach(), 0)
    step(DDP(model))
    assert isinstance(weight, Float8CommTensor)
    assert_equal(weight.dequantize(), expected)
    assert_replicas_agree(model)


@on_ranks(2)
def test_another_hook_is_not_replaced():
    model = DDP(twins(Llama(32, 1))[1])
    model.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(ValueError, match="fp16_compress_hook"):
        step(model)


def share_sent(model):
    with measured() as sent:
        step(model)
    return sent.wire / sum(parameter.nbytes for parameter in model.parameters())


@on_ranks(2)
def test_a_root_that_is_never_called():
    model = Llama(64, 1)
    quantize_(nn.ModuleList(model.layers), Float8CommConfig())
    assert_between(share_sent(DDP(model)), 0.25, 0.28)


@on_ranks(2)
def test_a_later_quantize_overrides():
    model = DDP(Llama(64, 1))
    for format, share in (
        (None, 1),
        (WireFormat(), 0.25),
        (WireFormat(torch.int4), 0.125),
        (None, 1),
    ):
        quantize_(model, Float8CommConfig(grad_format=format))
        assert_between(share_sent(model), share, share + 0.03)


@on_ranks(2)
def test_one_rank_evaluates_alone():
    model = DDP(twins(Llama(64, 1))[1])
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(tokens())
    assert_between(share_sent(model), 0.25, 0.28)


@expand(each({"bucket_cap_mb": 0.01}), slow=each({}, {"static_graph": True}))
@on_ranks(3)
def test_join_can_divide_by_the_ranks_that_are_left(options):
    def gradients(model):
        found, model = [], DDP(model, **options)
        with model.join(divide_by_initial_world_size=False):
            for _ in range(2 + dist.get_rank()):
                model.zero_grad(), step(model)
                found.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        return found

    plain, ours = twins(Llama(64, 1))
    expected, exact = gradients(plain), copy.deepcopy(ours)
    with measured() as sent:
        for actual, stock in zip(gradients(ours), expected, strict=True):
            assert_near(actual, stock, 0.05)
    assert 0 < sent.traffic.bytes_sent < 0.28 * sent.traffic.bytes_uncompressed
    with disabled():
        for actual, stock in zip(gradients(exact), expected, strict=True):
            assert_equal(actual, stock)


@on_ranks(2)
def test_join_counts_ranks_when_the_first_bucket_is_skipped():
    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    model = Llama(32, 1)
    model.unused = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
    plain, ours = (DDP(twin, bucket_cap_mb=0.1, **options) for twin in twins(model))
    for replica in plain, ours:
        with replica.join(divide_by_initial_world_size=False):
            step(replica)
    assert_same_gradients(ours, plain, 0.05)


@on_ranks(4)
def test_under_tensor_parallelism_a_change_after_the_first_forward_is_refused():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    quantize_(model := DDP(model, device_mesh=mesh["data"]), "fp8")
    for change in dequantize_, compress_gradients, lambda model: quantize_(model, "4bit"):
        with measured() as sent:
            model(randn(4, 256, seed=0)).sum().backward()
        assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.25, 0.27)
        with pytest.raises(ValueError, match="takes the parameters out of their modules"):
            change(model)


@on_ranks(2)
def test_uneven_inputs():
    model = DDP(twins(Llama(32, 1))[1])
    with measured() as sent, model.join():
        for _ in range(1 + dist.get_rank()):
            step(model)
    assert sent.traffic.operations["ddp all_reduce"].calls == 2
    model = DDP(twins(Llama(32, 1), Float8CommConfig(grad_scaling=DelayedScaling()))[1])
    with pytest.raises((ValueError, RuntimeError), match="join"), model.join():
        step(model)


class Odd(nn.Module):
    """One ordinary layer, and one whose gradient no format can hold."""

    def __init__(self, kind):
        super().__init__()
        self.usual = nn.Linear(64, 64)
        is_sparse = kind == "sparse"
        self.odd = nn.Embedding(64, 64, sparse=True) if is_sparse else nn.Linear(64, 64, dtype=kind)

    def forward(self, x):
        given = x.argmax(1) if isinstance(self.odd, nn.Embedding) else x.to(self.odd.weight.dtype)
        return self.usual(x).square().sum() + self.odd(given).abs().square().sum().float()


@expand(
    [(torch.complex64, "quantize_"), (torch.float64, "fsdp"), ("sparse", "compress_gradients")],
    slow=[(torch.complex64, "compress_gradients"), (torch.float64, "state"), ("sparse", "state")],
)
@on_ranks(3)
def test_gradients_that_no_format_holds_travel_exact(kind, way):
    if kind == "sparse" and not ON_GLOO:
        pytest.skip("NCCL has no sparse all-reduce")
    modules = plain, ours = (first := Odd(kind)), copy.deepcopy(first)
    if way != "compress_gradients":
        state = {"grad_scaling": DelayedScaling(), "error_feedback": True} if way == "state" else {}
        quantize_(ours, Float8CommConfig(**state), lambda m, _: isinstance(m, nn.Linear))
    for model in modules:
        if way == "fsdp":
            fully_shard(model.odd)
    models = [fully_shard(model) if way == "fsdp" else DDP(model) for model in modules]
    if way == "compress_gradients":
        compress_gradients(models[1])
    for _ in range(2):
        for model in models:
            model.zero_grad()
            with track(error=True) as traffic:
                model(randn(4, 64, seed=dist.get_rank())).backward()
        torch.optim.SGD(ours.parameters(), 0.0).step()
        assert_equal(*(full(model.odd.weight.grad).to_dense() for model in modules))
        assert_near(*(full(model.usual.weight.grad) for model in (ours, plain)), 0.06)
    assert {error.name for error in traffic.errors} == {"usual.weight", "usual.bias"}
    reduced = traffic.operations["fsdp reduce_scatter" if way == "fsdp" else "ddp all_reduce"]
    usual_bytes = 4 * 65 * 64 * (2 if way == "fsdp" else 4) / 3
    assert reduced.bytes_uncompressed > usual_bytes + 1000
    assert_between((reduced.bytes_uncompressed - reduced.bytes_sent) / usual_bytes, 0.68, 0.78)


@expand(each(torch.complex64), slow=each(torch.complex128, torch.float64, "sparse"))
@on_ranks(2)
def test_track_shows_exact_gradients_at_their_full_size(kind):
    if kind == "sparse" and not ON_GLOO:
        pytest.skip("NCCL has no sparse all-reduce")
    model, x = Odd(kind), torch.eye(4, 64)
    model.usual.requires_grad_(False)
    quantize_(model, "fp8")
    with track() as traffic:
        (model := DDP(model))(x).backward()
    odd = model.module.odd
    nbytes = 4 * (64 * 4 + 8) if kind == "sparse" else odd.weight.nbytes + odd.bias.nbytes
    assert f"ddp all_reduce 1 {nbytes:,} {nbytes:,} 1.000" in " ".join(str(traffic).split())


def test_another_frameworks_wrapper_is_told_which_are_taken():
    wrapper = type("DistributedDataParallel", (nn.Sequential,), {"__module__": "megatron.core"})
    taken = r"fully_shard, torch\.nn\.parallel\.DistributedDataParallel or replicate"
    with pytest.raises(ValueError, match=rf"{taken}, and this megatron\.core\.Distributed"):
        compress_gradients(wrapper(nn.Linear(4, 4)))
