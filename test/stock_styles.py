"""A block under PyTorch's own parallel styles, for the tests of compress_collectives."""

from contextlib import nullcontext
from functools import partial

import torch
from ranks import DEVICE, measured
from support import assert_between, assert_equal, assert_near, randn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from float8comm.distributed import compress_collectives

everything = partial(compress_collectives, None, min_bytes=0)
WITH_HEAD = {"all_reduce": 3, "all_gather": 1}
WITHOUT_HEAD = {"all_reduce": 2, "all_reduce (exact)": 1, "all_gather (exact)": 1}


def calls_of(traffic):
    return {name: row.calls for name, row in traffic.operations.items()}


def parallel_block(sequence):
    """Its ``head`` gathers its output, and sums its input's gradient."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.norm, model.up, model.act = nn.LayerNorm(256), nn.Linear(256, 128), nn.GELU()
    model.down, model.head = nn.Linear(128, 256), nn.Linear(256, 256)
    between = Shard(1) if sequence else Replicate()
    plan = {
        "up": ColwiseParallel(input_layouts=between),
        "down": RowwiseParallel(output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    } | ({"norm": SequenceParallel()} if sequence else {})
    torch.compiler.reset()
    return parallelize_module(model.bfloat16(), init_device_mesh(DEVICE, (2,)), plan)


def calling(model):
    """The compiler would not start at ``Sequential``'s own forward."""
    return lambda x: model(x)


def block_step(model, context):
    x = randn(2, 256, 256, seed=1, dtype=torch.bfloat16).requires_grad_()
    with measured() as sent, context:
        out = model(x)
        (grad,) = torch.autograd.grad(out, x, torch.ones_like(out).cumsum(-1).sin())
        results = [out.detach() + 0, grad + 0]
    return results, sent


def assert_halved_only_inside(model):
    exact, plain = block_step(model, nullcontext())
    found, sent = block_step(model, everything())
    for pair in zip(found, exact, strict=True):
        assert_near(*pair, 0.08)
    assert not any("exact" in name for name in sent.traffic.operations)
    assert_between(sent.wire / sent.traffic.bytes_uncompressed, 0.5, 0.54)
    assert sent.wire <= 0.54 * plain.wire
    assert_equal(block_step(model, nullcontext())[0], exact)
