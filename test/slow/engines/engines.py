"""What the tests of Megatron, DeepSpeed, TorchRec and ColossalAI share.

Only the ranks import those packages, since each needs stand-ins to run on a CPU.
"""

import importlib.util
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn

from float8comm import Float8CommConfig, WireFormat

WIDTH, STEPS = 256, 20
# With no smallest size, nothing stays exact merely because these models are small.
ACTIVATIONS_ALONE = Float8CommConfig(
    weight_format=None, grad_format=None, activation_format=WireFormat(), activation_min_bytes=0
)


def needs(package):
    is_missing = not importlib.util.find_spec(package)
    return pytest.mark.skipif(is_missing, reason="needs requirements/engines.txt")


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def batches(steps=STEPS, dtype=torch.float32):
    random = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(steps, 8, WIDTH, generator=random).to(dtype)


@contextmanager
def warns_once(*words):
    """Expects one warning of ours, which has all these words. With no words, it expects none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [str(each.message) for each in caught if "quantize_" in str(each.message)]
    assert len(found) == bool(words) and all(word in found[0] for word in words), found


def assert_compressed(traffic, *operations):
    """These rows must have about a quarter of fp32's bytes."""
    for name in operations:
        row = traffic.operations[name]
        assert 0.25 < row.bytes_sent / row.bytes_uncompressed < 0.3, traffic
