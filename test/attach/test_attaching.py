"""quantize_ at any point, disabled() and dequantize_."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks
from support import assert_between, assert_equal, each, expand, randn
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torchao.quantization import FqnToConfig
from torchao.quantization import quantize_ as torchao_quantize_
from training import (
    BF16,
    assert_same_gradients,
    needs_emulation,
    shard,
    sharded_by_transformers,
    step,
    tokens,
    twins,
)

import float8comm.distributed as dist8
from float8comm import (
    CommState,
    DelayedScaling,
    Float8CommConfig,
    WireFormat,
    dequantize_,
    disabled,
    module_formats,
    quantize_,
    track,
)

pytestmark = [pytest.mark.route(part="data-parallel"), pytest.mark.same_on_any_route]

STATEFUL = {
    "grad_format": WireFormat(rounding="stochastic"),
    "weight_scaling": DelayedScaling(),
    "grad_scaling": DelayedScaling(),
    "error_feedback": True,
}


def wrapped(model, kind):
    if kind == "ddp":
        return DDP(model)
    shape, names = ((2, 2), ("replicate", "shard")) if kind == "hsdp" else ((4,), ("shard",))
    return shard(model, mesh=init_device_mesh(DEVICE, shape, mesh_dim_names=names), mp_policy=BF16)


def fresh_step(model):
    model.zero_grad()
    with track() as traffic:
        loss = step(model)
    return loss, traffic


def assert_same_step(ours, other):
    (loss, traffic), (expected, other_traffic) = fresh_step(ours), fresh_step(other)
    assert_equal(loss, expected)
    assert_same_gradients(ours, other, 0)
    return traffic, other_traffic


def share(traffic):
    return traffic.bytes_sent / traffic.bytes_uncompressed


@expand(
    [("fsdp", {}), ("hsdp", STATEFUL), ("ddp", STATEFUL)],
    slow=[("fsdp", {"fp8_matmul": True}), ("ddp", {})],
)
@on_ranks(4)
def test_late_equals_early_and_can_be_turned_off(kind, options):
    config = Float8CommConfig(**options)
    plain, early = twins(Llama(64, 1), config)
    wrapped_only, has_run = copy.deepcopy(plain), copy.deepcopy(plain)
    models = plain, early, wrapped_only, has_run = [
        wrapped(model, kind) for model in (plain, early, wrapped_only, has_run)
    ]
    with disabled():  # DDP rebuilds its buckets after a step, which may change its sums' order
        for model in models if kind == "ddp" else [has_run]:
            step(model), step(model)
    has_run.zero_grad()
    with torch.no_grad():
        has_run(tokens())  # after which FSDP2's root keeps its exact weights
    quantize_(wrapped_only, config), quantize_(has_run, config)
    for _ in range(2):
        loss, traffic = fresh_step(early)
        for late in wrapped_only, has_run:
            late_loss, late_traffic = fresh_step(late)
            assert_equal(late_loss, loss)
            assert_same_gradients(late, early, 0)
            assert late_traffic.bytes_sent == traffic.bytes_sent
        for model in models[1:]:
            CommState(model).step()

    before = copy.deepcopy(CommState(early).state_dict())
    early.zero_grad()
    with torch.no_grad():
        early(tokens())
    with disabled():
        assert share(assert_same_step(early, plain)[0]) == 1
        CommState(early).step()
    after = CommState(early).state_dict()
    assert after.get("counts") == before.get("counts")
    assert share(assert_same_step(early, has_run)[0]) < 0.7

    dequantize_(early)
    assert not module_formats.rows_under(early)
    with measured() as sent:
        step(early)
    with measured() as stock:
        step(plain)
    assert_between(sent.wire / stock.wire, 0.99, 1.01)
    assert_same_step(early, plain)
    quantize_(early, config)
    assert share(fresh_step(early)[1]) < 0.7


@on_ranks(3)
def test_exact_ddp_divides_as_ddp_does():
    plain, ours = map(DDP, twins(Llama(32, 1)))
    with disabled():
        assert_same_step(ours, plain)


@on_ranks(2)
def test_torchaos_quantize_after_steps():
    early, late = Llama(64, 2), Llama(64, 2)
    late.load_state_dict(early.state_dict())
    torchao_quantize_(early, Float8CommConfig())
    step(shard(late)), shard(early)
    torchao_quantize_(late, Float8CommConfig())
    traffic, expected = assert_same_step(late, early)
    assert traffic.bytes_sent == expected.bytes_sent > 0


@on_ranks(4)
def test_what_cannot_be_applied_late_changes_nothing():
    model = Llama(32, 1)
    model.layers[0].feed_forward.requires_grad_(False)
    with pytest.raises(ValueError, match=r"store_frozen cannot be applied to layers\.0\.feed"):
        quantize_(shard(model), Float8CommConfig(store_frozen=True))
    with pytest.raises(ValueError, match="fp8_matmul"):
        quantize_(
            other := shard(Llama(32, 1), reshard_after_forward=2), Float8CommConfig(fp8_matmul=True)
        )
    by_name = {
        r"re:.*wq": Float8CommConfig(weight_deltas=True),
        r"re:.*wk": Float8CommConfig(**STATEFUL),
    }
    with pytest.raises(ValueError, match="weight_scaling"):
        quantize_(model, FqnToConfig(by_name))
    replica = DDP(Llama(32, 1))
    replica.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(ValueError, match="fp16_compress_hook"):
        quantize_(replica, Float8CommConfig())
    for unchanged in model, other, replica:
        assert not module_formats.rows_under(unchanged)
        assert not fresh_step(unchanged)[1].bytes_sent
    quantize_(replica.module, Float8CommConfig())  # which does not know that it is wrapped
    for _ in range(2):
        with pytest.raises(ValueError, match="fp16_compress_hook"):
            replica(tokens())


@parameterized.expand(each("fsdp", "ddp"))
@on_ranks(4)
def test_a_change_to_another_model_keeps_this_ones_state(kind):
    model = wrapped(twins(Llama(32, 1), Float8CommConfig(**STATEFUL))[1], kind)
    for _ in range(2):
        step(model), CommState(model).step()
        if dist.get_rank() == 0:
            dequantize_(copy.deepcopy(twins(Llama(32, 1))[1]))
    counts = CommState(model).state_dict()["counts"].values()
    assert {own["steps"] for traffic in counts for own in traffic.values()} == {2}


@parameterized.expand(each("before", "between"))
@on_ranks(2)
def test_a_hook_that_is_registered_after_steps(when):
    state, model = dist8.DDPHookState(), DDP(Llama(32, 1))
    step(model), step(model)
    loss = model(tokens()).sum() if when == "between" else None
    model.register_comm_hook(state=state, hook=dist8.ddp_hook)
    with track() as traffic:
        (loss or model(tokens()).sum()).backward()
    assert share(traffic) < 0.3


@parameterized.expand([(k, w) for k in ("fsdp", "ddp") for w in ("quantize_", "gradients")])
@on_ranks(4)
def test_dequantizing_one_layer(kind, way):
    inner = Llama(64, 2)
    plain, ours = wrapped(copy.deepcopy(inner), kind), wrapped(inner, kind)
    quantize_(ours, Float8CommConfig()) if way == "quantize_" else dist8.compress_gradients(ours)
    step(ours)
    dequantize_(inner.layers[0])
    with track(error=True) as traffic:
        step(ours)
    rounded = {error.name.split(".")[1] for error in traffic.errors if "layers" in error.name}
    assert rounded == {"1"}
    assert "Float8Comm" not in repr(inner.layers[0])
    dequantize_(ours)
    step(plain), step(plain)
    assert_same_step(ours, plain)


@parameterized.expand([(m, r) for m in (False, True) for r in (False, True)])
@on_ranks(2)
def test_switching_between_a_forward_and_its_backward(fp8_matmul, reshard):
    config = Float8CommConfig(grad_format=None, fp8_matmul=fp8_matmul, emulate=needs_emulation())
    plain, ours = twins(Llama(64, 2), config)
    quantize_(ours, config, lambda module, _: isinstance(module, nn.Linear))  # the root's too
    rounded = copy.deepcopy(ours)
    for model in plain, ours, rounded:
        shard(model, reshard_after_forward=reshard)
    logits = plain(tokens()).detach()
    step(plain), step(rounded)

    def forward():
        ours.zero_grad()
        return next_token_loss(ours(tokens()), tokens())

    loss = forward()
    with disabled(), torch.no_grad():  # as for a reference model
        assert_equal(ours(tokens()), logits)
    loss.backward()
    assert_same_gradients(ours, rounded, 0)
    loss = forward()
    with disabled():
        loss.backward()
    assert_same_gradients(ours, rounded, 0)
    with disabled():
        loss = forward()
    forward()  # and never differentiated
    loss.backward()
    assert_same_gradients(ours, plain, 0)

    with disabled():
        loss = forward()
    if fp8_matmul:
        with pytest.raises(RuntimeError, match="gradients wait to be reduced"):
            (loss + forward()).backward()
        return
    (loss + forward()).backward()
    for found, a, b in zip(*(model.parameters() for model in (ours, plain, rounded)), strict=True):
        torch.testing.assert_close(found.grad.to_local(), (a.grad + b.grad).to_local())


@on_ranks(2)
def test_a_backward_remembers_its_forward_after_many_more_switches():
    plain, ours = map(shard, twins(Llama(32, 1), Float8CommConfig(grad_format=None)))
    step(plain)
    with disabled():
        loss = next_token_loss(ours(tokens()), tokens())
    for _ in range(300):
        with disabled():
            loss.neg()
        loss.neg()
    loss.backward()
    assert_same_gradients(ours, plain, 0)


@parameterized.expand(each("outside", "on another thread", "inside the checkpoint"))
@on_ranks(2)
def test_checkpoints_around_several_sharded_blocks(where):
    found = []
    for model in twins(Llama(32, 3), Float8CommConfig(grad_format=None)):
        layers, x = model.layers, randn(2, 8, 32, seed=0).requires_grad_()

        def forward(x, layers=layers):
            if where == "inside the checkpoint":
                return checkpoint(disabled()(layers[0]), x, use_reentrant=False)
            return checkpoint(lambda y: layers[2](layers[1](y)), layers[0](x), use_reentrant=True)

        model.forward = forward
        shard(model)
        with disabled() if where != "inside the checkpoint" else nullcontext():
            loss = model(x).square().sum()
            if where == "on another thread":  # as on a GPU
                with ThreadPoolExecutor() as pool:
                    pool.submit(loss.backward).result()
        if where != "on another thread":
            loss.backward()
        found.append(x.grad)
    assert_equal(*found)


@parameterized.expand(each("hook", "torchao"))
@on_ranks(2)
def test_a_model_is_as_new_after_dequantize(way):
    fresh, used = twins(Llama(32, 1))
    dequantize_(used)
    models = DDP(fresh), DDP(used)
    for model in models:
        if way == "hook":
            model.register_comm_hook(dist8.DDPHookState(), dist8.ddp_hook)
        else:
            torchao_quantize_(model.module, Float8CommConfig())
    assert share(assert_same_step(*models)[1]) < 0.3


@on_ranks(2)
def test_activations_travel_exact_and_are_recomputed_as_they_were():
    mesh = init_device_mesh(DEVICE, (2,))
    plan = {"0": dist8.Float8CommColwiseParallel(), "1": dist8.Float8CommRowwiseParallel()}
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Tanh())
    x = torch.randn(8, 64)
    expected = model(x)
    parallelize_module(model, mesh, plan)
    with disabled(), track() as traffic:
        torch.testing.assert_close(model(x), expected)
        dist8.all_reduce(y := x.clone())
        assert_equal(y, 2 * x)
    assert share(traffic) == 1
    (expected,) = torch.autograd.grad(model(x).sum(), model[1].weight)
    loss = checkpoint(model, x, use_reentrant=False).sum()
    with disabled():
        (found,) = torch.autograd.grad(loss, model[1].weight)
    assert_equal(found.to_local(), expected.to_local())


@parameterized.expand(each("fsdp", "ddp"))
@on_ranks(2)
def test_compiled_models(kind):
    torch.compiler.reset()
    plain, ours = Llama(32, 1), Llama(32, 1)
    ours.load_state_dict(plain.state_dict())
    for model in plain, ours:
        model.layers[0].compile(backend="eager", fullgraph=True)
    plain, ours = map(shard if kind == "fsdp" else DDP, (plain, ours))
    step(plain), step(ours)
    quantize_(ours, Float8CommConfig())
    for _ in range(2):
        assert share(fresh_step(ours)[1]) < 0.6
        with disabled():
            assert_same_step(ours, plain)
    dequantize_(ours)
    assert_same_step(ours, plain)


def test_printing_and_undoing_an_unwrapped_model():
    plain, ours = twins(Llama(32, 1), Float8CommConfig.from_recipe_name("accurate"))
    for model in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert repr(model).count("weight=Float8Comm(weight_format=int8 per 128 rotated") == 7
    assert "bias=False, weight=Float8Comm(" in repr(ours.layers[0].attention.wq)
    dequantize_(ours)
    assert repr(ours) == repr(plain)
    assert b"float8comm." not in pickle.dumps(ours)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        dequantize_(ours.state_dict())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_scripting_names_the_way_out():
    quantize_(layer := nn.Linear(4, 4), Float8CommConfig())
    with pytest.raises(RuntimeError, match="call dequantize_"):
        torch.jit.script(layer)
    dequantize_(layer)
    assert_equal(torch.jit.script(layer)(torch.ones(4)), layer(torch.ones(4)))


@on_ranks(2)
def test_a_model_that_transformers_sharded():
    quantize_(model := sharded_by_transformers(fsdp_size=2), Float8CommConfig())
    with track() as traffic:
        model(tokens(), labels=tokens()).loss.backward()
    assert set(traffic.operations) == {"fsdp all_gather", "fsdp reduce_scatter"}
    assert share(traffic) < 0.5
