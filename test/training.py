"""Steps of a small model, for comparing a compressed run with a plain one."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from llama import next_token_loss
from ranks import shared_directory
from support import error
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

from float8comm import Float8CommConfig, WireFormat, hardware, quantize_

BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.bfloat16)


def twins(model, config=None):
    """The model, and a copy that has been through ``quantize_``."""
    quantize_(twin := copy.deepcopy(model), config or Float8CommConfig())
    return model, twin


def needs_emulation():
    """Whether this rank has a GPU that lacks FP8 products with a scale for each row.

    It asks PyTorch, since a simulated GPU may lack what its generation has.
    """
    codes, scales = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(16, 1)
    if not codes.is_cuda:
        return False
    codes = codes.to(hardware.wire_dtype(WireFormat(), codes.device))
    try:
        torch._scaled_mm(codes, codes.t(), scales, scales.t(), out_dtype=torch.bfloat16)
    except RuntimeError:
        return True
    return torch.cuda.get_device_capability() < (9, 0)


def shard(model, **options):
    for layer in model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def sharded_by_transformers(**sizes):
    import transformers
    from transformers.distributed import DistributedConfig

    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    with shared_directory() as path, pytest.MonkeyPatch.context() as patch:
        # transformers moves to the GPU of that number.
        patch.setenv("LOCAL_RANK", str(torch.get_default_device().index or 0))
        transformers.LlamaForCausalLM(config).save_pretrained(path)
        dist.barrier()
        return transformers.LlamaForCausalLM.from_pretrained(
            path, distributed_config=DistributedConfig(**sizes)
        )


def tokens(seed=None, shape=(2, 16)):
    seed = dist.get_rank() if seed is None else seed
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, shape, generator=generator, device="cpu").to(
        torch.get_default_device()
    )


def step(model, optimizer=None, batch=None):
    batch = tokens() if batch is None else batch
    loss = next_token_loss(model(batch), batch)
    loss.backward()
    if optimizer is not None:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(ours, plain, limit=0.12):
    for (name, actual), expected in zip(ours.named_parameters(), plain.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            found = error(full(actual.grad), full(expected.grad))
            assert found <= limit, f"{name}: relative error {found} > {limit}"


@contextmanager
def our_warnings():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if "quantize_" in str(each.message)]


def python_reducer(model):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        return DDP(model)
