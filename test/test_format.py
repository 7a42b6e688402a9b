"""Integer types, rotation and stochastic rounding, on every path."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from llama import Llama
from parameterized import parameterized
from ranks import assert_same_on_all_ranks, measured, on_ranks, topology
from support import assert_between, assert_equal, assert_near, each, error, expand, randn
from tensor_parallel import parallelize
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel as DDP
from training import full, shard, step, tokens, twins

import float8comm.distributed as dist8
from float8comm import Float8CommConfig, Float8CommTensor, PerGroup, PerRow, WireFormat, quantize_

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]

STOCHASTIC = WireFormat(rounding="stochastic")
# Each with its share of bf16's bytes and the error of one rounding.
FORMATS = [
    (WireFormat(torch.int8), 0.515, 0.007),
    (WireFormat(torch.int8, rotate=True), 0.515, 0.007),
    (WireFormat(torch.int4), 0.265, 0.125),
    (WireFormat(torch.int4, rotate=True, rounding="stochastic"), 0.265, 0.18),
    (STOCHASTIC, 0.515, 0.04),
]


@parameterized.expand(FORMATS)
@on_ranks(3)
def test_every_collective(format, share, limit):
    rank, options = dist.get_rank(), {"format": format}
    for numel in 333, 400_001:
        every = [randn(3, numel, seed=i, dtype=torch.bfloat16) for i in range(3)]
        own, total = every[rank], sum(x.float() for x in every)
        limit *= 1.2
        with measured() as sent:
            dist8.all_gather_into_tensor(out := own.new_empty(9, numel), own, **options)
            assert_near(out, torch.cat(every), limit)
            dist8.all_to_all_single(out := torch.empty_like(own), own, **options)
            assert_near(out, torch.stack([x[rank] for x in every]), limit)
            dist8.reduce_scatter_tensor(out := own.new_empty(numel), own, **options)
            assert_near(out, total[rank], limit)
            dist8.all_reduce(summed := own.clone(), **options)
            assert_near(summed, total, 1.42 * limit)
            dist8.broadcast(spread := own.clone(), 1, **options)
            assert_near(spread, every[1], limit)
            work = dist8.isend(own, (rank + 1) % 3, **options)
            dist8.recv(out := torch.empty_like(own), (rank - 1) % 3, **options)
            work.wait()
            assert_near(out, every[rank - 1], limit)
        assert_same_on_all_ranks(summed), assert_same_on_all_ranks(spread)
    assert_between(sent.wire / sent.traffic.bytes_uncompressed, share, share + 0.01)
    with topology([0, 0, 1]):
        dist8.all_reduce(summed := own.clone(), **options)
    assert_near(summed, total, 1.42 * limit)


@expand(FORMATS[3:4], slow=FORMATS[:3] + FORMATS[4:])
@on_ranks(2)
def test_every_kind_of_parallelism(format, share, limit):
    rank, model = dist.get_rank(), Llama(128, 2).bfloat16()
    config = Float8CommConfig(weight_format=format, grad_format=format)
    mesh, formats = (
        init_device_mesh("cpu", (2,)),
        {"gather_format": format, "reduce_format": format},
    )
    step(plain := copy.deepcopy(model), batch=tokens(0, (8, 64)))

    def pipelined(ours):
        options = {"format": format, "grad_format": format}
        stage = dist8.Float8CommPipelineStage(ours.stage(rank, 2), rank, 2, "cpu", **options)
        schedule = ScheduleGPipe(stage, 2, lambda y, target: F.cross_entropy(y.mT, target))
        batch = tokens(0, (8, 64))
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)
        return ours.layers[rank]

    def stepped(ours):
        step(ours, batch=tokens(0, (8, 64)))
        return getattr(ours, "module", ours).layers[rank]

    for run in (
        lambda: stepped(shard(twins(model, config)[1])),
        lambda: stepped(DDP(twins(model, config)[1])),
        lambda: stepped(parallelize(copy.deepcopy(model), mesh, True, **formats)),
        lambda: pipelined(copy.deepcopy(model)),
    ):
        with measured() as sent:
            layer = run()
        ratio = sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed
        assert_between(ratio, share, share + 0.06)  # embeddings are gathered as they are
        for parameter, expected in zip(
            layer.parameters(), plain.layers[rank].parameters(), strict=True
        ):
            assert parameter.grad.isfinite().all() and parameter.shape == expected.shape
        weight = layer.attention.wo.weight
        found = weight.grad.to_local() if hasattr(weight, "to_local") else weight.grad
        expected = plain.layers[rank].attention.wo.weight.grad
        if found.shape != expected.shape:
            expected = expected.chunk(2, weight.placements[0].dim)[rank]
        assert_near(found, expected, 0.02 + 3 * limit)


@on_ranks(2)
def test_noise_differs_by_call_and_rank_and_leaves_the_users_stream_alone():
    x, before, draws = randn(1000, seed=0), torch.get_rng_state(), []
    for _ in range(2):
        dist8.all_gather_into_tensor(out := torch.empty(2, 1000), x, format=STOCHASTIC)
        draws.extend(out)
    assert len({tuple(draw.tolist()) for draw in draws}) == 4
    assert_equal(torch.get_rng_state(), before)


@expand(each(DDP), slow=each(shard))
@on_ranks(2)
def test_stochastic_gradients_are_unbiased_and_repeat_from_a_seed(wrap):
    base, format = Llama(32, 1), WireFormat(torch.int4, rounding="stochastic")
    step(plain := wrap(copy.deepcopy(base)))
    exact = full(next(plain.parameters()).grad)

    def draws(seed, count):
        model = wrap(
            twins(base, Float8CommConfig(weight_format=None, grad_format=format, seed=seed))[1]
        )
        for _ in range(count):
            model.zero_grad()
            step(model)
            yield full(next(model.parameters()).grad).clone()

    first = list(draws(1, 36))
    assert_equal(list(draws(1, 2)), first[:2])
    assert not torch.equal(next(draws(2, 1)), first[0])
    assert error(sum(first) / 36, exact) < error(first[0], exact) / 4


@on_ranks(4)
def test_stochastic_replicas_stay_identical():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize(Llama(64, 1), mesh["tensor"], True, sequence=False)
    quantize_(model, Float8CommConfig(weight_format=STOCHASTIC, grad_format=STOCHASTIC))
    optimizer = torch.optim.AdamW(shard(model, mesh=mesh["data"]).parameters(), foreach=False)
    for _ in range(3):
        step(model, optimizer, tokens(mesh["data"].get_local_rank()))
    for parameter in model.norm.weight, model.layers[0].ffn_norm.weight, model.embedding.weight:
        assert_same_on_all_ranks(parameter.to_local(), mesh["tensor"].get_group())


def test_bad_formats():
    for granularity in PerRow(), PerGroup(96), PerGroup(8192):
        with pytest.raises(ValueError, match="power of two"):
            WireFormat(torch.int8, granularity, rotate=True)
    for format, _, _ in FORMATS:
        with pytest.raises(ValueError, match="unrotated FP8"):
            Float8CommTensor.from_hp(torch.ones(4), format)
