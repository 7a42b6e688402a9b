"""DDP and ``replicate()`` get their hook, however and whenever they first run."""

import copy
import gc
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from parameterized import parameterized
from ranks import measured, on_ranks
from support import assert_between, each
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torchao.quantization import quantize_ as torchao_quantize_
from training import (
    our_warnings,
    shard,
    step,
    tokens,
    twins,
)

import float8comm.distributed as dist8
from float8comm import (
    CommState,
    DelayedScaling,
    Float8CommConfig,
    _compat,
    quantize_,
    track,
)

pytestmark = pytest.mark.off_route
DELAYED = Float8CommConfig(grad_scaling=DelayedScaling(), weight_scaling=DelayedScaling())


@parameterized.expand(each("model", "layer", "late", "late parts", "torchao", "gradients"))
@on_ranks(2)
def test_replicate(way):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    model = model[0] if way == "layer" else model
    if way in ("model", "layer"):
        quantize_(model, DELAYED)
    elif way == "torchao":
        torchao_quantize_(model, DELAYED)
    replicate(model, init_sync=False)
    if way.startswith("late"):
        with patch.object(_compat.ddp, "_replicated", {}):  # as if we had not seen it start
            model(torch.ones(128)).sum().backward()
        (quantize_ if way == "late" else torchao_quantize_)(model, DELAYED)
    elif way == "gradients":
        dist8.compress_gradients(model, DELAYED)
    with measured() as sent, our_warnings() as found:
        model(torch.randn(128) + dist.get_rank()).sum().backward()
    assert_between(sent.wire / sum(p.nbytes for p in model.parameters()), 0.25, 0.29)
    assert not found
    assert set(CommState(model).state_dict()["scaling"]["replicate"]) == set(model.state_dict())


@parameterized.expand(each("early", "copied", "late", "late and inner", "hook"))
@on_ranks(2)
def test_a_rank_with_no_batch_at_all(way):
    plain, ours = twins(Llama(32, 1))
    model = DDP(ours if way in ("early", "copied") else plain)
    if way == "copied":
        model = copy.deepcopy(model)
    elif way == "hook":
        model.register_comm_hook(dist8.DDPHookState(), dist8.ddp_hook)
    elif way != "early":
        quantize_(model if way == "late" else plain, Float8CommConfig())
    with track() as traffic, model.join():
        for _ in range(2 * dist.get_rank()):
            step(model)
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_a_first_batch_that_runs_no_quantized_module():
    class Towers(nn.ModuleList):
        def forward(self, x):
            return self[dist.get_rank()](x)

    model = Towers([nn.Linear(64, 64), nn.Linear(64, 64)])
    quantize_(model[0], Float8CommConfig())
    with track() as traffic:
        (model := DDP(model, find_unused_parameters=True))(torch.ones(64)).sum().backward()
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_no_gradient_format_leaves_ddps_hook_free():
    step(model := DDP(twins(Llama(32, 1), Float8CommConfig(grad_format=None))[1]))
    model.register_comm_hook(None, fp16_compress_hook)
    assert step(model).isfinite()


@on_ranks(2)
def test_one_rank_evaluates_alone_with_gradients_on():
    model = DDP(twins(Llama(32, 1))[1]).eval()
    if dist.get_rank() == 0:
        model(tokens())
    dist.barrier()
    with track() as traffic:
        step(model.train())
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_a_first_forward_in_inference_mode():
    model = DDP(
        twins(Llama(32, 1), Float8CommConfig(error_feedback=True, grad_scaling=DelayedScaling()))[1]
    )
    with torch.inference_mode():
        model(tokens())
    with track() as traffic:
        step(model, torch.optim.SGD(model.parameters(), 0.1)), step(model)
    assert traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_a_parameter_that_ddp_ignores_is_left_alone():
    model = nn.Sequential(nn.Linear(64, 64))
    model[0].wide = nn.Linear(4, 4).double()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.wide.weight", "0.wide.bias"])
    quantize_(model, Float8CommConfig())
    with track() as traffic:
        (model := DDP(model))(torch.ones(64)).sum().backward()
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_copying_and_exporting_a_replica_that_has_run():
    model = DDP(twins(Llama(32, 1))[1])
    step(model), step(model)
    other = twins(Llama(32, 1).requires_grad_(False), Float8CommConfig(store_frozen=True))[1]
    CommState(shard(other))  # it is yet to be audited, which must not happen inside an export
    with pytest.warns(UserWarning, match="forgets quantize_"):
        torch.export.export(model.module.norm, (torch.ones(32),))
    model = copy.copy(model)
    gc.collect()  # the first reducer
    with track() as traffic:
        step(model)
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed
