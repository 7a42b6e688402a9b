"""HSDP.   torchrun --nproc-per-node 4 examples/hybrid_sharded.py"""

import torch
import torch.distributed as dist
import trainer
from llama import Llama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from float8comm import Float8CommConfig, quantize_


def build(compress: bool, device: torch.device) -> trainer.Run:
    shape = 2, dist.get_world_size() // 2
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    model = Llama()
    if compress:
        quantize_(model, Float8CommConfig(emulate=True))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return trainer.run_of(model, dist.get_rank())


if __name__ == "__main__":
    trainer.main(__doc__, build, ranks=4)
