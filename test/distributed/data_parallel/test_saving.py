"""Copies and checkpoints of a model under FSDP2 or DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from compressed_runs import MATMUL, check, small
from llama import Llama
from parameterized import parameterized
from ranks import on_ranks, shared_directory
from support import assert_equal, each
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from training import full, shard, step, tokens

from float8comm import Float8CommConfig, quantize_

pytestmark = pytest.mark.off_route


@on_ranks(2)
def test_deep_copies_stay_compressed():
    plain, ours = small()
    check([shard(copy.deepcopy(plain)), shard(copy.deepcopy(ours))])
    step(ours := DDP(ours))
    check([DDP(plain), copy.deepcopy(ours)])


@parameterized.expand(each(None, MATMUL))
@on_ranks(2)
def test_load_state_dict_with_assign(config):
    plain, ours = small(config)
    ours.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    shard(plain), shard(ours)
    for _ in range(2):  # before and after the first forward
        ours.load_state_dict({k: v.clone() for k, v in plain.state_dict().items()}, assign=True)
        check([plain, ours])


def test_checkpoints_move_between_plain_and_compressed_models_and_worlds(tmp_path):
    save_on_two_ranks(tmp_path)
    load_on_three_ranks(tmp_path)


@on_ranks(2)
def save_on_two_ranks(path):
    model = shard(small()[1])
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    dcp.save(get_model_state_dict(model), checkpoint_id=path / "sharded")
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert all(type(tensor) is torch.Tensor for tensor in whole.values())
    if dist.get_rank() == 0:
        torch.save(whole, path / "whole")
        assert b"float8comm" not in (path / "whole").read_bytes()


@on_ranks(3)
def load_on_three_ranks(path):
    whole = torch.load(path / "whole", weights_only=True)
    assert len(whole["layers.0.attention.wq.weight"].unique()) > 16_000  # not rounded
    plain, ours, matmul = (shard(model) for model in (*small(), small(MATMUL)[1]))
    dcp.load(plain.state_dict(), checkpoint_id=path / "sharded")
    with shared_directory() as again:
        dcp.save(plain.state_dict(), checkpoint_id=again)
        dcp.load(ours.state_dict(), checkpoint_id=again)
    set_model_state_dict(matmul, dict(whole), options=StateDictOptions(full_state_dict=True))
    for model in plain, ours, matmul:
        step(model)
        assert_equal({name: full(tensor) for name, tensor in model.state_dict().items()}, whole)


@on_ranks(2)
def test_a_checkpoint_of_stored_frozen_weights():
    def build(seed):
        torch.manual_seed(seed)
        quantize_(model := Llama(64, 1).requires_grad_(False), Float8CommConfig(store_frozen=True))
        return shard(model)

    saved, loaded = build(0), build(1)
    with shared_directory() as path:
        dcp.save(saved.state_dict(), checkpoint_id=path)
        dcp.load(loaded.state_dict(), checkpoint_id=path)
    assert_equal(loaded(tokens()), saved(tokens()))
