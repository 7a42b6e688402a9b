"""Delayed and auto scaling, error feedback, and their checkpoints."""

import copy
import json
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from llama import Llama
from parameterized import parameterized
from ranks import (
    DEVICE,
    assert_same_on_all_ranks,
    measured,
    on_ranks,
    shared_directory,
    slow_on_strict,
    topology,
)
from support import assert_between, assert_equal, assert_near, each, error, expand, randn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torchao.core.config import config_from_dict, config_to_dict
from torchao.quantization import FqnToConfig
from training import full, shard, step, tokens, twins

from float8comm import (
    AutoScaling,
    CommState,
    DelayedScaling,
    Float8CommConfig,
    Float8CommTensor,
    PerGroup,
    PerRow,
    PerTensor,
    WireFormat,
    add_to_fp8,
    quantize_,
    track,
)
from float8comm.distributed import DDPHookState, compress_gradients, ddp_hook

pytestmark = pytest.mark.route(part="state")

INT4 = WireFormat(torch.int4)
EVERYTHING = Float8CommConfig(
    weight_format=WireFormat(rounding="stochastic"),
    grad_format=WireFormat(torch.int4, rounding="stochastic"),
    weight_scaling=DelayedScaling(history_len=4),
    grad_scaling=AutoScaling(interval=1),
    error_feedback=True,
)


class Probe(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(64, 256))

    def forward(self, x):
        return (self.weight * x).sum()


def hybrid(model):
    return fully_shard(model, mesh=init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("a", "b")))


class Reducer:
    def __init__(self, wrap, **options):
        self.model = wrap(probe := Probe())
        compress_gradients(self.model, Float8CommConfig(**options))
        self.weight, self.state = probe.weight, CommState(self.model)
        self.optimizer = torch.optim.SGD([self.weight], 0.0)

    def __call__(self, *gradients, skip=False):
        """One step with a micro-batch for each. Returns the mean over ranks of their sum."""
        self.optimizer.zero_grad()
        for gradient in gradients:
            self.model(gradient).backward()
        if not skip:
            self.optimizer.step()
        return full(self.weight.grad).clone()

    def scaling(self, field):
        (traffic,) = self.state.state_dict()["scaling"].values()
        return traffic["weight"][field]


def own_and_mean(seed=0):
    every = [randn(64, 256, seed=100 * seed + rank) for rank in range(dist.get_world_size())]
    return every[dist.get_rank()], sum(every) / len(every)


@parameterized.expand(each(fully_shard, DDP))
@on_ranks(2)
def test_delayed_scaling(wrap):
    reduce = Reducer(wrap, grad_scaling=DelayedScaling(history_len=3))
    x, size = torch.ones(64, 256), dist.get_rank() + 1.0
    with measured() as sent:
        assert_near(reduce(x * size, x * size * 2, x * size), x * 6, 1e-6)
    assert sent.traffic.operations["scaling maxima"].calls == 1
    # One step, and the maximum over all ranks. DDP sends what has accumulated.
    limit = 6.5 if wrap is DDP else 4.0
    assert_near(reduce.scaling("history"), torch.tensor([limit, 0, 0]), 1e-6)
    # Of each mean's two terms, the one that travels saturates.
    assert_near(reduce(x * 100), x * (100 + limit) / 2, 1e-6)
    assert reduce.scaling("saturated") == x.numel()
    assert_near(reduce(x * 100), x * 100, 1e-6)
    x[0, 0] = x[-1, -1] = torch.inf
    assert not reduce(x).isfinite().all()
    assert_equal(reduce.scaling("history"), torch.tensor([1.0, 100, 100]))


@on_ranks(2)
def test_margin_and_most_recent():
    x = torch.ones(64, 256)
    reduce = Reducer(DDP, grad_scaling=DelayedScaling(margin=1, algo="most_recent"))
    reduce(x * 100), reduce(x)
    assert_near(reduce(x * 10), x * 6, 1e-6)


@parameterized.expand(each(Float8CommConfig(weight_scaling=DelayedScaling()), EVERYTHING))
@on_ranks(2)
def test_backward_gathers_the_bytes_that_forward_did(config):
    layer = nn.Linear(64, 64, bias=False)
    quantize_(layer, config)
    fully_shard(layer, reshard_after_forward=True)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    for _ in range(3):
        x = torch.eye(64, requires_grad=True)
        (y := layer(x)).backward(torch.eye(64))
        assert_equal(x.grad, y.T)
        assert_same_on_all_ranks(y)
        assert_near(y.T, full(layer.weight), 0.05)
        optimizer.step()
    assert len(y.unique()) <= 255  # one scale on all ranks


