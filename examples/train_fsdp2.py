"""Trains with FSDP2, without and with compressed traffic.

torchrun --nproc-per-node 2 examples/train_fsdp2.py
torchrun --nproc-per-node 2 examples/train_fsdp2.py --recipe lossless
torchrun --nproc-per-node 2 examples/train_fsdp2.py --model distilbert/distilgpt2 --text FILE
"""

import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
import trainer
from llama import Llama
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from float8comm import Float8CommConfig, quantize_
from float8comm.distributed import set_topology

FINE_TUNING = {"rate": 1e-4, "batch": 2}


def build(
    model: nn.Module, config: Float8CommConfig | None, device: torch.device, dtype: torch.dtype
) -> trainer.Run:
    if config is not None:
        quantize_(model, config)  # the one line
    return trainer.run_of(shard(model, device, dtype), dist.get_rank())


def shard(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    lists = (m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
    for module in (*next(lists, ()), model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, dtype))
    return model


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32  # most CPUs are slow in bf16


def from_hugging_face(name: str, text: str) -> tuple[Callable[[], nn.Module], Tensor]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"cannot load --model {name}: {str(error).splitlines()[0]}")
    return lambda: AutoModelForCausalLM.from_pretrained(name).float(), torch.tensor(tokens)


def main() -> None:
    parser = trainer.options(__doc__, steps=0)
    parser.add_argument("--model", help="a Hugging Face causal language model to fine-tune")
    parser.add_argument("--recipe", default="fp8", help="fp8, accurate, 4bit, 16bit or lossless")
    args = parser.parse_args()
    try:
        config = Float8CommConfig.from_recipe_name(args.recipe)
    except ValueError as error:
        parser.error(str(error))
    config.emulate = True  # so that it runs on any GPU
    text, device = trainer.read_text(args.text), trainer.start()
    if config.weight_deltas and os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        set_topology(compress_intra_node=True)  # or the GPUs of one node would not use deltas
    if args.model:
        make, tokens = from_hugging_face(args.model, text)
        steps, settings = args.steps or 20, FINE_TUNING
    else:
        make, tokens, steps, settings = Llama, trainer.bytes_of(text), args.steps or 300, {}
    dtype = compute_dtype(device)
    trainer.compare(
        lambda compress: build(make(), config if compress else None, device, dtype),
        tokens.to(device),
        steps,
        **settings,
    )


if __name__ == "__main__":
    main()
