"""``WireFormat(torch.bfloat16)``, and the "16bit" recipe."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, assert_same_on_all_ranks, measured, on_ranks, topology
from support import assert_between, assert_equal, assert_near, each, randn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from training import BF16, assert_same_gradients, full, our_warnings, shard, step, twins

import float8comm.distributed as dist8
from float8comm import DelayedScaling, Float8CommConfig, PerRow, WireFormat, quantize_, track
from float8comm.format import by_tokens, describe, format_named, name_of

pytestmark = pytest.mark.route(part="data-parallel")

HALVED = WireFormat(torch.bfloat16)
FP32_SUMS = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)


def every_collective(own, format):
    """The results of three ranks that each have three rows."""
    rank, options, results = dist.get_rank(), {"format": format}, {}

    def out(name, *shape):
        return results.setdefault(name, own.new_empty(shape) if shape else own.clone())

    dist8.all_gather_into_tensor(out("gathered", 9, own.size(1)), own, **options)
    dist8.all_to_all_single(out("exchanged"), own, **options)
    sent, received = [2, 0, 1], [[2, 0, 1][rank]] * 3
    dist8.all_to_all_single(
        out("uneven", sum(received), own.size(1)), own, received, sent, **options
    )
    dist8.broadcast(out("spread"), 1, **options)
    sending = dist8.P2POp(dist8.isend, own, (rank + 1) % 3)
    receiving = dist8.P2POp(dist8.irecv, out("received"), (rank - 1) % 3)
    for work in dist8.batch_isend_irecv([sending, receiving], **options):
        work.wait()
    dist8.reduce_scatter_tensor(out("part of the sum", 1, own.size(1)), own, **options)
    dist8.all_reduce(out("sum"), **options)
    return results


@parameterized.expand([(333, 0.56), (100_001, 0.501)])  # a small all-reduce takes one step
@on_ranks(3)
def test_fp32_travels_as_bf16_and_is_summed_in_fp32(width, share):
    own = randn(3, width, seed=dist.get_rank())
    with track() as traffic:
        results = every_collective(own, HALVED)
    assert_between(traffic.bytes_sent / traffic.bytes_uncompressed, 0.5, share)
    for name, expected in every_collective(own.bfloat16().float(), None).items():
        if "sum" in name:
            assert_near(results[name], expected, 0.0025)
        else:
            assert_equal(results[name], expected)
    assert_same_on_all_ranks(results["sum"])
    with topology([0, 0, 1]):
        dist8.all_reduce(in_two_levels := own.clone(), format=HALVED)
    assert_near(in_two_levels, results["sum"], 0.004)
    # Sums in bf16 would lose both of the small terms.
    terms = torch.full((3, width), [1.0, 2**-9, 2**-9][dist.get_rank()])
    assert (every_collective(terms, HALVED)["part of the sum"] == 1 + 2**-8).all()


@parameterized.expand(each(torch.bfloat16, torch.float16))
@on_ranks(3)
def test_16_bit_values_keep_the_bits_and_bytes_of_stock(dtype):
    own = randn(3, 4096, seed=dist.get_rank(), dtype=dtype)
    with track() as traffic:
        results = every_collective(own, HALVED)
        with dist8.compress_collectives(dist.group.WORLD, format=HALVED, min_bytes=0):
            dist.all_reduce(intercepted := own.clone())
    assert traffic.bytes_sent == traffic.bytes_uncompressed > 0
    for name, expected in every_collective(own, None).items():
        assert_equal(results[name], expected)
    assert_equal(intercepted, results["sum"])


@on_ranks(2)
def test_a_batch_may_mix_widths():
    rank = dist.get_rank()
    wide, narrow = randn(500, seed=rank), randn(500, seed=rank, dtype=torch.float16)
    outs = torch.empty_like(wide), torch.empty_like(narrow)
    ops = [dist8.P2POp(dist8.isend, x, 1 - rank) for x in (wide, narrow)]
    ops += [dist8.P2POp(dist8.irecv, x, 1 - rank) for x in outs]
    with track() as traffic:
        for work in dist8.batch_isend_irecv(ops, format=HALVED):
            work.wait()
    assert (traffic.bytes_sent, traffic.bytes_uncompressed) == (2008, 3000)
    assert_equal(outs[0], randn(500, seed=1 - rank).bfloat16().float())
    assert_equal(outs[1], randn(500, seed=1 - rank, dtype=torch.float16))


def share_and_gradients(wrap, size):
    """Checks a first step's gradients, and returns a later step's share of NCCL's bytes."""
    plain, ours = map(wrap, twins(Llama(size, 2), "16bit"))
    step(plain), step(ours)
    assert_same_gradients(ours, plain, 0.003)
    optimizer = torch.optim.AdamW(ours.parameters(), lr=2e-5)
    for _ in range(3):
        step(ours, optimizer)
    with measured() as sent:
        step(ours, optimizer)
    return sent.wire / sent.traffic.bytes_uncompressed