@parameterized.expand(each(fully_shard, DDP))
@slow_on_strict
@on_ranks(4)
def test_auto_scaling(wrap):
    reduce = Reducer(wrap, grad_scaling=AutoScaling(interval=2, window=2))
    assert reduce.scaling("pre_scale") == 0.5
    # Equal terms sum to four times the maximum, and there is room for twice.
    x = torch.ones(64, 256)
    assert_near(reduce(x), x, 1e-6)
    assert_near(reduce(x), x / 2, 1e-6)
    assert reduce.scaling("pre_scale") == 0.25
    assert_near(reduce(x), x, 1e-6)
    seen = []
    for seed in range(13):
        result = reduce(own_and_mean(seed)[0] ** 5)
        seen.append(reduce.scaling("pre_scale").item())
    assert_near(torch.tensor(seen[::2]), torch.tensor([0.25, 0.354, 0.5, 0.707, 1, 1, 1]), 0.002)
    assert len(result.unique()) <= 255  # the sum is FP8 under one scale


@slow_on_strict
@expand(
    [(fully_shard, True), (DDP, torch.int8)],
    slow=[(fully_shard, torch.int8), (DDP, True), (hybrid, True), (hybrid, torch.int8)],
)
@on_ranks(4)
def test_error_feedback_loses_nothing_over_time(wrap, residual):
    own, mean = own_and_mean()
    for nodes, within in (None, False), ([0, 0, 1, 1], False), ([0, 0, 0, 1], True):
        with topology(nodes, compress_intra_node=within):
            reduce = Reducer(wrap, grad_format=INT4, error_feedback=residual)
            results = [reduce(own) for _ in range(16)]
        assert error(results[0], mean) > 0.04
        assert error(sum(results) / 16, mean) < error(results[0], mean) / 10


@parameterized.expand([(w, r) for w in (fully_shard, DDP) for r in (True, torch.int8)])
@on_ranks(4)
def test_with_two_levels_a_node_shares_out_its_residual(wrap, residual):
    own, _ = own_and_mean()
    with topology([0, 0, 1, 1]):
        first, second = (Reducer(wrap, grad_format=INT4, error_feedback=residual) for _ in range(2))
        first(own)
        state = first.state.state_dict()
        ((_, _, (_, (_, stored, _))),) = state["residuals"][f"rank{dist.get_rank()}"]
        assert stored.nbytes == own.numel() / 2 * (4 if residual is True else 1 + 4 / 128)
        second.state.load_state_dict(state)
        assert_equal(second(own), first(own))
    second.state.load_state_dict(state)
    with pytest.warns(UserWarning, match="start from zero"):
        second(own)


@parameterized.expand(each(fully_shard, DDP))
@on_ranks(4)
def test_a_whole_residual_of_format_1_is_used_on_two_levels(wrap):
    own, mean = own_and_mean()
    flat, nested = (Reducer(wrap, grad_format=INT4, error_feedback=True) for _ in range(2))
    first = flat(own)
    nested.state.load_state_dict(flat.state.state_dict() | {"version": 1})
    with topology([0, 0, 1, 1]):
        total = first + sum(nested(own * 0) for _ in range(3))
    assert error(total, mean) < error(first, mean) / 20


@parameterized.expand([(w, n) for w in (fully_shard, DDP) for n in (True, False)])
@slow_on_strict
@on_ranks(2)
def test_a_discarded_gradient_leaves_nothing_behind(wrap, set_to_none):
    own, _ = own_and_mean()
    reduce, fresh = (Reducer(wrap, grad_format=INT4, error_feedback=True) for _ in range(2))
    reduce(own * 0)
    reduce.model(own * 1000).backward()
    reduce.optimizer.zero_grad(set_to_none)
    reduce.model.load_state_dict(fresh.model.state_dict())
    reduce.model(own).backward()
    assert_equal(full(reduce.weight.grad), fresh(own))


@on_ranks(2)
def test_residuals_pass_between_micro_batches_and_steps_by_hand():
    own, mean = own_and_mean()
    reduce = Reducer(fully_shard, grad_format=INT4, error_feedback=True)
    once = error(reduce(own), mean)
    assert error(reduce(*[own] * 8) / 8, mean) < once / 4
    reduce, total = Reducer(fully_shard, grad_format=INT4, error_feedback=True), 0
    for _ in range(8):
        reduce.optimizer.zero_grad()
        reduce.model(own).backward()
        with torch.no_grad():
            total += full(reduce.weight.sub_(reduce.weight.grad).grad)
    assert error(total / 8, mean) < once / 4
    with pytest.warns(UserWarning, match="no step in 32"):
        for _ in range(35):
            reduce.optimizer.zero_grad()
            reduce.model(own).backward()


