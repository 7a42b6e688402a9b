"""Ulysses with FSDP2.   torchrun --nproc-per-node 2 examples/context_parallel.py"""

import torch
import torch.distributed as dist
import trainer
from llama import Attention, Llama
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.fsdp import fully_shard

from float8comm import Float8CommConfig, WireFormat, quantize_


def exchanged(x: Tensor, split: int, join: int) -> Tensor:
    """Shares one dimension out among the ranks, and puts another together."""
    parts = torch.stack(x.chunk(dist.get_world_size(), split))
    return torch.cat(all_to_all_single_autograd(parts, None, None, dist.group.WORLD).unbind(), join)


class UlyssesAttention(Attention):
    """Each rank has a part of every sequence, and attends over all of it with some of the heads."""

    def attend(self, *inputs: Tensor) -> Tensor:
        mixed = super().attend(*(exchanged(x, split=2, join=1) for x in inputs))
        return exchanged(mixed, split=1, join=2)


def build(compress: bool, device: torch.device) -> trainer.Run:
    model = Llama()
    for block in model.layers:
        block.attention = UlyssesAttention(model.embedding.embedding_dim)
    model.to(device)
    if compress:
        # This model's messages are far under the default of 1 MiB.
        quantize_(
            model,
            Float8CommConfig(activation_format=WireFormat(), activation_min_bytes=0, emulate=True),
        )
    for module in (*model.layers, model):
        fully_shard(module)
    run = trainer.run_of(model, data_rank=0)

    def loss(*batch: Tensor) -> Tensor:
        return run.loss(*(rows.chunk(dist.get_world_size(), 1)[dist.get_rank()] for rows in batch))

    return run._replace(loss=loss)


if __name__ == "__main__":
    trainer.main(__doc__, build, ranks=2)
