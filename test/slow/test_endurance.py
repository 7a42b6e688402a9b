import random

import harness
import torch
import torch.distributed as dist
from llama import Llama
from ranks import on_ranks
from support import assert_equal
from training import shard, step, tokens, twins

import float8comm.distributed as dist8
from float8comm import (
    DelayedScaling,
    Float8CommConfig,
    Float8CommTensor,
    PerGroup,
    PerTensor,
    WireFormat,
)


def test_more_than_two_to_the_31_elements():
    x = torch.ones(2**31 + 1000, dtype=torch.bfloat16)
    x[-3:] = tail = torch.tensor([448.0, -2.0, 0.0], dtype=torch.bfloat16)
    for granularity in PerGroup(128), PerTensor():
        y = Float8CommTensor.from_hp(x, WireFormat(None, granularity)).dequantize()
        assert_equal(y[-3:], tail)
        assert y[:-3].aminmax() == (1, 1)
        del y


@on_ranks(2)
def test_memory_stays_flat_while_shapes_change():
    config = Float8CommConfig(grad_scaling=DelayedScaling(), error_feedback=True)
    model, sizes, resident = shard(twins(Llama(32, 1), config)[1]), random.Random(0), {}
    optimizer, peer = torch.optim.SGD(model.parameters(), 0.01), 1 - dist.get_rank()
    for number in range(1, 2001):
        step(model, optimizer, tokens(shape=(1, sizes.randrange(1, 9))))
        x = torch.ones(2 * sizes.randrange(1, 200_000))
        dist8.all_reduce(x, async_op=True).wait()
        dist8.all_to_all_single(torch.empty_like(x), x)
        dist8.all_gather_into_tensor(x, x[: len(x) // 2].clone())
        for work in dist8.irecv(torch.empty_like(x), peer), dist8.isend(x, peer):
            work.wait()
        if number in (500, 2000):
            del x, work
            resident[number] = harness.resident_bytes()
    # One leaked buffer a step would be hundreds of megabytes.
    assert resident[2000] - resident[500] < 4e6, resident