@on_ranks(4)
def test_another_mesh_resets_the_residuals():
    def one_by_four(model):
        return fully_shard(model, mesh=init_device_mesh(DEVICE, (1, 4), mesh_dim_names=("a", "b")))

    own, _ = own_and_mean()
    square, flat, fresh = (
        Reducer(wrap, grad_format=INT4, error_feedback=True)
        for wrap in (hybrid, one_by_four, one_by_four)
    )
    square(own)
    with pytest.warns(UserWarning, match="start from zero"):
        flat.state.load_state_dict(square.state.state_dict())
    assert_equal(flat(own), fresh(own))


@on_ranks(2)
def test_the_size_of_a_residual():
    for residual, bytes_each in (True, 4), (torch.int8, 1 + 4 / 128):
        reduce = Reducer(fully_shard, error_feedback=residual)
        reduce(own_and_mean()[0])
        ((_, _, (_, (_, stored))),) = reduce.state.state_dict()["residuals"][
            f"rank{dist.get_rank()}"
        ]
        assert stored.nbytes == 64 * 256 * bytes_each


@parameterized.expand(each(fully_shard, DDP))
@on_ranks(2)
def test_a_non_finite_step_leaves_the_residual_clean(wrap):
    own, _ = own_and_mean()
    reduce = Reducer(wrap, grad_format=INT4, error_feedback=True)
    first, bad = reduce(own), own * 1e20
    bad[0, 0] = torch.nan if dist.get_rank() else 0
    assert not reduce(bad, skip=True).isfinite().all()
    assert_equal(reduce(own), first)


@parameterized.expand(each(None, DelayedScaling()))
@on_ranks(2)
def test_a_change_of_loss_scale(scaling):
    steady, changing = (
        Reducer(DDP, grad_format=INT4, error_feedback=True, grad_scaling=scaling) for _ in range(2)
    )
    for seed, scale in enumerate([1024.0, 1024.0, 2.0, 4096.0]):
        own, _ = own_and_mean(seed)
        changing.state.set_loss_scale(scale)
        assert_equal(changing(own * scale) / scale, steady(own))


@parameterized.expand(each(fully_shard, DDP))
@on_ranks(2)
def test_tracking_saturation_and_underflow(wrap):
    reduce, x = Reducer(wrap, grad_scaling=DelayedScaling()), torch.ones(64, 256)
    reduce(x)
    x[:, :64], x[:, 64:96] = 2, 1e-9
    with track(error=True) as traffic:
        reduce(x)
    (found,) = traffic.errors
    assert found._replace(snr_db=0) == ("weight", "gradient", 0, 0.25, 0.125)
    assert found.snr_db == pytest.approx(10 * math.log10((64 * 4 + 160) / 64))
    assert reduce.scaling("saturated") == x.numel() / 4  # measuring counted none twice


@on_ranks(2)
def test_tracking_finds_the_layer_that_suffers():
    model, name = Llama(64, 2), "layers.1.attention.wv.weight"
    quantize_(model, Float8CommConfig())
    quantize_(model, FqnToConfig({name: Float8CommConfig(weight_format=INT4)}))
    with track(error=True) as traffic, track() as bytes_only:
        step(shard(model))
    worst, *rest = traffic.errors
    assert worst[:2] == (name, "weight") and worst.snr_db < 25 < min(e.snr_db for e in rest)
    assert {e.name for e in rest if e.kind == "gradient"} == set(model.state_dict())
    assert name in str(traffic) and not bytes_only.errors


def with_hook(model, config):
    model = DDP(model, bucket_cap_mb=0.02)
    model.register_comm_hook(DDPHookState(config=config), ddp_hook)
    return model


WAYS = {
    "fsdp": lambda model, config: shard(twins(model, config)[1]),
    "ddp": lambda model, config: DDP(twins(model, config)[1], bucket_cap_mb=0.02),
    "hook": with_hook,
}


def trainee(way, config):
    torch.manual_seed(0)
    model = WAYS[way](Llama(32, 1), config)
    return model, torch.optim.SGD(model.parameters(), 0.5)


@slow_on_strict
@expand(
    [("fsdp", EVERYTHING), ("ddp", EVERYTHING)],
    slow=[
        ("hook", EVERYTHING),
        ("fsdp", Float8CommConfig()),
        ("fsdp", Float8CommConfig(grad_scaling=DelayedScaling(), error_feedback=torch.int8)),
    ],
)
@on_ranks(2)
def test_a_resumed_run_equals_an_unbroken_one(way, config):
    def train(model, optimizer, steps):
        for number in steps:
            step(model, optimizer, tokens(10 * number + dist.get_rank()))
        return [full(parameter) for parameter in model.parameters()]

    expected = train(*trainee(way, config), range(5))
    first, second = trainee(way, config), trainee(way, config)
    train(*first, range(3))
    with shared_directory() as path:
        dcp.save({"model": first[0].state_dict(), "comm": CommState(first[0])}, checkpoint_id=path)
        dcp.load(
            {"model": second[0].state_dict(), "comm": CommState(second[0])}, checkpoint_id=path
        )
    assert_equal(train(*second, range(3, 5)), expected)


