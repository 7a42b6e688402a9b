"""Modules that issue collectives, for the tests of ``activation_format``."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from stock_styles import calls_of
from support import randn
from torch import nn

from float8comm import Float8CommConfig, WireFormat, quantize_, track

ALONE = Float8CommConfig(
    weight_format=None, grad_format=None, activation_format=WireFormat(), activation_min_bytes=0
)


def compressed(model):
    quantize_(model, ALONE)
    return model


def calls_in(call, *args):
    with track() as traffic:
        call(*args)
    return compressed_calls(traffic)


def compressed_calls(traffic):
    return {name: n for name, n in calls_of(traffic).items() if "exact" not in name}


class Sum(nn.Module):
    """Sends one all-reduce forward, and one backward."""

    def forward(self, x):
        return BothWays.apply(x).sin()


class BothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return funcol.all_reduce(x, "sum", dist.group.WORLD) + 0

    @staticmethod
    def backward(ctx, grad):
        return funcol.all_reduce(grad.contiguous(), "sum", dist.group.WORLD) + 0


def own(*shape):
    return randn(*shape, seed=dist.get_rank(), dtype=torch.bfloat16).requires_grad_()


def step(model):
    model(own(64, 256)).sum().backward()


class Calling(nn.Module):
    def __init__(self, call, inner):
        super().__init__()
        self.call, self.inner = call, inner

    def forward(self, x):
        return self.call(self.inner, x)


class Stack(nn.Module):
    """Its blocks are the outermost modules that it calls, as in torchtitan."""

    def __init__(self, *blocks):
        super().__init__()
        self.layers = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.layers:
            x = block(x)
        return x
