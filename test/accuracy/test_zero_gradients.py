"""Rotation turns a zero beside other values into noise, which Adam scales up to a full step."""

from dataclasses import replace

from parameterized import parameterized
from ranks import on_ranks, topology
from support import each
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from zero_gradients import movements

from float8comm import Float8CommConfig


def hybrid(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))


@parameterized.expand(each(fully_shard, hybrid, DDP))
@on_ranks(4)
def test_unused_embedding_rows_do_not_move(wrap):
    fp8, accurate, four_bits = map(Float8CommConfig.from_recipe_name, ("fp8", "accurate", "4bit"))
    with topology([0, 0, 1, 1]):
        assert not any(movements(fp8, wrap, steps=3).values())
        for config in accurate, four_bits, replace(four_bits, error_feedback=True):
            moved = movements(config, wrap, steps=3)
            assert moved["unused rows of an nn.Embedding"] == 0
            assert moved["a whole parameter, as LoRA's A at first"] == 0
            assert moved["the row of a dead unit"] > 0.1  # the same zeros, outside an embedding