@slow_on_strict
def test_another_world_size_resets_the_residuals(tmp_path):
    save_on_two_ranks(tmp_path)
    load_on_other_worlds(tmp_path)


@on_ranks(2)
def save_on_two_ranks(path):
    model, optimizer = trainee("fsdp", EVERYTHING)
    step(model, optimizer)
    dcp.save({"comm": CommState(model)}, checkpoint_id=path / "state")
    if dist.get_rank() == 0:
        torch.save(CommState(model).state_dict()["scaling"], path / "scaling")


@on_ranks(1, 3)
def load_on_other_worlds(path):
    model, optimizer = trainee("fsdp", EVERYTHING)
    with pytest.warns(UserWarning, match="start from zero"):
        dcp.load({"comm": CommState(model)}, checkpoint_id=path / "state")
    state = CommState(model).state_dict()
    assert_equal(state["scaling"], torch.load(path / "scaling", torch.get_default_device()))
    assert "layers.0.attention.wq.weight" in state["scaling"]["weights"]
    assert step(model, optimizer).isfinite()


@on_ranks(2)
def test_state_that_does_not_fit_is_refused():
    state = CommState(trainee("fsdp", EVERYTHING)[0])
    other = CommState(trainee("fsdp", Float8CommConfig(weight_scaling=DelayedScaling()))[0])
    with pytest.raises(ValueError, match="does not fit"):
        state.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="upgrade"):
        state.load_state_dict(state.state_dict() | {"version": 99})
    with pytest.raises(ValueError, match="already under PyTorch's fully_shard"):
        CommState(Probe())
    for wrong in {}, None, {"version": 2}, {"comm": state.state_dict()}:
        with pytest.raises(ValueError, match="not a CommState's state"):
            state.load_state_dict(wrong)
    del next(iter((saved := state.state_dict())["counts"]["shard"].values()))["passes"]
    with pytest.raises(ValueError, match="has no 'passes'"):
        state.load_state_dict(saved)
    dist.broadcast_object_list(first := [state.state_dict()])
    with pytest.warns(match="saved by another rank alone") if dist.get_rank() else nullcontext():
        state.load_state_dict(first[0])


def test_add_to_fp8():
    x, grad = randn(100, 90, seed=0), randn(100, 90, seed=1) * 50
    total = Float8CommTensor.from_hp(x, WireFormat(granularity=PerTensor()))
    address, expected = total.qdata.data_ptr(), total.dequantize() + grad
    add_to_fp8(total, grad, pre_scale=0.25)
    assert total.qdata.data_ptr() == address and total.qdata.float().abs().max() == 448 / 4
    assert_near(total.dequantize(), expected, 0.03)
    assert_between(total.scale.item() * 112 / expected.abs().max().item(), 0.9999, 1.0001)
    with pytest.raises(TypeError, match="PerTensor"):
        add_to_fp8(Float8CommTensor.from_hp(x), grad)
    add_to_fp8(total, grad.index_fill(0, torch.tensor(99), torch.inf))
    assert not total.dequantize().isfinite().any()


@slow_on_strict
def test_configs():
    for config in EVERYTHING, Float8CommConfig(error_feedback=torch.int8, seed=3):
        assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config
        assert copy.deepcopy(config) == config
    delayed = DelayedScaling()
    for call, message in [
        (lambda: DelayedScaling(history_len=0), "history_len=0"),
        (lambda: DelayedScaling(algo="mean"), "'mean'"),
        (lambda: DelayedScaling(margin=200), "margin=200"),
        (lambda: Float8CommConfig(weight_scaling=DelayedScaling(margin=20)), "at most 14"),
        (lambda: AutoScaling(ratio=2), "ratio=2"),
        (lambda: Float8CommConfig(weight_scaling=AutoScaling()), "DelayedScaling"),
        (lambda: Float8CommConfig(weight_scaling=delayed, granularity=PerRow()), "PerTensor"),
        (
            lambda: Float8CommConfig(
                grad_scaling=delayed, grad_format=WireFormat(None, PerGroup(8))
            ),
            "one scale",
        ),
        (lambda: Float8CommConfig(error_feedback=True, grad_format=None), "grad_format"),
        (lambda: Float8CommConfig(error_feedback="yes"), "'yes'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
