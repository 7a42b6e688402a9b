import os
import sys

import pytest
import torch
import torch.distributed as dist
from engines import ACTIVATIONS_ALONE, WIDTH, Blocks, assert_compressed, batches, needs, warns_once
from support import assert_equal, assert_near
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from trainers import launch

from float8comm import quantize_, track

pytestmark = needs("deepspeed")
WARNING = "DeepSpeed's engine", "fully_shard or DistributedDataParallel"


def start():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Or it would compile an all-reduce of its own, which bypasses PyTorch's.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed(auto_mpi_discovery=False)
    return deepspeed


def new_engine(model, **zero):
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    return start().initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, batches):
    for batch in batches:
        engine.backward(engine(batch).square().mean())
        engine.step()


def _zero3(prefetched):
    def trained(before=lambda _: None, after=lambda _: None):
        before(model := Blocks())
        engine = new_engine(
            model,
            stage=3,
            reduce_bucket_size=100_000,
            stage3_prefetch_bucket_size=prefetched,
            stage3_param_persistence_threshold=0,
            stage3_max_reuse_distance=0,
        )
        after(engine)
        train(engine, batches())
        return [parameter.ds_tensor for parameter in model.parameters()]  # this rank's shards

    expected = trained()
    for when in "before", "after":
        with warns_once(*WARNING):
            found = trained(**{when: lambda model: quantize_(model, ACTIVATIONS_ALONE)})
            assert_equal(found, expected)


@pytest.mark.parametrize("prefetched", [0, 150_000])
def test_zero3_keeps_stocks_bits(prefetched):
    launch(_zero3, prefetched)


def _model_parallel():
    start()
    from deepspeed.moe.layer import MoE
    from deepspeed.sequence.layer import DistributedAttention

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.ulysses = DistributedAttention(lambda q, k, v: q + k + v, dist.group.WORLD)
            self.experts = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), 4, ep_size=2, use_rts=False)
            self.experts.set_deepspeed_parallelism()

        def forward(self, x):
            heads = self.experts(x)[0].unflatten(-1, (4, -1))
            return self.ulysses(heads, heads, heads, 0)

    model = Blocks()
    model.layers, x = nn.ModuleList([Block()]), batches()
    torch.manual_seed(0)
    expected = model(x)
    quantize_(model, ACTIVATIONS_ALONE)
    torch.manual_seed(0)
    with track() as traffic:
        (found := model(x)).sum().backward()
    assert_near(found, expected, 0.1)
    assert_compressed(traffic, "all_to_all")
    assert traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed  # so none of it stayed exact


def test_ulysses_and_experts_are_compressed():
    launch(_model_parallel)


def _warning_and_advice():
    for stage in range(4):
        quantize_(model := Blocks(), "fp8")
        with warns_once(*WARNING), track() as traffic:
            train(new_engine(model, stage=stage, reduce_bucket_size=100_000), batches(3))
        assert not traffic.bytes_sent
    for wrap, operation in {
        fully_shard: "fsdp reduce_scatter",
        DistributedDataParallel: "ddp all_reduce",
    }.items():
        quantize_(model := Blocks(), "fp8")
        wrapped = wrap(model)
        with warns_once(), track() as traffic:
            wrapped(batches(1)).sum().backward()
        assert_compressed(traffic, operation)


def test_every_stage_warns_and_the_advice_works():
    launch(_warning_and_advice)
