"""Layers that replace or extend ``nn.Linear`` are compressed as it is."""

import pytest
import torch
from llama import Llama
from ranks import on_ranks
from support import assert_equal
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from training import assert_same_gradients, shard, step

from float8comm import (
    Float8CommConfig,
    Float8CommTensor,
    quantize_,
    track,
)

pytestmark = pytest.mark.off_route


@on_ranks(2)
def test_layers_that_torchao_replaces_keep_their_config():
    first, second = Llama(64, 1), Llama(64, 1)
    second.load_state_dict(first.state_dict())
    options = {
        "config": Float8LinearConfig(emulate=True),
        "module_filter_fn": lambda _, name: name != "output",
    }
    quantize_(first, Float8CommConfig())
    convert_to_float8_training(first, **options)
    quantize_(convert_to_float8_training(second, **options), Float8CommConfig())
    sent = []
    for model in first, second:
        with track() as traffic:
            step(shard(model))
        sent.append(traffic.operations["fsdp all_gather"])
    assert sent[0] == sent[1] and sent[0].bytes_sent < 0.5 * sent[0].bytes_uncompressed
    assert_same_gradients(first, second, 0)


@on_ranks(2)
def test_a_linear_layer_with_its_own_forward_multiplies_in_fp8():
    class Doubled(nn.Linear):
        def forward(self, x):
            assert isinstance(self.weight, Float8CommTensor)
            return 2 * nn.functional.linear(x, self.weight)

    own, stock = Doubled(32, 32, bias=False), nn.Linear(32, 32, bias=False)
    stock.load_state_dict(own.state_dict())
    for layer in own, stock:
        quantize_(layer, Float8CommConfig(fp8_matmul=True))
    x = torch.randn(4, 32)
    assert_equal(fully_shard(own)(x), 2 * fully_shard(stock)(x))
