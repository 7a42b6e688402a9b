"""Hugging Face's Trainer under DDP.   torchrun --nproc-per-node 2 examples/with_hugging_face.py"""

import tempfile

import torch
import trainer
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from float8comm import Float8CommConfig, quantize_, track

if __name__ == "__main__":
    args = trainer.options(__doc__, steps=50).parse_args()
    rows = trainer.bytes_of(trainer.read_text(args.text)).unfold(0, 64, 64)
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))

    quantize_(model, Float8CommConfig(weight_format=None))  # DDP sends only gradients

    with tempfile.TemporaryDirectory() as output, track() as traffic:
        settings = TrainingArguments(
            output,
            max_steps=args.steps,
            learning_rate=3e-3,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        run = Trainer(model, settings, train_dataset=[{"input_ids": r, "labels": r} for r in rows])
        run.train()
    if run.is_world_process_zero():
        print(traffic)
    run.accelerator.end_training()
