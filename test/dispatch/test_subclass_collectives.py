"""PyTorch's own collectives, and DTensor, on a Float8CommTensor."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import wiretap
from parameterized import parameterized
from ranks import (
    DEVICE,
    ON_GLOO,
    assert_same_on_all_ranks,
    measured,
    on_ranks,
    signal_through_store,
    topology,
    wait_in_store,
)
from support import (
    GRANULARITIES,
    assert_between,
    assert_equal,
    assert_near,
    each,
    expand,
    gather,
    randn,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from float8comm import Float8CommTensor, PerBlock, PerGroup, PerRow, PerTensor, WireFormat

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.same_on_any_route]

ops = torch.ops._c10d_functional
BLOCKS = PerBlock([2, 16])


def inputs(*shape, granularity=None):
    format = WireFormat(None, granularity or PerRow())
    every = [
        Float8CommTensor.from_hp(randn(*shape, seed=rank, dtype=torch.bfloat16), format)
        for rank in range(dist.get_world_size())
    ]
    return [t.dequantize() for t in every], every[dist.get_rank()]


def values(result):
    assert isinstance(result, Float8CommTensor), type(result)
    return result.dequantize()


def scatter(x, op, dim, group):
    return getattr(funcol, "reduce_scatter_single", funcol.reduce_scatter_tensor)(x, op, dim, group)


@parameterized.expand(each(*GRANULARITIES, BLOCKS))
@on_ranks(1, 3)
def test_moving_data_rounds_nothing(granularity):
    rank, world, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    every, own = inputs(6, 3, 40, granularity=granularity)
    for dim in range(3):
        assert_equal(values(gather(own, dim, group)), torch.cat(every, dim))
    assert_equal(values(funcol.broadcast(own, world - 1, group)), every[-1])
    exchanged = funcol.all_to_all_single(own, None, None, group)
    assert_equal(values(exchanged), torch.cat([x.chunk(world)[rank] for x in every]))
    for result in funcol.all_gather_into_tensor_coalesced([own, own[:2]], group):
        assert_equal(values(result), torch.cat([x[: len(result) // world] for x in every]))
    if world == 3:
        rows = [[2, 0, 4], [6, 0, 0], [1, 0, 5]]
        exchanged = funcol.all_to_all_single(own, [r[rank] for r in rows], rows[rank], group)
        expected = [x.split(r)[rank] for x, r in zip(every, rows, strict=True)]
        assert_equal(values(exchanged), torch.cat(expected))


@parameterized.expand(each(*GRANULARITIES, BLOCKS))
@on_ranks(1, 3, 4)
def test_reductions(granularity):
    rank, world, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    every, own = inputs(12, 96, granularity=granularity)
    total = sum(x.float() for x in every)
    for nodes in None, [0, 0, 1, 1][:world]:
        with topology(nodes):
            for dim in 0, 1:
                part = values(scatter(own, "avg", dim, group))
                assert_near(part, total.chunk(world, dim)[rank] / world, 0.05)
            for x, expected in (own, total), (own[:7], total[:7]), (own[0], total[0]):
                assert_near(result := values(funcol.all_reduce(x, "sum", group)), expected, 0.05)
                assert_same_on_all_ranks(result)
    (result,) = funcol.all_reduce_coalesced([own], "sum", group)
    assert_near(values(result), total)
    (result,) = funcol.reduce_scatter_tensor_coalesced([own], "sum", [0], group)
    assert_near(values(result), total.chunk(world)[rank])


@on_ranks(2)
def test_in_place_and_plain_calls():
    every, own = inputs(4, 64)
    name = dist.group.WORLD.group_name
    for reduce in (
        lambda x: ops.wait_tensor(ops.all_reduce_(x, "sum", name)),
        lambda x: ops.all_reduce_coalesced_([x], "sum", name),
        dist.all_reduce,
        lambda x: dist.all_reduce(x, async_op=True).wait(),
    ):
        reduce(x := own.clone())
        assert_near(values(x), sum(every))
    for spread in lambda x: ops.broadcast_(x, 1, name), lambda x: dist.broadcast(x, 1):
        spread(x := own.clone())
        assert_equal(values(x), every[1])
    out = torch.cat([own, own]).zero_()
    ops.all_gather_into_tensor_out(own, 2, name, out=out)
    assert_equal(values(out), torch.cat(every))
    for whole in inputs(512)[1], inputs(3, 64)[1], inputs(4, 8, granularity=PerTensor())[1]:
        earlier_view, expected = whole.view(-1), whole.dequantize()
        dist.all_reduce(expected)
        dist.all_reduce(whole.data)
        assert_near(values(whole), expected, 0.06)
        assert_equal(values(earlier_view), values(whole).view(-1))
    with pytest.raises(NotImplementedError, match="functional"):
        dist.all_gather([own.clone(), own.clone()], own)
    with pytest.raises(NotImplementedError, match="functional"):
        dist.isend(own, 1 - dist.get_rank())
    with pytest.raises(ValueError, match="MAX"):
        funcol.all_reduce(own, "max", name)


@on_ranks(2)
def test_slices_that_differ_between_ranks():
    rank, format = dist.get_rank(), WireFormat()
    for width, start, size in (
        (256 + 128 * rank, 0, 256),
        (256, 64 * rank, 128),
        (200, 100 * rank, 100),
    ):
        own = Float8CommTensor.from_hp(randn(4, width, seed=rank), format)[:, start : start + size]
        expected = gather(own.dequantize().contiguous(), 0, dist.group.WORLD).wait()
        assert_equal(values(gather(own.contiguous(), 0, dist.group.WORLD)), expected)


@on_ranks(2, gloo_only="NCCL's first call waits for its peers")
def test_calls_stay_asynchronous_until_the_result_is_used():
    every, own = inputs(4, 64)
    if dist.get_rank() == 1:
        wait_in_store("gather started")
    result = gather(own, 0, dist.group.WORLD).view(2, 4, 64)[1].T
    if dist.get_rank() == 0:
        signal_through_store(
            "gather started"
        )  # rank 1 has not started yet, so waiting above would hang
    assert_equal(values(result), every[1].T)


@parameterized.expand(each(PerTensor(), PerRow(), PerGroup(128), PerBlock([128, 128])))
@on_ranks(2)
def test_bytes(granularity):
    _, own = inputs(512, 1024, granularity=granularity)
    mesh = init_device_mesh(DEVICE, (2,))
    for source, target, share in [
        (Shard(0), Replicate(), 1),
        (Shard(1), Replicate(), 1),
        (Partial(), Replicate(), 1),
        (Partial(), Shard(0), 0.5),
        (Partial(), Shard(1), 0.5),
    ]:
        with measured() as sent:
            values(DTensor.from_local(own, mesh, [source]).redistribute(mesh, [target]).to_local())
        assert_between(sent.wire / (share * 2 * own.numel()), 0.5, 0.53)


def check_redistributions(mesh, shape, granularity):
    format, choices = WireFormat(None, granularity), [Shard(0), Shard(1), Replicate(), Partial()]
    whole = randn(*shape, seed=0)
    for source in itertools.product(choices, repeat=mesh.ndim):
        laid_out = [Replicate() if p.is_partial() else p for p in source]
        local = distribute_tensor(whole, mesh, laid_out, src_data_rank=None).to_local()
        local = Float8CommTensor.from_hp(local, format)
        options = {"shape": whole.shape, "stride": whole.stride()}
        ours = DTensor.from_local(local, mesh, source, **options)
        plain = DTensor.from_local(local.dequantize(), mesh, source, **options)
        for target in itertools.product(choices[:3], repeat=mesh.ndim):
            actual = ours.redistribute(mesh, target).to_local()
            expected = plain.redistribute(mesh, target).to_local()
            assert isinstance(actual, Float8CommTensor), (source, target)
            limit = 0.1 if Partial() in source else 0
            assert_near(actual.dequantize(), expected, limit)


@parameterized.expand(each(*GRANULARITIES, BLOCKS))
@on_ranks(3)
def test_dtensor_on_one_dimension(granularity):
    for shape in (6, 96), (7, 50), (2, 32):
        check_redistributions(init_device_mesh(DEVICE, (3,)), shape, granularity)


@expand(each(PerRow()), slow=each(PerTensor(), PerGroup(16)))
@on_ranks(4)
def test_dtensor_on_two_dimensions(granularity):
    mesh = init_device_mesh(DEVICE, (2, 2))
    for shape in (8, 64), (7, 50):
        check_redistributions(mesh, shape, granularity)


@on_ranks(2)
def test_dtensor_construction_and_the_gpu_route_between_shards():
    mesh, rank = init_device_mesh(DEVICE, (2,)), dist.get_rank()
    every, own = inputs(4, 64)
    checked = DTensor.from_local(own.clone(), mesh, [Replicate()], run_check=True)
    assert_equal(values(checked.to_local()), every[0])
    scattered = distribute_tensor(own.clone(), mesh, [Shard(0)])
    assert_equal(values(scattered.to_local()), every[0].chunk(2)[rank])
    moved = torch.ops._dtensor.shard_dim_alltoall(own, 0, 1, mesh.get_group().group_name)
    assert_equal(values(moved), torch.cat(every).chunk(2, 1)[rank])


def each_collective(group):
    return [
        lambda x: gather(x, 0, group),
        lambda x: funcol.broadcast(x, 1, group),
        lambda x: funcol.all_to_all_single(x, None, None, group),
        lambda x: scatter(x, "sum", 0, group),
        lambda x: funcol.all_reduce(x, "sum", group),
    ]


@parameterized.expand(each(PerGroup(128), PerBlock([128, 128])))
@on_ranks(2)
def test_groups_need_no_store_and_at_most_a_second_message(granularity):
    group = dist.new_group()
    _, whole = inputs(256, 768, granularity=granularity)
    per_row = inputs(256, 512)[1]

    def store_of_others(self, real=dist.ProcessGroup.get_group_store):
        assert self is not group, "a trip to the store"
        return real(self)

    def backend_calls(collective, x):
        with wiretap.recording() as calls:
            values(collective(x))
        return len(calls)

    for own in whole, whole[:, 64 * dist.get_rank() :][:, :512].contiguous():
        for collective in each_collective(group):
            first = values(collective(own))
            with mock.patch.object(dist.ProcessGroup, "get_group_store", store_of_others):
                with measured() as sent:
                    assert_equal(values(collective(own)), first)
                assert sent.wire < 0.54 * 2 * own.numel()
                if not ON_GLOO:  # whose number of sends depends on their sizes
                    assert backend_calls(collective, own) <= 2 * backend_calls(collective, per_row)


@parameterized.expand(each(None, [0, 0, 1, 1]))
@on_ranks(4)
def test_a_repeated_call_whose_blocks_change_on_one_rank(nodes):
    _, whole = inputs(16, 256, granularity=PerBlock([4, 64]))
    even = whole[:8, :128].contiguous()
    odd = whole[1:9, 32:160].contiguous() if dist.get_rank() == 1 else even
    with topology(nodes):
        for index, collective in enumerate(each_collective(dist.group.WORLD)):
            for own in even, odd, even:
                expected = collective(own.dequantize(torch.float32)).wait()
                limit = 0 if index < 3 else 0.05
                assert_near(values(collective(own)), expected.bfloat16(), limit)


@parameterized.expand(each(PerTensor(), PerBlock([4, 16])))
@on_ranks(2)
def test_a_repeated_all_to_all_whose_splits_change(granularity):
    rank, group = dist.get_rank(), dist.new_group()
    every, own = inputs(4, 32, granularity=granularity)
    every, own = [torch.cat([x, x]) for x in every], torch.cat([own, own])
    for rows in [[4, 4], [4, 4]], [[4, 4], [3, 5]], [[8, 0], [8, 0]]:
        result = funcol.all_to_all_single(own, [r[rank] for r in rows], rows[rank], group)
        expected = [x.split(r)[rank] for x, r in zip(every, rows, strict=True)]
        assert_equal(values(result), torch.cat(expected))


@on_ranks(2)
def test_a_view_of_a_result_follows_later_writes():
    result = gather(inputs(4, 64, granularity=PerGroup(16))[1], 0, dist.group.WORLD)
    piece = result[1:, 5:]
    values(piece)
    result.copy_(randn(8, 64, seed=9) * 100)
    assert_equal(values(piece), values(result)[1:, 5:])


@on_ranks(3)
def test_broadcast_and_scatter_between_the_subclass_and_plain_tensors():
    rank = dist.get_rank()
    every, own = inputs(6, 64, granularity=PerBlock([4, 16]))
    for root in 0, 1:  # rank 1 alone holds a plain tensor
        x = own.dequantize() if rank == 1 else own.clone()
        with measured() as sent:
            dist.broadcast(x, root)
        assert_equal(x + 0, every[root])
        assert sent.traffic.bytes_sent == (x.nbytes if rank == root == 0 else 0)
    out = (every[0] if rank == 1 else own)[:2].clone().zero_()
    dist.scatter(out, list(own.chunk(3)) if rank == 0 else None)
    assert_equal(out + 0, every[0].chunk(3)[rank])
    shard = distribute_tensor(inputs(6, 60)[1], init_device_mesh(DEVICE, (3,)), [Shard(1)])
    assert_equal(values(shard.to_local()), inputs(6, 60)[0][0].chunk(3, 1)[rank])


@on_ranks(2)
def test_foreign_codes_whose_shapes_read_differently_on_each_rank():
    def wrapped(x, granularity, **options):
        t = Float8CommTensor.from_hp(x.contiguous(), WireFormat(None, granularity))
        return Float8CommTensor.from_qdata(t.qdata, t.scale, dtype=t.dtype, **options)

    rank, splits = dist.get_rank(), [[2, 2], [1, 0]]
    tokens = [wrapped(randn(sum(sent), 64, seed=0), PerTensor()) for sent in splits]
    expected = [t.dequantize().split(sent)[rank] for t, sent in zip(tokens, splits, strict=True)]
    received = [sent[rank] for sent in splits]
    result = funcol.all_to_all_single(tokens[rank], received, splits[rank], dist.group.WORLD)
    assert_equal(values(result), torch.cat(expected))

    x, mesh = randn(4, 257, seed=0), init_device_mesh(DEVICE, (2,))
    shards = [wrapped(shard, PerGroup(128), block_size=[1, 128]) for shard in x.chunk(2, 1)]
    whole = DTensor.from_local(shards[rank], mesh, [Shard(1)], shape=x.shape, stride=x.stride())
    assert_equal(whole.full_tensor() + 0, torch.cat([t.dequantize() for t in shards], 1))


@on_ranks(3)
def test_a_sum_with_many_dimensions_of_one():
    """Its terms' blocks are longer than each of those, and padding to them would take terabytes."""
    every, own = inputs(2, 2, 12, 1, 1, 1, granularity=PerGroup(16))
    with measured() as sent:
        total = values(funcol.all_reduce(own, "sum", dist.group.WORLD))
    assert_near(total, sum(every))
    assert 0 < sent.traffic.bytes_sent < 2048
