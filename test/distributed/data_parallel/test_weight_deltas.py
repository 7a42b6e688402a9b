import copy

import pytest
import torch
import torch.distributed as dist
import wiretap
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, assert_same_on_all_ranks, measured, on_ranks, slow_on_strict, topology
from support import assert_between, assert_equal, assert_near, each, error, randn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from training import BF16, assert_same_gradients, full, shard, step, tokens, twins

from float8comm import (
    CommState,
    DelayedScaling,
    Float8CommConfig,
    PerBlock,
    PerTensor,
    WireFormat,
    disabled,
    quantize_,
    track,
)
from float8comm.distributed.data_parallel import fsdp

FOUR_BITS = Float8CommConfig.from_recipe_name("4bit")
LAYOUTS = each([0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 0])


class Probe(nn.Module):
    """Keeps the weights that its forward and its backward saw."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(301, 200, seed=0))
        self.frozen = nn.Parameter(randn(7, 33, seed=1), requires_grad=False)
        self.bias = nn.Parameter(randn(3, seed=2))

    def forward(self, x):
        self.seen = self.flat()
        y = self.weight.sum() * x + self.bias.sum()
        if y.requires_grad:
            y.register_hook(lambda _: setattr(self, "seen_in_backward", self.flat()))
        return y * 1

    def flat(self):
        return torch.cat([full(p).detach().flatten() for p in self.parameters()])


def probe(config=FOUR_BITS, **options):
    quantize_(model := Probe(), config)
    return fully_shard(model, **{"reshard_after_forward": True} | options)


def run(model):
    """Returns the bytes that the gathers sent."""
    with track() as traffic:
        model(torch.ones(())).backward()
    return traffic.operations["fsdp all_gather"].bytes_sent


def nudge(model, seed, size=0.01):
    local = model.weight.data.to_local()  # which no version counter sees
    local += size * randn(*local.shape, seed=seed)


@parameterized.expand(LAYOUTS)
@slow_on_strict
@on_ranks(4)
def test_the_copy_follows_the_masters(nodes):
    with topology(nodes):
        model = probe()
        run(model)
        assert_equal(model.seen, model.flat())
        for seed in range(5):
            nudge(model, seed)
            run(model)
            assert_between(error(model.seen, model.flat()), 0.0005, 0.0015)
            assert_equal(model.seen_in_backward, model.seen)
            assert_same_on_all_ranks(model.seen)
        for _ in range(3):
            run(model)
        assert_near(model.seen, model.flat(), 1e-5)
    nudge(model, 9)
    run(model)  # on other nodes, perhaps
    assert_near(model.seen, model.flat(), 0.0015)


@parameterized.expand(
    each(
        Float8CommConfig(weight_deltas=True),
        Float8CommConfig(weight_deltas=True, granularity=PerTensor()),
        Float8CommConfig(weight_deltas=True, granularity=PerBlock([16, 128])),
        Float8CommConfig(weight_deltas=True, weight_format=WireFormat(rounding="stochastic")),
    )
)
@on_ranks(4)
def test_any_format_and_replicas(config):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    for options in {"mesh": mesh, "mp_policy": BF16}, {"reshard_after_forward": 2}:
        model = probe(config, **options)
        for seed in range(3):
            nudge(model, seed)
            run(model)
        assert_between(error(model.seen, model.flat()), 1e-5, 0.003)
        assert_equal(model.seen_in_backward, model.seen)
        assert_same_on_all_ranks(model.seen)


@on_ranks(2)
def test_bytes_of_a_step():
    plain, ours = (shard(m, mp_policy=BF16) for m in twins(Llama(128, 1), FOUR_BITS))
    assert_equal(step(ours), step(plain))
    assert_same_gradients(ours, plain, 0.15)
    with measured() as sent:
        step(ours)
    one_way = sum(parameter.numel() for parameter in ours.parameters())  # half of them, in bf16
    assert_between(sent.wire / one_way, 0.53, 0.58)
    assert sent.traffic.bytes_sent < 0.2 * sent.traffic.bytes_uncompressed


@on_ranks(4)
def test_what_leaves_a_node_and_what_a_rank_keeps():
    with topology([0, 0, 1, 1]):
        model = probe(Float8CommConfig(**vars(FOUR_BITS) | {"grad_format": None}))
        model.set_requires_gradient_sync(False)
        leaving = []
        for _ in range(3):
            with wiretap.recording() as calls:
                loss = model(torch.ones(()))
                if leaving:
                    loss.backward()
            sent = wiretap.bytes_by_destination(calls)
            leaving.append(sum(n for to, n in sent.items() if to // 2 != dist.get_rank() // 2))
    shard_bytes = 4 * (76 * 200 + 2 * 33 + 1)
    assert_between(leaving[0] / shard_bytes, 1, 1.01)
    assert_between(leaving[1] / shard_bytes, 0.13, 0.145)  # with its backward
    assert leaving[2] < 200  # a further micro-batch; on gloo, ranks compare their calls
    (group,) = fsdp.groups_under(model)
    ((stages, _),) = group.all_gather._plans.values()
    assert stages[0].copy.rows.nbytes == 4 * shard_bytes // 2


@on_ranks(2)
def test_no_stale_copy():
    model = probe()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    exact = run(model)
    optimizer.step()
    assert run(model) < 0.14 * exact
    assert_near(model.seen, model.flat(), 0.002)

    model.set_requires_gradient_sync(False)
    run(model)
    assert run(model) == 0
    optimizer.step()  # on the gradients from before, and with no version counted
    assert run(model) > 0
    with torch.no_grad():
        model.weight.mul_(1.01)
    model.set_requires_gradient_sync(True)
    assert run(model) > 0
    assert_near(model.seen, model.flat(), 0.002)

    with disabled():
        nudge(model, 0)
        run(model)
        assert_equal(model.seen, model.flat())
    run(model)
    assert_near(model.seen, model.flat(), 0.002)

    state, weights = CommState(model), copy.deepcopy(model.state_dict())
    for start_again in (
        state.resync,
        lambda: model.load_state_dict(weights),
        lambda: state.load_state_dict(state.state_dict()),
    ):
        nudge(model, 1, size=1)
        start_again()
        assert run(model) == exact
        assert_equal(model.seen, model.flat())


@on_ranks(2)
def test_a_micro_batch_that_gives_one_rank_no_gradient():
    class Expert(nn.Linear):
        is_used = True

        def forward(self, x):
            return super().forward(x) if self.is_used else 2 * x

    quantize_(model := nn.Sequential(nn.Linear(8, 8), Expert(8, 8)), FOUR_BITS)
    fully_shard(model[1]), fully_shard(model)
    sent = []
    for is_last in False, True:
        model[1].is_used = is_last or dist.get_rank() == 0
        model.set_requires_gradient_sync(is_last)
        with track() as traffic:
            model(torch.ones(8)).sum().backward()
        sent.append(traffic.operations["fsdp all_gather"].bytes_sent)
    assert sent[0] > 0 == sent[1]


@on_ranks(2)
def test_frozen_weights_cross_once_unless_they_change():
    model = probe()
    model.weight.requires_grad_(False)
    exact = run(model)
    assert run(model) <= 32
    assert_equal(model.seen, model.flat())
    with torch.no_grad():
        model.weight.mul_(1.01)
    assert 0.1 * exact < run(model) < 0.14 * exact
    assert_near(model.seen, model.flat(), 0.002)
    if DEVICE == "cpu":  # a GPU's assertion ends the process
        model = probe()
        run(model)
        model.frozen.data.to_local().add_(1)
        with pytest.raises(RuntimeError, match="resync"):
            run(model)


@parameterized.expand([(v, first) for v in (torch.nan, torch.inf) for first in (False, True)])
@slow_on_strict
@on_ranks(4)
def test_a_nan_is_visible_and_does_not_stay(value, is_first):
    with topology([0, 0, 1, 1]):
        model = probe()
        if not is_first:
            run(model)
        local = model.weight.data.to_local()
        before = local.clone()
        local[0, 0] = value if dist.get_rank() == 1 else local[0, 0]
        for _ in range(2):
            run(model)
            assert not model.seen[76 * 200].isfinite()
        local.copy_(before)
        run(model)
    assert_near(model.seen, model.flat(), 0.001 if is_first else 0)


@on_ranks(2)
def test_the_recipe_under_ddp_compresses_gradients():
    with track() as traffic:
        step(model := DDP(twins(Llama(64, 1), FOUR_BITS)[1]))
    assert traffic.bytes_sent < 0.14 * traffic.bytes_uncompressed
    used = model.module.embedding.weight.grad.any(1).nonzero().flatten().tolist()
    assert set(used) == {token for rank in range(2) for token in tokens(rank).flatten().tolist()}


def test_options_that_cannot_go_with_deltas():
    for option in (
        {"store_frozen": True},
        {"fp8_matmul": True},
        {"weight_scaling": DelayedScaling()},
    ):
        with pytest.raises(
            ValueError, match=f"{next(iter(option))} cannot work with weight_deltas"
        ):
            Float8CommConfig(weight_deltas=True, **option)
    with pytest.raises(ValueError, match="weight_format, which is None"):
        Float8CommConfig(weight_deltas=True, weight_format=None)
