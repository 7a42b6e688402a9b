"""Pipeline, FSDP2 and tensor parallelism together.

torchrun --nproc-per-node 8 examples/three_dimensions.py
"""

import torch
import torch.distributed as dist
import trainer
from llama import Llama
from pipeline_parallel import pipelined
from tensor_parallel import parallelize
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from float8comm import Float8CommConfig, quantize_


def build(compress: bool, device: torch.device) -> trainer.Run:
    shape = 2, dist.get_world_size() // 4, 2
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pipeline", "data", "tensor"))
    model = parallelize(Llama().to(device), mesh["tensor"], compress, sequence=False)
    if compress:
        quantize_(model, Float8CommConfig(emulate=True))
    stage = model.stage(mesh.get_local_rank("pipeline"), 2)
    fully_shard(stage, mesh=mesh["data"])
    return pipelined(
        stage, compress, device, mesh.get_group("pipeline"), mesh.get_local_rank("data")
    )


if __name__ == "__main__":
    trainer.main(__doc__, build, ranks=8, steps=100)
