"""The two forms of all-reduce."""

import pytest
import torch
import torch.distributed as dist
import wiretap
from ranks import ON_GLOO, assert_same_on_all_ranks, measured, on_ranks
from support import assert_equal, assert_near, randn, rounded_flat
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode

import float8comm.distributed as dist8
from float8comm import PerRow, WireFormat
from float8comm.codec.segment import Segment
from float8comm.distributed import algorithms
from float8comm.distributed.transport.launch import launch

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.route_on_every_torch]


@on_ranks(2, 4)
def test_one_step_rounds_each_term_once_and_the_sum_not_at_all():
    world = dist.get_world_size()
    for numel in 1000, *([1_500_001] if world == 2 else []):
        every = [randn(numel, seed=rank) for rank in range(world)]
        with measured() as sent, wiretap.recording() as calls:
            dist8.all_reduce(x := every[dist.get_rank()].clone())
        assert_equal(x, sum(map(rounded_flat, every)))
        assert sent.traffic.bytes_uncompressed == 2 * x.nbytes * (world - 1) // world
        assert ON_GLOO or {call.name for call in calls} == {"all_gather"}


class Sandwich(nn.Module):
    def __init__(self, neighbour):
        super().__init__()
        sizes = neighbour, 1000, neighbour
        self.first, self.middle, self.last = (nn.Parameter(torch.zeros(n)) for n in sizes)

    def forward(self, x):
        return self.first.sum() + self.middle @ x + self.last.sum()


@on_ranks(2, 3, 4)
def test_a_gradients_bits_do_not_depend_on_its_bucket():
    """Replicas on another mesh dimension have other parameters beside them."""
    results = []
    for neighbour in 1, 7, 300_000:
        model = Sandwich(neighbour)
        dist8.compress_gradients(replica := DDP(model))
        replica(randn(1000, seed=dist.get_rank())).backward()
        results.append(model.middle.grad)
    assert_equal(results[1:], results[:-1])
    assert_same_on_all_ranks(results[0])


@on_ranks(3)
def test_a_bucket_is_not_copied():
    shapes, made = [(5,), (300, 77), (1000,), (2, 5000)], []
    every = [randn(1, 34_105, seed=rank) for rank in range(3)]
    x = every[dist.get_rank()].clone()
    formats = WireFormat(), WireFormat(None, PerRow()), None, WireFormat(None, PerRow())
    segments = tuple(
        Segment.of(*pair, x.dtype, x.device) for pair in zip(shapes, formats, strict=True)
    )

    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            made.extend([] if op.is_view or not torch.is_tensor(result) else [result.dtype])
            return result

    for _ in range(2):
        made.clear()
        with Results():
            launch(
                "",
                dist.group.WORLD,
                lambda call: algorithms.all_reduce(call, segments, x, x, 1 / 3),
                [],
                [x],
            )
    assert torch.uint8 in made and torch.float32 not in made
    assert_near(x, sum(every) / 3)
