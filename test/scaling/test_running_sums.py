"""DDP that reduces after every micro-batch."""

import copy
import pickle
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_on_all_ranks, measured, on_ranks, slow_on_strict, topology
from support import assert_equal, each, error, expand, randn
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from float8comm import Float8CommConfig, quantize_
from float8comm.distributed.data_parallel import ddp

pytestmark = [pytest.mark.route(part="data-parallel"), pytest.mark.same_on_any_route]


class Probe(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 32, bias=False)

    def forward(self, x):
        return (self.layer.weight * x).sum()


def probe(recipe="4bit", error_feedback=False, **options):
    model = Probe()
    if recipe:
        config = Float8CommConfig.from_recipe_name(recipe)
        quantize_(model, replace(config, error_feedback=error_feedback))
    return DDP(model, **options)


def gradient(seed):
    """Has a part that all micro-batches share, as real gradients do."""
    return 0.3 * randn(32, 256, seed=0) + randn(32, 256, seed=1 + 100 * seed + dist.get_rank())


def add(model, seeds):
    for seed in seeds:
        model(gradient(seed)).backward()
    return model.module.layer.weight.grad


def errors_of(loop, **options):
    """Returns the error after one reduction and after the loop, against stock DDP."""
    ours, stock = probe(**options), probe(None)
    once = error(add(ours, [0]), add(stock, [0]))
    for model in ours, stock:
        model.zero_grad()
        loop(model)
    assert_same_on_all_ranks(add(ours, []))
    return once, error(add(ours, []), add(stock, []))


@expand(
    [("fp8", False, {"static_graph": True}), ("4bit", True, {"gradient_as_bucket_view": True})],
    slow=[(r, e, {}) for r in ("fp8", "accurate", "4bit") for e in (False, True, torch.int8)],
)
@slow_on_strict
@on_ranks(2, 4)
def test_many_micro_batches_have_the_error_of_one(recipe, error_feedback, options):
    count = 16 if options else 128
    for nodes in [[0, 0]] if dist.get_world_size() == 2 else [[0] * 4, [0, 0, 1, 1]]:
        with topology(nodes):
            once, many = errors_of(
                lambda model: add(model, range(count)),
                **{"recipe": recipe, "error_feedback": error_feedback} | options,
            )
        print(f"{recipe}, {error_feedback}, {nodes}: {once:.2%} once, {many:.2%} after {count}")
        assert 0.3 * once < many < 2 * once


@expand([(torch.bfloat16, 0.023)], slow=[(torch.float16, 0.02)])
@on_ranks(2)
def test_a_sum_in_16_bits(dtype, limit):
    """One reduction is 1.8% off, and bf16's own additions give the rest."""
    quantize_(model := Probe().to(dtype), "fp8")
    model, terms = DDP(model), [gradient(seed).to(dtype) for seed in range(64)]
    for term in terms:
        model(term).backward()
    dist.all_reduce(exact := torch.stack(terms).float().sum(0) / 2)
    assert 0.01 < error(add(model, []).float(), exact) < limit


class Probes(nn.ModuleList):
    def forward(self, x, used=(0, 1, 2)):
        return sum(self[index](x) for index in used)


@on_ranks(2)
def test_each_gradient_of_a_bucket_keeps_its_own_share():
    stock = Probes(Probe() for _ in range(3))
    quantize_(ours := copy.deepcopy(stock), "4bit")
    for model in [DDP(twin, find_unused_parameters=True) for twin in (ours, stock)]:
        for seed in range(32):
            model(gradient(seed)).backward()
        _, shrunk, unused = (parameter.grad for parameter in model.parameters())
        shrunk.mul_(1e-3), unused.zero_()
        model(gradient(32), used=(0, 1, 2) if dist.get_rank() else (0, 1)).backward()
    for found, exact in zip(ours.parameters(), stock.parameters(), strict=True):
        assert error(found.grad, exact.grad) < 0.12


@on_ranks(2)
def test_a_residual_takes_the_memory_of_its_gradient():
    model = Probes(Probe() for _ in range(3)).bfloat16()
    quantize_(model, "fp8")
    quantize_(model[0], Float8CommConfig(error_feedback=True))
    model, optimizer = DDP(model), torch.optim.SGD(model.parameters(), 0.1)

    def gradients_kept():
        (state,) = ddp.compression_states(model)
        memory = {stored.values.untyped_storage() for stored in state._residuals._stored.values()}
        return sum(map(len, memory)) / gradient(0).bfloat16().nbytes

    for seed in range(3):
        model(gradient(seed).bfloat16()).backward()
    assert gradients_kept() == 3
    optimizer.step()
    assert gradients_kept() == 1


def clipping(model):
    for seed in range(16):
        add(model, [seed]).data.mul_(1e-3 if seed == 8 else 1)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0 if seed == 14 else 1e9)


def partly_unsynced(model):
    for seed in range(32):
        with model.no_sync() if seed % 2 == 0 else nullcontext():
            add(model, [seed])


def changed_on_one_rank(model):
    for seed in range(16):
        add(model, [seed]).data.mul_(0 if dist.get_rank() == 0 and seed == 10 else 1)


def joined(model):
    with model.join():
        add(model, range(16 + 2 * dist.get_rank()))
    dist.broadcast(add(model, []), 1)  # a rank that has joined keeps its last gradient


@expand(each(clipping, changed_on_one_rank, joined), slow=each(partly_unsynced))
@on_ranks(2)
def test_a_sum_that_changes_between_micro_batches(loop):
    once, many = errors_of(loop)
    assert many < 2 * once


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("error_feedback", [False, True])
def test_a_discarded_sum_leaves_no_trace(is_view, error_feedback):
    _discarding({"gradient_as_bucket_view": is_view, "error_feedback": error_feedback})


@on_ranks(2)
def _discarding(options):
    model, expected = probe(**options), add(probe(**options), [9])
    for discard in [
        model.zero_grad,
        lambda: model.zero_grad(set_to_none=False),
        lambda: add(model, []).data.zero_(),
    ]:
        for is_after_forward, last in (False, 1), (True, 1), (False, torch.inf):
            add(model, range(3))
            model(gradient(3) * last).backward()  # as in a step that a loss scaler skips
            is_after_forward or discard()
            loss = model(gradient(9))
            is_after_forward and discard()
            loss.backward()
            assert_equal(add(model, []), expected)


@on_ranks(2)
def test_a_loop_with_one_reduction_a_step_keeps_nothing():
    for set_to_none, is_fused in (True, True), (False, False), (False, True):
        model = probe(gradient_as_bucket_view=not is_fused)
        optimizer = torch.optim.Adam(model.parameters(), fused=is_fused)
        for step in range(4):
            with model.no_sync():
                add(model, [step])
            add(model, [step])
            (state,) = ddp.compression_states(model)
            assert step < 2 or state._residuals is None or not state._residuals._stored
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        if set_to_none:
            assert state._residuals is state.updater is None and not state.running_sums._hooked


@on_ranks(2)
def test_it_sends_no_more_and_a_step_frees_it():
    model = probe("fp8")
    optimizer, sent = torch.optim.SGD(model.parameters(), 0.1), []
    for seed in range(5):
        with measured() as traffic:
            add(model, [seed])
        sent.append(traffic.wire)
    (state,) = ddp.compression_states(model)
    assert max(sent[2:]) < 0.3 * gradient(0).nbytes and state._residuals._stored
    pickle.dumps(model.module)
    optimizer.step()
    assert not state._residuals._stored
