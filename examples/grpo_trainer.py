"""TRL's GRPO under FSDP2, which sends its weights after each step. Run grpo_engine.py beside it.

torchrun --nproc-per-node 2 examples/grpo_trainer.py weights/
"""

import argparse
import os
import tempfile
from typing import Any

import torch
import trainer
from accelerate import ParallelismConfig
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from transformers.distributed import DistributedConfig
from trl import GRPOConfig, GRPOTrainer

from float8comm.distributed import WeightSender


class SendWeights(TrainerCallback):
    def __init__(self, sender: WeightSender) -> None:
        self.sender = sender

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.sender.send()  # on every rank


def digits(completions: list[str], **_: Any) -> list[float]:
    """Rewards an answer for its share of digits."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="a path or an fsspec URL that both jobs can reach")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=trainer.positive, default=4)
    parser.add_argument("--output", help="where to save the trained model")
    args, on_cpu = parser.parse_args(), trainer.start(2).type == "cpu"
    if on_cpu:
        ParallelismConfig._validate_accelerator = lambda *_: None  # it refuses CPUs, which work
    sharding = DistributedConfig(fsdp_size=int(os.environ["WORLD_SIZE"]))
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, distributed_config=sharding
    )
    with tempfile.TemporaryDirectory() as scratch:
        settings = GRPOConfig(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=8,
            generation_kwargs={"min_new_tokens": 8},  # so that ranks run as many forwards
            use_cpu=on_cpu,
            bf16=not on_cpu,
            save_strategy="no",
            report_to="none",
        )
        GRPOTrainer(
            model,
            digits,
            settings,
            train_dataset=Dataset.from_list([{"prompt": f"{n} + {n} is"} for n in range(1000)]),
            processing_class=AutoTokenizer.from_pretrained(args.model),
            callbacks=[SendWeights(WeightSender(model, args.directory))],
        ).train()
    if args.output:
        model.save_pretrained(args.output)
    torch.distributed.destroy_process_group()
