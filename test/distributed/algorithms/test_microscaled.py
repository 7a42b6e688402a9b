"""MXFP8 and NVFP4 through each collective and each kind of parallelism."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, assert_same_on_all_ranks, measured, on_ranks, topology
from stock_styles import parallel_block
from support import (
    assert_between,
    assert_equal,
    assert_near,
    each,
    expand,
    gather,
    randn,
    through_codec,
)
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel as DDP
from training import BF16, assert_same_gradients, shard, step, twins

import float8comm.distributed as dist8
from float8comm import (
    MXFP8,
    NVFP4,
    Float8CommConfig,
    Float8CommTensor,
    WireFormat,
    quantize_,
    track,
)

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.route_on_every_torch]

# Each format, the most that it sends of bf16's bytes, and the error of one rounding.
FORMATS = [(MXFP8, 0.52, 0.03), (NVFP4, 0.287, 0.1)]
E8M0 = torch.float8_e8m0fnu


def share(traffic, *operations):
    rows = [traffic.operations[name] for name in operations] or [traffic]
    return sum(row.bytes_sent for row in rows) / sum(row.bytes_uncompressed for row in rows)


@parameterized.expand(FORMATS)
@on_ranks(3)
def test_each_collective(format, most, error):
    rank, world = dist.get_rank(), dist.get_world_size()
    every = torch.stack(
        [randn(world, 40, 2048, seed=r, dtype=torch.bfloat16) for r in range(world)]
    )
    own, total, rounded = every[rank], every.float().sum(0), through_codec(every, format)
    gathered, part, exchanged = map(torch.empty_like, (every, own[0], own))
    spread, summed, rows = own.clone(), own.clone(), [50 - 10 * rank] * world
    with measured() as sent:
        dist8.all_gather_into_tensor(gathered, own, format=format)
        dist8.reduce_scatter_tensor(part, own, format=format)
        dist8.all_to_all_single(exchanged, own, format=format)
        dist8.all_reduce(summed, format=format)
    assert_between(sent.wire / sent.traffic.bytes_uncompressed, 0.97 * most, most)
    with track() as traffic:  # a ring's other ranks pass a broadcast on, uncounted
        dist8.broadcast(spread, 0, format=format)
    assert rank or share(traffic) <= most
    assert_equal(gathered, rounded), assert_equal(spread, rounded[0])
    assert_equal(exchanged, rounded[:, rank])
    assert_near(part, total[rank], error), assert_near(summed, total, 1.42 * error)
    assert_same_on_all_ranks(summed)
    uneven = own.new_empty(sum(rows), 2048)
    dist8.all_to_all_single(uneven, own.flatten(0, 1), rows, [50, 40, 30], format=format)
    assert_equal(uneven, rounded.flatten(1, 2).split([50, 40, 30], 1)[rank].flatten(0, 1))


@parameterized.expand(FORMATS)
@on_ranks(4)
def test_odd_sizes_across_nodes(format, _, error):
    for nodes, options in ([0, 0, 1, 1], {}), ([0, 1, 0, 0], {"compress_intra_node": True}):
        for numel in 77, 2049, 150_001:
            every = torch.stack([randn(numel, seed=r) for r in range(4)])
            own, exchanged = every[dist.get_rank()], torch.empty(4, numel)
            with topology(nodes, **options):
                dist8.all_reduce(summed := own.clone(), format=format)
            assert_near(summed, every.sum(0), 2 * error), assert_same_on_all_ranks(summed)
            dist8.all_to_all_single(exchanged.view(-1), own.repeat(4), format=format)
            assert_near(exchanged, every, 1.2 * error)


@parameterized.expand(FORMATS)
@on_ranks(2)
def test_data_parallelism(format, most, error):
    config = Float8CommConfig(weight_format=format, grad_format=format, emulate=True)
    for wrap in lambda model: shard(model, mp_policy=BF16), lambda model: DDP(model.bfloat16()):
        plain, ours = map(wrap, twins(Llama(256, 1), config))
        with track() as traffic:
            assert_near(step(ours), step(plain), 0.01)
        assert_same_gradients(ours, plain, 4 * error)
        assert_between(share(traffic), 0.97 * most, most + 0.04)  # with the exact embeddings


@expand(FORMATS[1:], slow=FORMATS[:1])
@on_ranks(2)
def test_activations(format, most, error):
    most += 0.005 * (format == NVFP4)  # tokens have an fp32 scale for each 256
    x, plain, ours = randn(64, 256, seed=0).bfloat16(), parallel_block(False), parallel_block(False)
    ours.load_state_dict(plain.state_dict())
    quantize_(ours, Float8CommConfig(activation_format=format, activation_min_bytes=0))
    with track() as traffic, torch.no_grad():
        assert_near(ours(x) + 0, plain(x) + 0, 1.5 * error)
    assert_between(share(traffic), 0.97 * most, most)

    options = {"format": format, "grad_format": format}
    place = dist.get_rank(), 2, torch.device(DEVICE)
    stage = dist8.Float8CommPipelineStage(nn.Linear(256, 256).bfloat16(), *place, **options)
    schedule = pipelining.ScheduleGPipe(stage, 2, nn.functional.mse_loss)
    with track() as traffic:
        schedule.step(target=x) if dist.get_rank() else schedule.step(x)
    assert_between(share(traffic), 0.97 * most, most)


@parameterized.expand(each(WireFormat(torch.int8, rotate=True), MXFP8, NVFP4, WireFormat()))
@on_ranks(4)
def test_an_fp16_sum_that_overflows_is_not_finite(format):
    mesh = init_device_mesh(DEVICE, (4, 1), mesh_dim_names=("replicate", "shard"))
    for size, is_finite in (16000.0, True), (16400.0, False), (30000.0, False):
        for nodes in [0, 1, 2, 3], [0, 0, 1, 1]:
            with topology(nodes):
                dist8.all_reduce(x := torch.full((70_000,), size).half(), format=format)
            assert x.isfinite().all() == is_finite
    # Under HSDP each replica's gradient is first halved, so only the four together overflow.
    quantize_(model := nn.Linear(256, 8, bias=False).half(), Float8CommConfig(grad_format=format))
    fully_shard(model, mesh=mesh)(torch.full((256,), 60000.0).half()).sum().backward()
    assert not model.weight.grad.to_local().isfinite().any()


@on_ranks(2)
def test_mxfp8_tensors_travel_with_no_second_rounding():
    group, mesh, rank = dist.group.WORLD, init_device_mesh(DEVICE, (2,)), dist.get_rank()
    for width in 256, 80:
        sizes = torch.tensor([[1], [1e-6]] * 32)  # which no block may mix
        parts = [(randn(64, width, seed=r) * sizes).bfloat16() for r in range(2)]
        every = [Float8CommTensor.from_hp(x, MXFP8) for x in parts]
        own, values = every[rank], [t.dequantize() for t in every]
        rows = DTensor.from_local(own, mesh, [Shard(0)])
        with track() as traffic:
            found = [
                rows.redistribute(placements=[Replicate()]).to_local(),
                funcol.all_to_all_single(own, None, None, group),
                funcol.broadcast(own, 1, group),
            ]
            assert [t.wait().scale.dtype for t in found] == [E8M0] * 3
        assert width == 80 or share(traffic) == pytest.approx(8.25 / 16, 0.01)
        expected = torch.cat(values), torch.cat([v.chunk(2)[rank] for v in values]), values[1]
        for t, exact in zip(found, expected, strict=True):
            assert_equal(t.dequantize(), exact)
        columns = rows.redistribute(placements=[Shard(1)]).to_local()
        assert_equal(columns.dequantize(), torch.cat(values).chunk(2, 1)[rank])

        traced = torch.compile(gather, fullgraph=True, backend="aot_eager", dynamic=False)
        assert_equal(traced(own, 0, group).dequantize(), expected[0])

        # A sum is rounded once, as its inputs were.
        total = Float8CommTensor.from_hp(values[0].float() + values[1].float(), MXFP8)
        for view in torch.clone, torch.t:
            summed = DTensor.from_local(view(own), mesh, [Partial()]).full_tensor()
            assert summed.scale.dtype == E8M0
            assert_equal(summed.dequantize(torch.float32), view(total.dequantize()))


@on_ranks(2)
def test_frozen_weights_stored_as_mxfp8():
    model = nn.Sequential(nn.Conv1d(4, 256, 3), nn.Flatten(), nn.Linear(256, 65, bias=False))
    config = Float8CommConfig(weight_format=MXFP8, store_frozen=True, emulate=True)
    quantize_(model.requires_grad_(False), config)
    assert model[2].weight.scale.dtype == E8M0
    expected = model(x := randn(2, 4, 3, seed=0))
    with track() as traffic:
        assert_equal(fully_shard(model)(x), expected)
    assert share(traffic) < 0.28  # of fp32


@parameterized.expand(each(576, 192, 1024))
@on_ranks(2)
def test_rotated_weights_send_no_padding(width):
    quantize_(model := nn.Linear(width, 256, bias=False), "accurate")
    model.weight.data[::2] = 0
    with track() as traffic:
        assert not fully_shard(model, mp_policy=BF16)(torch.ones(width))[::2].any()
    assert_between(share(traffic), 0.515, 0.535)
