"""Every kind of parallelism across nodes: its values, and the bytes that leave a node."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import wiretap
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import (
    DEVICE,
    assert_same_on_all_ranks,
    on_ranks,
    shared_directory,
    slow_on_strict,
    topology,
)
from support import assert_between, assert_equal, assert_near, each, expand, randn
from tensor_parallel import parallelize
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel as DDP
from training import BF16, assert_same_gradients, full, shard, step, tokens, twins

import float8comm.distributed as dist8
from float8comm import AutoScaling, CommState, Float8CommConfig, WireFormat

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.route_on_every_torch]

PAIRS = [0, 0, 1, 1]


def leaving(nodes, run):
    with topology(nodes), wiretap.recording() as calls:
        run()
    return wiretap.bytes_leaving_node(calls, nodes)


def bf16_bytes(model):
    return 2 * sum(parameter.numel() for parameter in model.parameters())


@parameterized.expand(each([0, 0, 0, 1, 1, 2, 2, 2], [0, 1, 1, 1, 1, 1, 1, 1], [0, 1, 2, 3] * 2))
@on_ranks(8)
def test_unequal_and_interleaved_nodes(nodes):
    every = [randn(8, 20_011, seed=rank) for rank in range(8)]
    own = every[dist.get_rank()]
    with topology(nodes):
        dist8.reduce_scatter_tensor(part := torch.empty(20_011), own)
        dist8.all_gather_into_tensor(whole := torch.empty_like(own), part)
        dist8.all_reduce(total := own.clone())
    assert_near(part, sum(every)[dist.get_rank()], 0.03)
    for result in whole, total:
        assert_near(result, sum(every), 0.042)
        assert_same_on_all_ranks(result)


@on_ranks(4)
def test_fsdp():
    plain, ours = (shard(model, mp_policy=BF16) for model in twins(Llama(256, 2)))
    step(plain)
    # Two gathers and a reduce-scatter, each half of the model at half the bytes.
    assert_between(leaving(PAIRS, lambda: step(ours)) / bf16_bytes(ours), 0.72, 0.8)
    assert_same_gradients(ours, plain)


@expand(each((2, 4)), slow=each((4, 2)))
@on_ranks(8)
def test_hsdp(shape):
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("replicate", "shard"))
    nodes = [0, 0, 1, 1] * 2 if shape == (2, 4) else [0, 0, 0, 0, 1, 1, 1, 1]
    plain, ours = (shard(m, mesh=mesh, mp_policy=BF16) for m in twins(Llama(256, 1)))
    step(plain)
    share = leaving(nodes, lambda: step(ours)) / bf16_bytes(ours)
    assert_between(share, *((1.4, 1.65) if shape == (2, 4) else (0.5, 0.54)))
    assert_same_gradients(ours, plain)
    for parameter in ours.parameters():
        assert_same_on_all_ranks(parameter.grad.to_local(), mesh["replicate"].get_group())


@on_ranks(4)
def test_ddp():
    plain, ours = map(DDP, twins(Llama(128, 2).bfloat16()))
    step(plain)
    assert_between(leaving(PAIRS, lambda: step(ours)) / bf16_bytes(ours), 0.5, 0.54)
    assert_same_gradients(ours, plain, 0.05)
    for parameter in ours.parameters():
        assert_same_on_all_ranks(parameter.grad)


@on_ranks(4)
def test_tensor_parallelism():
    plain, batch = Llama(128, 1).bfloat16(), tokens(0, (8, 128))
    ours = parallelize(copy.deepcopy(plain), init_device_mesh(DEVICE, (4,)), True, sequence=False)
    step(plain, batch=batch)
    all_reduces = 4 * batch.numel() * 128 * 2
    assert_between(leaving(PAIRS, lambda: step(ours, batch=batch)) / all_reduces, 0.5, 0.54)
    assert_same_gradients(ours, plain)


@on_ranks(8)
def test_a_pipeline_of_sharded_stages():
    mesh = init_device_mesh(DEVICE, (2, 4), mesh_dim_names=("pipeline", "data"))
    index, batch = mesh["pipeline"].get_local_rank(), tokens(mesh["data"].get_local_rank(), (4, 16))
    modules = [model.stage(index, 2) for model in twins(Llama(128, 2))]
    sent = []
    for module, kind in zip(modules, (PipelineStage, dist8.Float8CommPipelineStage), strict=True):
        torch.distributed.fsdp.fully_shard(module, mesh=mesh["data"])
        stage = kind(module, index, 2, torch.device(DEVICE), group=mesh["pipeline"].get_group())
        schedule = ScheduleGPipe(stage, 2, next_token_loss)
        run = partial(schedule.step, target=batch) if index else partial(schedule.step, batch)
        sent.append(leaving([0, 0, 1, 1, 2, 2, 3, 3], run))
    assert sent[1] < 0.35 * sent[0]
    assert_same_gradients(*modules[::-1], 0.15)


@parameterized.expand(each(shard, DDP))
@slow_on_strict
@on_ranks(4)
def test_a_resumed_run_equals_an_unbroken_one(wrap):
    format = WireFormat(torch.int4, rounding="stochastic")
    config = Float8CommConfig(grad_format=format, grad_scaling=AutoScaling(), error_feedback=True)

    def start():
        torch.manual_seed(0)
        return wrap(twins(Llama(64, 1), config)[1])

    def train(model, steps):
        for number in steps:
            step(
                model,
                torch.optim.SGD(model.parameters(), 0.5),
                tokens(10 * number + dist.get_rank()),
            )
        return [full(parameter) for parameter in model.parameters()]

    with topology(PAIRS), shared_directory() as path:
        expected, first, second = train(start(), range(4)), start(), start()
        train(first, range(2))
        dcp.save({"model": first.state_dict(), "comm": CommState(first)}, checkpoint_id=path)
        dcp.load({"model": second.state_dict(), "comm": CommState(second)}, checkpoint_id=path)
        assert_equal(train(second, range(2, 4)), expected)
