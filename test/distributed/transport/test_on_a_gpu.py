"""What only a GPU shows: streams, CUDA graphs and FP8 products. Four ranks share the GPUs."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from llama import Llama
from parameterized import parameterized
from ranks import assert_same_on_all_ranks, on_ranks, topology
from support import PER_ROW, assert_equal, assert_near, each, gather, randn, rounded
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.nn.parallel import DistributedDataParallel as DDP
from training import BF16, assert_same_gradients, needs_emulation, shard, step, tokens, twins

import float8comm.distributed as dist8
from float8comm import (
    AutoScaling,
    Float8CommConfig,
    Float8CommTensor,
    PerRow,
    PerTensor,
    WireFormat,
    hardware,
)
from float8comm.distributed.interception import ordering

pytestmark = [pytest.mark.gpu, pytest.mark.route(part="transport"), pytest.mark.same_on_any_route]
on_gpus = on_ranks(4, backend="nccl")


def inputs(*shape):
    every = [
        randn(*shape, seed=rank, dtype=torch.bfloat16) for rank in range(dist.get_world_size())
    ]
    return every, every[dist.get_rank()].clone()


def every_collective(own, **options):
    """``own`` has a row for each rank."""
    outputs = own.new_empty(len(own), *own.shape), torch.empty_like(own[0]), own.clone()
    outputs += torch.empty_like(own), own.clone()
    works = [
        dist8.all_gather_into_tensor(outputs[0], own, **options),
        dist8.reduce_scatter_tensor(outputs[1], own, **options),
        dist8.all_reduce(outputs[2], **options),
        dist8.all_to_all_single(outputs[3], own, **options),
        dist8.broadcast(outputs[4], 0, **options),
    ]
    for work in filter(None, works):
        work.wait()
    return outputs


def check_outputs(outputs, every):
    def rounded_flat(x):
        own_type = hardware.wire_dtype(WireFormat(), torch.device("cuda"))
        return rounded(x.flatten(), WireFormat(own_type)).view(x.shape)

    rank, total = dist.get_rank(), sum(x.float() for x in every)
    assert_same_on_all_ranks(outputs[2])
    gathered, part, summed, exchanged, spread = outputs
    assert_equal(gathered, torch.stack([rounded_flat(x) for x in every]))
    assert_near(part, total[rank]), assert_near(summed, total)
    assert_equal(exchanged, torch.stack([rounded_flat(x[rank]) for x in every]))
    assert_equal(spread, rounded_flat(every[0]))


@parameterized.expand([(a, nodes) for a in (False, True) for nodes in ([0] * 4, [0, 0, 1, 1])])
@on_gpus
def test_collectives_never_make_the_host_wait(async_op, nodes):
    with topology(nodes):
        check_with_a_busy_device(async_op)


def check_with_a_busy_device(async_op):
    every, own = inputs(dist.get_world_size(), 1 << 20)
    every_collective(own)
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(10**8)  # the input is not ready when the calls are made
        outputs = every_collective(own * 1, async_op=async_op)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check_outputs(outputs, every)


def every_collective_of_the_subclass(t):
    group = dist.group.WORLD
    results = gather(t, 0, group), funcol.broadcast(t, 0, group)
    results += funcol.all_to_all_single(t, None, None, group), funcol.all_reduce(t, "sum", group)
    return [result.dequantize() for result in results]


@parameterized.expand(each(PerRow(), PerTensor()))
@on_gpus
def test_rows_and_whole_tensors_never_make_the_host_wait(granularity):
    format, rank = WireFormat(None, granularity), dist.get_rank()
    every, own = inputs(8, 256)
    every = [rounded(x, format) for x in every]
    with topology([0] * 4):
        every_collective_of_the_subclass(Float8CommTensor.from_hp(own, format))
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.cuda._sleep(10**8)
            results = every_collective_of_the_subclass(Float8CommTensor.from_hp(own, format))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_equal(results[0], torch.cat(every)), assert_equal(results[1], every[0])
    assert_equal(results[2], torch.cat([x.chunk(4)[rank] for x in every]))
    assert_near(results[3], sum(x.float() for x in every))


@on_gpus
def test_a_cuda_graph_replays_collectives_of_the_subclass():
    every, own = inputs(4, 256)
    for format in PER_ROW, WireFormat():
        static = Float8CommTensor.from_hp(torch.ones_like(own), format)
        gather(static, 0, dist.group.WORLD).dequantize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = gather(static, 0, dist.group.WORLD).dequantize()
        static.copy_(Float8CommTensor.from_hp(own, format))
        graph.replay()
        assert_equal(result, rounded(torch.cat(every), format))


@on_gpus
def test_a_future_waits_for_the_side_stream():
    every, own = inputs(1 << 20)
    torch.cuda._sleep(10**8)
    future = dist8.all_reduce(own * 1, async_op=True).get_future()
    assert_near(future.then(lambda done: done.value()[0] * 2).wait(), 2 * sum(every).float())


@on_gpus
def test_a_cuda_graph_replays_on_new_values():
    every, own = inputs(dist.get_world_size(), 4096)
    every_collective(static := torch.ones_like(own), async_op=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = every_collective(static, async_op=True)
    static.copy_(own)
    graph.replay()
    check_outputs(outputs, every)


@parameterized.expand(
    each(
        {},
        {"fp8_matmul": True},
        {"grad_scaling": AutoScaling(), "error_feedback": True},
        {"grad_format": WireFormat(torch.int8, rotate=True)},
    )
)
@on_gpus
def test_training(options):
    config = Float8CommConfig(emulate=needs_emulation(), **options)
    for wrap in lambda model: shard(model, mp_policy=BF16), DDP:
        plain, ours = map(wrap, twins(Llama(128, 1).cuda(), config))
        batch, optimizer = tokens().cuda(), torch.optim.SGD(ours.parameters(), 0.0)
        step(ours, optimizer, batch), step(ours, optimizer, batch)
        step(plain, batch=batch), step(ours, batch=batch)
        assert_same_gradients(ours, plain, 0.15)


@on_gpus
def test_fp8_weights_beside_others_and_with_cpu_offload():
    model = Llama(128, 1)
    model.layers[0].attention.requires_grad_(False)
    config = Float8CommConfig(emulate=True, store_frozen=True, fp8_matmul=True)
    resident, offloaded = twins(model, config)[1], twins(model, config)[1]
    shard(resident, mp_policy=BF16)
    shard(offloaded.cpu(), mp_policy=BF16, offload_policy=CPUOffloadPolicy())
    for _ in range(2):
        assert_equal(step(offloaded), step(resident))


def test_the_subclass_has_the_same_bytes_as_on_a_cpu():
    x, format = randn(33, 200, seed=0), WireFormat(torch.float8_e4m3fn)
    there, here = Float8CommTensor.from_hp(x.cuda(), format), Float8CommTensor.from_hp(x, format)
    assert_equal(there.T.dequantize().cpu(), here.T.dequantize())
    assert_equal(there.cpu().scale, here.scale)


@on_gpus
def test_a_destroyed_groups_exact_work_is_not_asked_again():
    every, own = inputs(4, 4096)
    group = dist.new_group()
    with dist8.compress_collectives(None, min_bytes=0):
        dist.all_reduce(own.clone(), group=group, async_op=True).wait()
        torch.cuda.synchronize()
        (kept,) = ordering.unfinished
        ordering.unfinished[0] = kept._replace(work=None)  # freed memory does not always crash
        dist.destroy_process_group(group)
        del group
        gc.collect()
        dist.all_reduce(own)
    assert not ordering.unfinished
    assert_near(own, sum(x.float() for x in every))
