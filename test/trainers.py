"""Small models and data for the trainers of transformers and TRL, on ranks of their own."""

import os

import torch
import torch.distributed as dist
from accelerate import DistributedType, ParallelismConfig
from ranks import on_own_ranks
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)
from transformers.distributed import DistributedConfig

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}


def launch(body, *args, size=2):
    """A trainer keeps process-wide state, and finds its rank in the environment."""
    assert on_own_ranks(as_under_torchrun, body, args, size=size) == [0] * size


def as_under_torchrun(body, args):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    ParallelismConfig._validate_accelerator = lambda *_: None  # it refuses CPUs, which work
    body(*args)
    dist.barrier()


def new_model(folder, kind="llama", dtype=torch.float32, **parallelism):
    """The same weights at every call."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **(EXPERTS if kind == "mixtral" else {}))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if not parallelism:
        return model
    dist.barrier()
    model.save_pretrained(folder / "start")
    dist.barrier()
    sharding = DistributedConfig(**parallelism)
    return AutoModelForCausalLM.from_pretrained(folder / "start", distributed_config=sharding)


def new_tokenizer():
    letters = Tokenizer(models.BPE({chr(code): code for code in range(256)}, []))
    return PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="\0", pad_token="\1")


def arguments(folder, kind=TrainingArguments, **options):
    defaults = {"max_steps": 4, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no"}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    settings = kind(str(folder), **defaults | quiet | options)
    if "fsdp" in options:  # Accelerate offers it only to what it takes for GPUs
        settings.distributed_state.distributed_type = DistributedType.MULTI_GPU
    return settings


def new_trainer(model, folder, **options):
    rows = torch.randint(256, (64, 32), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(model, arguments(folder, **options), train_dataset=data, eval_dataset=data[:16])


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
