"""Steps of a small model, for comparing a compressed run with a plain one."""

import copy

import torch
import torch.distributed as dist
from llama import next_token_loss
from support import error
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from float8comm import Float8CommConfig, quantize_

BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.bfloat16)


def twins(model, config=None):
    """The model, and a copy that has been through ``quantize_``."""
    quantize_(twin := copy.deepcopy(model), config or Float8CommConfig())
    return model, twin


def shard(model, **options):
    for layer in model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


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
