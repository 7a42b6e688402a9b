"""Hugging Face's Trainer.   torchrun --nproc-per-node 2 examples/with_hugging_face.py

It runs under DDP, or with --fsdp-size and --tp-size under transformers' own sharding.
"""

import tempfile

import torch
import trainer
from accelerate import ParallelismConfig
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

from float8comm import track
from float8comm.integrations.transformers import enable

if __name__ == "__main__":
    parser = trainer.options(__doc__, steps=50)
    parser.add_argument("--fsdp-size", type=trainer.positive, default=1)
    parser.add_argument("--tp-size", type=trainer.positive, default=1)
    parser.add_argument("--recipe", default="accurate", help="float8comm's")
    args = parser.parse_args()
    rows = trainer.bytes_of(trainer.read_text(args.text)).unfold(0, 64, 64)
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))
    if not torch.cuda.is_available():
        ParallelismConfig._validate_accelerator = lambda *_: None  # it refuses CPUs, which work
    if args.fsdp_size * args.tp_size > 1:
        sharding = DistributedConfig(fsdp_size=args.fsdp_size, tp_size=args.tp_size)
        model = LlamaForCausalLM.from_pretrained(
            None, config=model.config, state_dict=model.state_dict(), distributed_config=sharding
        )

    with tempfile.TemporaryDirectory() as output, track() as traffic:
        settings = TrainingArguments(
            output,
            max_steps=args.steps,
            learning_rate=3e-3,
            per_device_train_batch_size=32,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        run = Trainer(model, settings, train_dataset=[{"input_ids": r, "labels": r} for r in rows])

        enable(run, args.recipe)  # the one line

        run.train()
    if run.is_world_process_zero():
        print(traffic)
    run.accelerator.end_training()
