"""Each test gives wrong values on a GPU if one of our waits between streams is missing.

A stream that sleeps makes the bad timing likely. A race detector needs no such luck.
"""

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from ranks import on_ranks, topology
from support import assert_equal, assert_near, randn, through_codec
from training import BF16, assert_same_gradients, shard, step, twins

import float8comm.distributed as dist8
from float8comm import CommState, DelayedScaling, Float8CommConfig, WireFormat
from float8comm.distributed.data_parallel import fsdp

pytestmark = [pytest.mark.gpu, pytest.mark.off_route]
on_gpus = on_ranks(4, backend="nccl")
NUMEL = 4096


def of_rank(rank):
    return randn(NUMEL, seed=rank, dtype=torch.bfloat16)


def late(x):
    """A copy that the current stream takes a while to make."""
    torch.cuda._sleep(10**7)
    return x.clone()


def reuse_freed_memory(nbytes):
    return [torch.full((nbytes,), 255, dtype=torch.uint8, device="cuda") for _ in range(128)]


def start_gather():
    """Only the work holds the input."""
    output = torch.empty(4, NUMEL, dtype=torch.bfloat16)
    own = late(of_rank(dist.get_rank()))
    return output, dist8.all_gather_into_tensor(output, own, async_op=True)


def assert_gathered(output):
    assert_near(output, torch.stack([of_rank(rank) for rank in range(4)]))


@on_gpus
def test_a_blocking_call_follows_one_that_nobody_waited_for():
    output, _work = start_gather()
    dist8.broadcast(output, 0)
    assert_gathered(output)


@on_gpus
def test_a_barrier_covers_earlier_calls():
    output, _work = start_gather()
    dist.barrier()
    assert_gathered(output)


@on_gpus
def test_a_dropped_work_keeps_its_input():
    output = start_gather()[0]
    reuse_freed_memory(2 * NUMEL)
    torch.cuda.synchronize()
    assert_gathered(output)


@on_gpus
def test_a_work_that_another_stream_waits_for_keeps_its_input():
    output, work = start_gather()
    with torch.cuda.stream(other := torch.cuda.Stream()):
        work.wait()
    reuse_freed_memory(2 * NUMEL)
    with torch.cuda.stream(other):
        assert_gathered(output)


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_transfer_that_another_stream_waits_for_keeps_its_message(is_batched):
    swap_with_a_neighbour(is_batched)


@on_gpus
def swap_with_a_neighbour(is_batched):
    rank, output = dist.get_rank(), torch.empty(NUMEL, dtype=torch.bfloat16)
    transfers = [(dist8.isend, late(of_rank(rank))), (dist8.irecv, output)][
        :: -1 if rank % 2 else 1
    ]
    if is_batched:
        works = dist8.batch_isend_irecv([dist8.P2POp(*each, rank ^ 1) for each in transfers])
    else:
        works = [start(tensor, rank ^ 1) for start, tensor in transfers]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        while works:
            works.pop().wait()
    reuse_freed_memory(NUMEL * 33 // 32)  # a message's size
    torch.cuda.synchronize()
    assert_near(output, of_rank(rank ^ 1))


@on_gpus
def test_a_kernel_waits_for_tables_that_another_stream_uploads():
    x, format = randn(7, 1000, seed=0), WireFormat()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        first = through_codec(late(x), format)
    second = through_codec(x, format)
    torch.cuda.synchronize()
    assert_equal(second, first), assert_near(second, x)


@on_gpus
def test_state_that_was_made_or_loaded_on_the_current_stream():
    config = Float8CommConfig(emulate=True, weight_scaling=DelayedScaling(), error_feedback=True)
    plain, ours = (shard(model, mp_policy=BF16) for model in twins(Llama(64, 1), config))
    torch.cuda._sleep(10**7)
    step(ours, torch.optim.SGD(ours.parameters(), 0.0))
    CommState(ours).load_state_dict(CommState(ours).state_dict())

    def while_the_block_is_reduced(_):
        reuse_freed_memory(2 * 64 * 64), reuse_freed_memory(4 * 64 * 64)  # a residual's size

    def watch(module, inputs, output):
        output.register_hook(while_the_block_is_reduced)

    ours.embedding.register_forward_hook(watch)
    step(plain), step(ours)
    assert_same_gradients(ours, plain, 0.15)


@on_gpus
def test_a_copy_for_deltas_is_not_freed_under_a_gather():
    with topology([0, 0, 1, 1]):
        plain, ours = (shard(model, mp_policy=BF16) for model in twins(Llama(64, 2), "lossless"))
        step(plain), step(ours)
        block = fsdp.groups_under(ours)[1]
        nbytes = block.all_gather.copy.rows.nbytes
        torch.cuda._sleep(10**7)
        handle = block.module.unshard(async_op=True)
        CommState(ours).resync()
        with torch.cuda.stream(block.stock.comm_ctx.all_gather_stream):  # which allocated the copy
            reuse_freed_memory(nbytes)
        handle.wait()
        assert_equal(step(ours), step(plain))
