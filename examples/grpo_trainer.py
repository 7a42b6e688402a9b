"""TRL's GRPO under FSDP2, which sends each step's changes to a vLLM server through a directory.

VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \\
    --weight-transfer-config '{"backend": "float8comm"}'
torchrun --nproc-per-node 2 examples/grpo_trainer.py weights/

On one machine, give each command its own GPUs with CUDA_VISIBLE_DEVICES.
"""

import argparse
import os
import tempfile
from typing import Any

import torch
import trainer
from accelerate import ParallelismConfig
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from trl import GRPOConfig, GRPOTrainer
from trl.generation.vllm_client import VLLMClient

from float8comm.integrations.transformers import sync_to_vllm


def digits(completions: list[str], **_: Any) -> list[float]:
    """Rewards an answer for its share of digits."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="a path or an fsspec URL that both jobs can reach")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=trainer.positive, default=4)
    parser.add_argument("--output", help="where to save the trained model")
    args, on_cpu = parser.parse_args(), trainer.start(2).type == "cpu"
    if on_cpu:  # these two checks refuse CPUs, which work
        ParallelismConfig._validate_accelerator = lambda *_: None
        VLLMClient._check_weight_transfer = lambda *_: None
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
            use_vllm=True,
            vllm_mode="server",
            vllm_server_base_url=args.server,
            use_cpu=on_cpu,
            bf16=not on_cpu,
            save_strategy="no",
            report_to="none",
        )
        grpo = GRPOTrainer(
            model,
            digits,
            settings,
            train_dataset=Dataset.from_list([{"prompt": f"{n} + {n} is"} for n in range(1000)]),
            processing_class=AutoTokenizer.from_pretrained(args.model),
        )
        sync_to_vllm(grpo, args.directory)
        grpo.train()
        grpo.vllm_generation.sync_weights()  # TRL sends a step's weights only before it generates
    if args.output:
        model.save_pretrained(args.output)
    torch.distributed.destroy_process_group()
