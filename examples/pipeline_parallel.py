"""Pipeline parallelism.   torchrun --nproc-per-node 2 examples/pipeline_parallel.py"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import trainer
from llama import Llama, next_token_loss
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from float8comm.distributed import Float8CommPipelineStage


def pipelined(
    module: nn.Module,
    compress: bool,
    device: torch.device,
    group: dist.ProcessGroup | None = None,
    data_rank: int = 0,
    **formats: Any,
) -> trainer.Run:
    index, count = dist.get_rank(group), dist.get_world_size(group)
    kind = partial(Float8CommPipelineStage, **formats) if compress else PipelineStage
    schedule = Schedule1F1B(kind(module, index, count, device, group=group), count, next_token_loss)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        run = schedule.step if torch.is_grad_enabled() else schedule.eval
        losses: list[Tensor] = []
        if index < count - 1:
            run(inputs) if index == 0 else run()
            return torch.zeros(())
        run(target=targets, losses=losses)
        return torch.stack(losses).mean().detach()

    return trainer.Run(module.parameters(), loss, data_rank)


def build(compress: bool, device: torch.device) -> trainer.Run:
    stages = dist.get_world_size()
    return pipelined(
        Llama(layers=stages).stage(dist.get_rank(), stages).to(device), compress, device
    )


if __name__ == "__main__":
    trainer.main(__doc__, build, ranks=2)
