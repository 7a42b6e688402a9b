"""Inductor's CUDA graphs, which ``mode="reduce-overhead"`` records at a function's second call."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from ranks import on_ranks
from stock_styles import calling, calls_of, everything
from support import assert_near, randn
from torch import nn
from torch._inductor import cudagraph_trees
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import float8comm.distributed as dist8
from float8comm import Float8CommConfig, Float8CommTensor, WireFormat, quantize_, track
from float8comm.distributed import functional

pytestmark = [pytest.mark.gpu, pytest.mark.off_route]
on_gpus = on_ranks(2, backend="nccl")

STEPS = 4  # a warm-up, a recording and replays
ACTIVATIONS = Float8CommConfig(
    weight_format=None, grad_format=None, activation_format=WireFormat(), activation_min_bytes=0
)


def run(function, step):
    x = randn(8, 256, seed=10 * step + dist.get_rank()).requires_grad_()
    torch.compiler.cudagraph_mark_step_begin()
    with track() as traffic, torch._inductor.config.patch(compile_threads=1):  # no pool to start
        y = function(x) + 0
        if y.requires_grad:
            y.backward(randn(*y.shape, seed=step))
    return [y.detach()] + ([] if x.grad is None else [x.grad.clone()]), traffic


def check_steps(eager, compiled, context=nullcontext, *, has_graphs=True):
    """Each step must give the eager values, and send the same bytes."""
    for step in range(STEPS):
        with context():  # the compiled one first, so that it is the one to cache the tables
            (found, sent), (expected, wanted) = run(compiled, step), run(eager, step)
        for pair in zip(found, expected, strict=True):
            assert_near(*pair, 0.005)  # far less than FP8's error
        assert calls_of(sent) == calls_of(wanted) and sent.bytes_sent == wanted.bytes_sent
    manager = cudagraph_trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    assert (manager is not None and any(manager.get_roots())) == has_graphs
    return sent


def compile_afresh(function):
    torch.compiler.reset()
    return torch.compile(function, mode="reduce-overhead", fullgraph=True)


def check(function, *context, **options):
    sent = check_steps(function, compile_afresh(function), *context, **options)
    assert 0 < sent.bytes_sent < 0.3 * sent.bytes_uncompressed


def functional_forms(x):
    group = dist.group.WORLD
    x = functional.all_gather_tensor(x * 2, 0, group)
    x = functional.all_to_all_single(x * 2, None, None, group)
    x = functional.reduce_scatter_tensor(x, "sum", 0, group)
    return functional.all_reduce(x * 2, "avg", group) * 2


@on_gpus
def test_the_functional_forms():
    check(functional_forms)


@pytest.mark.slow
@on_gpus
def test_without_partitions_inductor_records_no_graph():
    with torch._inductor.config.patch(graph_partition=False):
        check(functional_forms, has_graphs=False)


@on_gpus
def test_the_subclass_and_a_drop_in_call():
    def function(x):
        dist8.broadcast(x := x.detach() * 2, 0)
        dist8.all_reduce(x)
        stored = funcol.all_reduce(Float8CommTensor.from_hp(x * 2), "sum", dist.group.WORLD)
        return stored.dequantize() * 2

    check(function)


def pair_of_layers(colwise, rowwise):
    layers = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 256))
    mesh = init_device_mesh("cuda", (2,))
    return parallelize_module(layers.requires_grad_(False), mesh, {"0": colwise(), "2": rowwise()})


@pytest.mark.slow
@on_gpus
def test_the_styles():
    check(calling(pair_of_layers(dist8.Float8CommColwiseParallel, dist8.Float8CommRowwiseParallel)))


@on_gpus
def test_one_graph_serves_inside_and_outside_the_context():
    def function(x):
        group = dist.group.WORLD
        first, second = funcol.all_reduce_coalesced([x.detach() * 2, x.detach() * 4], "sum", group)
        return funcol.all_gather_tensor(first + second, 0, group) * 2

    stock = compile_afresh(function)  # which Inductor's cache must not hand out below
    for step in range(STEPS):
        run(stock, step)
    compiled = compile_afresh(function)
    sent = check_steps(function, compiled, everything)
    assert 0 < sent.bytes_sent < 0.3 * sent.bytes_uncompressed
    assert check_steps(function, compiled).bytes_sent == 0


class Sum(nn.Module):
    def forward(self, x):
        return funcol.all_reduce(x.detach() * 2, "sum", dist.group.WORLD) * 2


@on_gpus
def test_a_reference_model_shares_its_graph_with_a_policy():
    reference, policy = (nn.Sequential(Sum()) for _ in range(2))
    quantize_(policy, ACTIVATIONS)
    torch.compiler.reset()
    for model in reference, policy:
        model[0].compile(mode="reduce-overhead", fullgraph=True)
    for step in range(STEPS):
        ((exact,), unseen), ((found,), sent) = run(reference, step), run(policy, step)
        assert_near(found, exact)
        assert unseen.bytes_sent == 0 < sent.bytes_sent < 0.3 * sent.bytes_uncompressed


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = pair_of_layers(ColwiseParallel, RowwiseParallel)

    def forward(self, x):
        return self.layers(x) * 2


@on_gpus
def test_activation_format():
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(nn.Sequential(Block(), Block()))
        quantize_(models[-1], ACTIVATIONS)
    torch.compiler.reset()
    for block in models[1]:
        block.compile(mode="reduce-overhead", fullgraph=True)
    sent = check_steps(*models)
    assert calls_of(sent) == {"all_reduce": 4}
