"""Lightning with FSDP2.   torchrun --nproc-per-node 2 examples/with_lightning.py"""

import os

import lightning
import torch
import trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from llama import Llama, next_token_loss
from torch import Tensor
from torch.distributed.fsdp import fully_shard

from float8comm import Float8CommConfig, track
from float8comm.integrations.lightning import Float8CommCallback


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Llama()

    def configure_model(self) -> None:
        for module in (*self.model.layers, self.model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, rows: Tensor) -> Tensor:
        return next_token_loss(self.model(rows[:, :-1]), rows[:, 1:])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


if __name__ == "__main__":
    args = trainer.options(__doc__, steps=50).parse_args()
    rows = trainer.bytes_of(trainer.read_text(args.text)).unfold(0, 65, 65)
    ranks = int(os.environ.get("WORLD_SIZE", 2))
    lightning.seed_everything(0)
    run = lightning.Trainer(
        strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
        callbacks=[Float8CommCallback(Float8CommConfig(emulate=True))],  # the one line
        devices=ranks,
        max_steps=args.steps,
        logger=False,
        enable_checkpointing=False,
    )
    with track() as traffic:
        run.fit(LanguageModel(), torch.utils.data.DataLoader(rows, batch_size=8))
    run.print(traffic)
