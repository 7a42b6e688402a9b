"""A Float8CommTensor in DTensor and FSDP2.   torchrun --nproc-per-node 2 examples/fp8_tensor.py

Both send the tensor's codes and scales as they are, so it is rounded only once.
"""

import torch
import torch.distributed as dist
import trainer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from float8comm import Float8CommConfig, Float8CommTensor, quantize_, track

if __name__ == "__main__":
    device = trainer.start()
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(0)
    values = torch.randn(256 * mesh.size(), 512, device=device)
    rounded = Float8CommTensor.from_hp(values)  # FP8 codes, and a scale for each row

    with track() as traffic:
        shard = rounded.chunk(mesh.size())[dist.get_rank()]
        sharded = DTensor.from_local(shard, mesh, [Shard(0)])
        gathered = sharded.redistribute(mesh, [Replicate()]).to_local()
        assert torch.equal(gathered.dequantize(), rounded.dequantize())

        layer = nn.Linear(512, len(values), bias=False, device=device).requires_grad_(False)
        layer.weight.copy_(values)
        quantize_(layer, Float8CommConfig(store_frozen=True, emulate=True))
        fully_shard(layer)
        assert isinstance(layer.weight.to_local(), Float8CommTensor)
        batch = torch.randn(4, 512, device=device)
        torch.testing.assert_close(layer(batch), batch @ rounded.dequantize().T)

    if trainer.is_reporting():
        print(traffic)
    dist.destroy_process_group()
