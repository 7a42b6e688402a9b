"""Expert parallelism plus FSDP2.   torchrun --nproc-per-node 4 examples/expert_parallel.py"""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import trainer
from experts import MixtureOfExperts
from llama import Llama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from float8comm import Float8CommConfig, quantize_
from float8comm.distributed import functional


def parallelize(model: Llama, compress: bool, device: torch.device) -> Llama:
    world = dist.get_world_size()
    everyone = init_device_mesh(device.type, (world,))
    mesh = init_device_mesh(device.type, (world // 2, 2), mesh_dim_names=("shard", "expert"))
    all_to_all = functional.all_to_all_single if compress else funcol.all_to_all_single_autograd
    for layer in model.layers:
        layer.feed_forward.spread_over(mesh["expert"], all_to_all)
    if compress:
        quantize_(model, Float8CommConfig(emulate=True))
    for layer in model.layers:
        experts = layer.feed_forward.experts
        fully_shard(experts, mesh=mesh["shard"], shard_placement_fn=lambda _: Shard(1))
        # An expert sees every rank's tokens, though fewer ranks shard it.
        experts.set_gradient_divide_factor(world)
        experts.set_force_sum_reduction_for_comms(True)
        fully_shard(layer, mesh=everyone)
    return fully_shard(model, mesh=everyone)


def build(compress: bool, device: torch.device) -> trainer.Run:
    model = parallelize(Llama(feed_forward=MixtureOfExperts), compress, device)
    return trainer.run_of(model, dist.get_rank())


if __name__ == "__main__":
    trainer.main(__doc__, build, ranks=4)
