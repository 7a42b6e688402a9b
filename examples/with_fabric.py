"""Lightning Fabric with FSDP2.   torchrun --nproc-per-node 2 examples/with_fabric.py"""

import os

import torch
import trainer
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from llama import Llama, next_token_loss
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from float8comm import Float8CommConfig, quantize_, track


def parallelize(model: Llama, mesh: DeviceMesh) -> Llama:
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


if __name__ == "__main__":
    args = trainer.options(__doc__, steps=50).parse_args()
    rows = trainer.bytes_of(trainer.read_text(args.text)).unfold(0, 65, 65)
    ranks = int(os.environ.get("WORLD_SIZE", 2))
    strategy = ModelParallelStrategy(parallelize, data_parallel_size=ranks, tensor_parallel_size=1)
    fabric = Fabric(strategy=strategy, devices=ranks)
    fabric.launch()
    fabric.seed_everything(0)
    model = Llama()

    quantize_(model, Float8CommConfig(emulate=True))  # the one line

    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 3e-3))
    batches = fabric.setup_dataloaders(torch.utils.data.DataLoader(rows, 8))
    with track() as traffic:
        for _, batch in zip(range(args.steps), batches, strict=False):
            loss = next_token_loss(model(batch[:, :-1]), batch[:, 1:])
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    fabric.print(f"loss {loss.item():.3f}\n{traffic}")
