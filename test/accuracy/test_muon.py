"""Muon: what its own step sends, and whether the benchmark's one process rounds as ranks do."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace

import muon
import pytest
import torch
import trainer
from adam_error import Muon
from llama import Llama
from ranks import measured, on_ranks
from support import assert_between, error, expand, randn
from training import shard, tokens

from float8comm import Float8CommConfig, WireFormat, quantize_
from float8comm.distributed import compress_collectives

pytestmark = pytest.mark.off_route


def stepped(gradients, context):
    optimizer = muon.sharded_muon(gradients)
    with measured() as sent, context:
        optimizer.step()
    return muon.weights_of(optimizer), sent.wire


def check_step(least, most):
    gradients = muon.block_gradients()
    exact, stock_bytes = stepped(gradients, nullcontext())
    (ours, sent), (control, _) = (
        stepped(gradients, compress_collectives(None, format=format, min_bytes=0))
        for format in (muon.ROTATED, WireFormat())
    )
    assert_between(sent / stock_bytes, least, most)
    assert error(ours, exact) <= 0.075 < error(control, exact)


@on_ranks(2)
def test_its_step_sends_half_in_rotated_int8():
    check_step(0.5, 0.55)


@pytest.mark.slow
@on_ranks(4)
def test_its_step_saves_less_where_a_shard_has_under_64_rows():
    check_step(0.6, 0.68)


@expand([("fp8",)], slow=[("accurate",), ("4bit",)])
@on_ranks(2)
def test_the_benchmark_rounds_as_fsdp2_does(recipe):
    config, batch = Float8CommConfig.from_recipe_name(recipe), tokens(0)
    torch.manual_seed(0)
    rounded = Llama(64, 1)
    own, real = deepcopy(rounded), deepcopy(rounded)
    quantize_(real, config)
    trainer.run_of(shard(real), 0).loss(batch, batch)
    both = batch.repeat(2, 1)
    muon.simulated(rounded, config).loss(both, both)
    muon.simulated(own, replace(config, grad_format=None)).loss(both, both)
    # On two ranks, half of FSDP2's sum is the rank's own term, which is exact.
    for found, peers, kept in zip(*(m.parameters() for m in (real, rounded, own)), strict=True):
        assert error(found.grad.full_tensor(), (peers.grad + kept.grad) / 2) < 1e-3


def test_the_benchmarks_muon_steps_as_pytorchs_does():
    found, expected = torch.zeros(2, 96, 64)
    found.grad = expected.grad = randn(96, 64, seed=0)
    Muon([found]).step(), torch.optim.Muon([expected]).step()
    assert error(found, expected) < 0.02
