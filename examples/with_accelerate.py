"""A plain Accelerate loop.   torchrun --nproc-per-node 2 examples/with_accelerate.py"""

import torch
import trainer
from accelerate import Accelerator
from llama import Llama, next_token_loss

from float8comm import Float8CommConfig, quantize_, track

if __name__ == "__main__":
    args = trainer.options(__doc__, steps=50).parse_args()
    rows = trainer.bytes_of(trainer.read_text(args.text)).unfold(0, 65, 65)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    model = Llama()

    quantize_(model, Float8CommConfig())  # the one line

    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), 3e-3), torch.utils.data.DataLoader(rows, 8)
    )
    with track() as traffic:
        for _, batch in zip(range(args.steps), batches, strict=False):
            loss = next_token_loss(model(batch[:, :-1]), batch[:, 1:])
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.3f}\n{traffic}")
    accelerator.end_training()
