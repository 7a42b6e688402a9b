"""Tensor and sequence parallelism.   torchrun --nproc-per-node 2 examples/tensor_parallel.py"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import trainer
from llama import Llama
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp

import float8comm.distributed as dist8


def parallelize(
    model: Llama, mesh: DeviceMesh, compress: bool, *, sequence: bool = True, **formats: Any
) -> Llama:
    colwise, rowwise, prepare = tp.ColwiseParallel, tp.RowwiseParallel, tp.PrepareModuleInput
    if compress:
        colwise = partial(dist8.Float8CommColwiseParallel, **formats)
        rowwise = partial(dist8.Float8CommRowwiseParallel, **formats)
        prepare = partial(dist8.Float8CommPrepareModuleInput, **formats)
    between = Shard(1) if sequence else Replicate()
    plan = {}
    for name in "attention", "feed_forward":
        plan[f"layers.*.{name}"] = prepare(input_layouts=between, desired_input_layouts=Replicate())
    for name in "attention.w[qkv]", "feed_forward.w[13]":
        plan[f"layers.*.{name}"] = colwise()
    for name in "attention.wo", "feed_forward.w2":
        plan[f"layers.*.{name}"] = rowwise(output_layouts=between)
    if sequence:
        plan["embedding"] = rowwise(input_layouts=Replicate(), output_layouts=between)
        for name in "layers.*.attention_norm", "layers.*.ffn_norm", "norm":
            plan[name] = tp.SequenceParallel(use_local_output=True)
        plan["output"] = colwise(input_layouts=between, output_layouts=Replicate())
    return tp.parallelize_module(model, mesh, plan)


def build(compress: bool, device: torch.device) -> trainer.Run:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    return trainer.run_of(parallelize(Llama().to(device), mesh, compress), data_rank=0)


if __name__ == "__main__":
    trainer.main(__doc__, build, ranks=2)
