"""DDP.   torchrun --nproc-per-node 2 examples/data_parallel.py"""

import torch
import torch.distributed as dist
import trainer
from llama import Llama
from torch.nn.parallel import DistributedDataParallel

from float8comm.distributed import compress_gradients


def build(compress: bool, device: torch.device) -> trainer.Run:
    model = DistributedDataParallel(Llama().to(device))
    if compress:
        compress_gradients(model)
    return trainer.run_of(model, dist.get_rank())


if __name__ == "__main__":
    trainer.main(__doc__, build, ranks=1)
