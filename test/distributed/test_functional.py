"""The differentiable forms, eager and compiled."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks
from support import assert_between, assert_equal, assert_near, each, expand, gather, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from float8comm import Float8CommTensor, PerGroup, PerRow, PerTensor, WireFormat
from float8comm.distributed import functional

pytestmark = pytest.mark.off_route

EXACT = {"format": None, "grad_format": None}

# Each form, and what it gives all ranks from all ranks' inputs.
FORMS = {
    "gather rows": (
        lambda x, group, **formats: functional.all_gather_tensor(x, 0, group, **formats),
        lambda xs: [torch.cat(xs)] * 2,
    ),
    "gather columns": (
        lambda x, group, **formats: functional.all_gather_tensor(x, -1, group, **formats),
        lambda xs: [torch.cat(xs, 1)] * 2,
    ),
    "scatter": (
        lambda x, group, **formats: functional.reduce_scatter_tensor(x, "avg", 1, group, **formats),
        lambda xs: (sum(xs) / 2).chunk(2, 1),
    ),
    "reduce": (
        lambda x, group, **formats: functional.all_reduce(x, "sum", group, **formats),
        lambda xs: [sum(xs)] * 2,
    ),
    "exchange": (
        lambda x, group, **formats: functional.all_to_all_single(x, None, None, group, **formats),
        lambda xs: [torch.cat([x.chunk(2)[rank] for x in xs]) for rank in range(2)],
    ),
}


def check_form(call, whole, rows, forward_ratio=0.5, backward_ratio=0.5):
    rank = dist.get_rank()
    every = [randn(rows, 1024, seed=i, dtype=torch.bfloat16).requires_grad_() for i in range(2)]
    outputs = whole(every)
    grads = [randn(*y.shape, seed=9 + i, dtype=y.dtype) for i, y in enumerate(outputs)]
    torch.autograd.backward(outputs, grads)
    own = every[rank].detach().requires_grad_()
    call(own).backward(grads[rank])  # compiles, which writes files
    own.grad = None
    with measured() as forward:
        y = call(own)
    with measured() as backward:
        y.backward(grads[rank])
    assert_near(y, outputs[rank])
    assert_near(own.grad, every[rank].grad)
    for sent, ratio in (forward, forward_ratio), (backward, backward_ratio):
        assert sent.traffic.bytes_uncompressed >= own.nbytes // 2
        counted = sent.wire if ratio < 1 else sent.traffic.bytes_sent  # gloo may send double
        assert_between(counted / sent.traffic.bytes_uncompressed, ratio, ratio + 0.03)


@parameterized.expand(each(*FORMS))
@on_ranks(2)
def test_both_directions_are_compressed(name):
    form, whole = FORMS[name]
    group = dist.group.WORLD
    check_form(lambda x: form(x, group), whole, 256)
    check_form(lambda x: form(x, group, grad_format=None), whole, 256, backward_ratio=1)
    check_form(lambda x: form(x, group, format=None), whole, 256, forward_ratio=1)
    check_form(lambda x: form(Float8CommTensor.from_hp(x), group) * 1, whole, 256)


@expand(each(*FORMS)[:1], slow=each(*FORMS)[1:])
@on_ranks(2)
def test_compiled_with_dynamic_shapes(name):
    form, whole = FORMS[name]
    mesh = init_device_mesh(DEVICE, (2,))
    for function in (
        lambda x: form(x * 1, mesh) * 1,
        lambda x: form(Float8CommTensor.from_hp(x), mesh).dequantize(),
    ):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
        for rows in 256, 320, 400:
            check_form(compiled, whole, rows)
        assert counter.frame_count == 1


@pytest.mark.slow
@on_ranks(2)
def test_inductor():
    mesh = init_device_mesh(DEVICE, (2,))

    def function(x):
        stored = gather(Float8CommTensor.from_hp(x.detach()), 0, mesh).dequantize()
        return (functional.all_gather_tensor(x * 2, 0, mesh) + stored) / 3

    def whole(xs):
        return [(2 * torch.cat(xs) + torch.cat(xs).detach()) / 3] * 2

    check_form(torch.compile(function, fullgraph=True), whole, 256)


@parameterized.expand(each(PerRow(), PerTensor(), PerGroup(128)))
@pytest.mark.slow
@on_ranks(2)
def test_compiled_subclass_and_dtensor(granularity):
    mesh, format = init_device_mesh(DEVICE, (2,)), WireFormat(None, granularity)

    def moved(t, source, target):
        return DTensor.from_local(t, mesh, [source]).redistribute(mesh, [target]).to_local()

    for function in (
        lambda t: gather(t, 0, mesh),
        lambda t: funcol.all_reduce(t, "sum", mesh),
        lambda t: moved(t, Shard(0), Replicate()),
        lambda t: moved(t, Partial(), Shard(0)),
    ):
        for dynamic in False, True:
            torch.compiler.reset()
            counter = CompileCounterWithBackend("aot_eager")
            compiled = torch.compile(function, fullgraph=True, backend=counter, dynamic=dynamic)
            for step in range(1, 4):
                x = randn(128 + 64 * step * dynamic, 1024, seed=dist.get_rank()) * 10**step
                t = Float8CommTensor.from_hp(x.bfloat16(), format)
                with measured() as sent:
                    result = compiled(t)
                assert_equal(result.dequantize(), function(t).dequantize())
            assert_between(sent.wire / sent.traffic.bytes_uncompressed, 0.5, 0.53)
            assert counter.frame_count == 1


@on_ranks(3)
def test_a_rank_that_receives_no_rows():
    rank, rows = dist.get_rank(), [[2, 0, 5], [0, 0, 0], [3, 0, 1]]
    x = randn(sum(rows[rank]), 24, seed=rank).requires_grad_()
    y = functional.all_to_all_single(x, [r[rank] for r in rows], rows[rank], dist.group.WORLD)
    assert y.shape == ([5, 0, 6][rank], 24)
    y.square().sum().backward()
    assert_near(x.grad, 2 * x)


def check_redistributions(mesh, shape):
    choices = [Shard(0), Shard(1), Replicate(), Partial()]
    whole, weights = randn(*shape, seed=0), randn(*shape, seed=1)
    for source in itertools.product(choices, repeat=mesh.ndim):
        laid_out = [Replicate() if p.is_partial() else p for p in source]
        local = distribute_tensor(whole, mesh, laid_out, src_data_rank=None).to_local()
        x = DTensor.from_local(local, mesh, source, shape=whole.shape, stride=whole.stride())
        total = whole * 2 ** source.count(Partial()) if mesh.ndim == 2 else x.full_tensor()
        for target in itertools.product(choices[:3], repeat=mesh.ndim):
            for formats, limit in (EXACT, 1e-6), ({}, 0.08):
                x = x.detach().requires_grad_()
                y = functional.redistribute(x, mesh, target, **formats)
                assert y.placements == target
                assert_near(y.full_tensor(), total, limit)
                y.backward(distribute_tensor(weights, mesh, target, src_data_rank=None))
                assert_near(x.grad.full_tensor(), weights, limit)


@parameterized.expand(each((7, 50), (2, 33)))
@on_ranks(3)
def test_every_redistribution(shape):
    check_redistributions(init_device_mesh(DEVICE, (3,)), shape)


@parameterized.expand(each((7, 50), (2, 33)))
@pytest.mark.slow
@on_ranks(4)
def test_every_redistribution_on_two_dimensions(shape):
    check_redistributions(init_device_mesh(DEVICE, (2, 2)), shape)


@parameterized.expand(each(None, "static", "dynamic"))
@on_ranks(2)
def test_redistribute_compresses_a_partial_gradient(compiled):
    mesh = init_device_mesh(DEVICE, (2,))

    def call(x):
        whole = functional.redistribute(
            DTensor.from_local(x, mesh, [Shard(0)]), mesh, [Replicate()]
        )
        return whole.to_local(grad_placements=[Partial()]) * 1

    if compiled:
        torch.compiler.reset()
        dynamic = compiled == "dynamic"
        call = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for rows in 256, 320:
        check_form(call, FORMS["gather rows"][1], rows)


@on_ranks(2)
def test_a_second_derivative_is_refused():
    mesh, x = init_device_mesh(DEVICE, (2,)), torch.ones(4, 4, requires_grad=True)
    sharded = DTensor.from_local(x, mesh, [Shard(0)])
    for whole, expected in [
        (functional.all_gather_tensor(x, 0, mesh), 4.0),
        (functional.redistribute(sharded, mesh, [Replicate()]).to_local(), 2.0),
    ]:
        (grad,) = torch.autograd.grad(whole.square().sum(), x, create_graph=True)
        assert_near(grad.detach(), torch.full_like(x, expected))
        with pytest.raises(RuntimeError, match="differentiate twice"):
            grad.sum().backward()


@on_ranks(2)
def test_bad_input():
    mesh, x = init_device_mesh(DEVICE, (2,)), torch.ones(3, 4)
    sharded = DTensor.from_local(x, mesh, [Shard(0)])
    for call, message in [
        (lambda: functional.all_gather_tensor(x, 2, mesh), "gather_dim=2"),
        (lambda: functional.all_gather_tensor(x.int(), 0, mesh), "torch.int32"),
        (lambda: functional.reduce_scatter_tensor(x, "sum", 0, mesh), "size 3"),
        (lambda: functional.all_reduce(x, "max", mesh), "MAX"),
        (lambda: functional.all_reduce(sharded, "sum", mesh), "DTensor"),
        (lambda: functional.redistribute(sharded, mesh, [Partial()]), "Partial"),
        (lambda: functional.redistribute(sharded, mesh, [Shard(2)]), "dimensions"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