@on_ranks(2)
def test_a_step_with_fp32_reductions():
    check_a_step_with_fp32_reductions()


@pytest.mark.slow
@on_ranks(3, 4, 8)
def test_a_step_with_fp32_reductions_on_more_ranks():
    check_a_step_with_fp32_reductions()


def check_a_step_with_fp32_reductions():
    with topology(range(dist.get_world_size())):
        fsdp = share_and_gradients(lambda model: shard(model, mp_policy=FP32_SUMS), 256)
        ddp = share_and_gradients(DDP, 256)
    assert_between(fsdp, 0.25, 0.28)
    assert_between(ddp, 0.5, 0.51)


@on_ranks(2, 3)
def test_bf16_reductions_have_the_bits_of_stock():
    for wrap, dtype in (lambda m: shard(m, mp_policy=BF16), torch.float32), (DDP, torch.bfloat16):
        models = [*map(wrap, twins(Llama(64, 2).to(dtype), "16bit"))]
        with topology(range(dist.get_world_size())), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for model in models:
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                step(model, optimizer), step(model, optimizer)
        for expected, found in zip(*(model.parameters() for model in models), strict=True):
            assert_equal(full(found), full(expected))
        assert sum("nothing to compress" in str(w.message) for w in caught) == (wrap is DDP)


@on_ranks(4)
def test_it_does_not_ask_for_rounded_activations():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    for recipe, is_sharded in ("16bit", True), ("16bit", False), ("4bit", True):
        model = parallelize_module(nn.Linear(128, 128), mesh["tp"], RowwiseParallel())
        quantize_(fully_shard(model, mesh=mesh["dp"]) if is_sharded else model, recipe)
        with our_warnings() as found:
            model(torch.ones(4, 64)).sum().backward()
        assert len(found) == (recipe == "4bit" or not is_sharded), (recipe, found)


@on_ranks(2)
def test_it_takes_weights_and_error_feedback():
    config = Float8CommConfig(weight_format=HALVED, grad_format=HALVED, error_feedback=True)
    plain, ours = twins(Llama(64, 1).bfloat16().float(), config)
    step(plain := shard(copy.deepcopy(plain)))
    with track() as traffic:
        step(shard(ours))
    assert_same_gradients(ours, plain, 0.003)
    assert_between(traffic.bytes_sent / traffic.bytes_uncompressed, 0.5, 0.62)


def test_it_has_a_name_and_no_options():
    assert describe(HALVED) == "bfloat16" and format_named(by_tokens(name_of(HALVED))) == HALVED
    for make in (
        lambda: WireFormat(torch.bfloat16, PerRow()),
        lambda: WireFormat(torch.bfloat16, rotate=True),
        lambda: WireFormat(torch.bfloat16, rounding="stochastic"),
        lambda: Float8CommConfig(grad_format=HALVED, grad_scaling=DelayedScaling()),
    ):
        with pytest.raises(ValueError, match="bfloat16 has no scales"):
            make()
