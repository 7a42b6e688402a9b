"""The options of ``fully_shard``."""

import pytest
import torch
from compressed_runs import MATMUL, check, small
from llama import Llama
from parameterized import parameterized
from ranks import measured, on_ranks
from support import each
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from training import BF16, assert_same_gradients, shard, step, twins

from float8comm import NVFP4, Float8CommConfig, WireFormat

pytestmark = pytest.mark.off_route


@parameterized.expand(each(None, MATMUL))
@on_ranks(2)
def test_cpu_offload(config):
    check(
        [shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False)) for model in small(config)]
    )


@parameterized.expand(each(True, False, 2))
@on_ranks(4)
def test_reshard_after_forward(value):
    check([shard(model, reshard_after_forward=value) for model in small()])
    if value == 2:
        with pytest.raises(ValueError, match="reshard_after_forward=True"):
            step(shard(small(MATMUL)[1], reshard_after_forward=2))


@parameterized.expand(each(WireFormat(), WireFormat(torch.int8, rotate=True), NVFP4))
@on_ranks(4)
def test_backward_sees_forwards_weights_after_resharding_to_fewer_ranks(format):
    config = Float8CommConfig(weight_format=format, grad_format=None)
    kept, resharded = (
        shard(twins(Llama(64, 1), config)[1], mp_policy=BF16, reshard_after_forward=value)
        for value in (False, 2)
    )
    resharded.load_state_dict(kept.state_dict())
    gathered = []
    for model in kept, resharded:
        with measured() as sent:
            step(model)
        gathered.append(sent.traffic.operations["fsdp all_gather"])
    assert_same_gradients(resharded, kept, 0)
    again = gathered[1].bytes_sent - gathered[0].bytes_sent
    whole = gathered[1].bytes_uncompressed - gathered[0].bytes_uncompressed
    assert 0 < again < whole if format == WireFormat() else again == whole


@on_ranks(2)
def test_layers_sharded_as_a_list_or_without_their_root():
    for model in (models := small()):
        fully_shard(list(model.layers))
        fully_shard(model)
    check(models)
    for model in (models := small()):
        for layer in model.layers:
            fully_shard(layer)
    check(models)
