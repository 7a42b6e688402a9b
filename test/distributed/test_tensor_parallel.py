import copy
from functools import partial

import pytest
import torch
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import DEVICE, assert_same_on_all_ranks, measured, on_ranks, slow_on_strict
from support import assert_between, assert_near, each, expand, randn
from tensor_parallel import parallelize
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from training import assert_same_gradients, shard, step, tokens

from float8comm import Float8CommConfig, quantize_
from float8comm.distributed import Float8CommColwiseParallel, Float8CommRowwiseParallel

pytestmark = pytest.mark.route(part="model-parallel")


def assert_halved(sent, plain_bytes):
    assert_between(sent.wire / plain_bytes, 0.5, 0.53)


@expand([(False, False), (True, False)], slow=[(False, True), (True, True)])
@on_ranks(2)
def test_llama(sequence, compiled):
    mesh, plain, batch = (
        init_device_mesh(DEVICE, (2,)),
        Llama(128, 1).bfloat16(),
        tokens(0, (8, 128)),
    )
    ours = parallelize(copy.deepcopy(plain), mesh, True, sequence=sequence)
    if compiled:
        torch.compiler.reset()
        ours.compile(fullgraph=True, backend="aot_eager")
        step(ours, batch=batch)
        ours.zero_grad()
    with measured() as forward:
        logits = ours(batch)
    with measured() as backward:
        next_token_loss(logits, batch).backward()
    assert_near(logits, plain(batch), 0.06)
    step(plain, batch=batch)
    assert_same_gradients(ours, plain)
    # Each block all-reduces twice. The embedding and the head add one more, and the logits a third.
    activation = 8 * 128 * 128 * 2
    assert_halved(forward, activation * (4 if sequence else 2))
    assert_halved(backward, activation * (3 if sequence else 2))


@parameterized.expand(each(False, True))
@slow_on_strict
@on_ranks(2)
def test_a_bare_pair_of_layers(compiled):
    plain = nn.Sequential(nn.Linear(256, 64), nn.GELU(), nn.Linear(64, 256)).bfloat16()
    plan = {"0": Float8CommColwiseParallel(), "2": Float8CommRowwiseParallel()}
    ours = parallelize_module(copy.deepcopy(plain), init_device_mesh(DEVICE, (2,)), plan)
    x, grad = (randn(1023, 256, seed=seed, dtype=torch.bfloat16) for seed in range(2))
    expected = plain(x.requires_grad_())
    (expected_grad,) = torch.autograd.grad(expected, x, grad)
    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
        torch.autograd.grad(ours(x), x, grad)
    with measured() as forward:
        y = ours(x)
    with measured() as backward:
        y.backward(grad)
    assert_near(y, expected)
    assert_near(x.grad, expected_grad)
    assert_halved(forward, x.nbytes), assert_halved(backward, x.nbytes)
    assert_same_on_all_ranks(y), assert_same_on_all_ranks(x.grad)


@on_ranks(2)
def test_gather_in_fp8_and_reduce_in_bf16():
    plain = Llama(128, 1).bfloat16()
    ours = parallelize(
        copy.deepcopy(plain), init_device_mesh(DEVICE, (2,)), True, reduce_format=None
    )
    with measured() as sent:
        step(ours, batch=tokens(0))
    gathers, sums = (sent.traffic.operations[name] for name in ("all_gather", "reduce_scatter"))
    assert_between(gathers.bytes_sent / gathers.bytes_uncompressed, 0.5, 0.53)
    assert sums.bytes_sent == sums.bytes_uncompressed > 0
    step(plain, batch=tokens(0))
    assert_same_gradients(ours, plain)


@slow_on_strict
@expand(each(True), slow=each(False))
@on_ranks(4)
def test_with_fsdp_replicated_norms_stay_identical(sequence):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
    plain, batch = Llama(64, 2), tokens(mesh["data"].get_local_rank())
    ours = parallelize(copy.deepcopy(plain), mesh["tensor"], True, sequence=sequence)
    quantize_(ours, Float8CommConfig())
    step(shard(plain, mesh=mesh["data"]), batch=batch)
    with measured() as sent:
        step(shard(ours, mesh=mesh["data"]), batch=batch)
    assert sent.traffic.bytes_sent < 0.4 * sent.traffic.bytes_uncompressed
    assert_same_gradients(ours, plain, 0.2)
    optimizer = torch.optim.AdamW(ours.parameters(), 1e-2)
    for _ in range(3):
        step(ours, optimizer, batch)
    for name, parameter in ours.named_parameters():
        if "norm" in name:
            assert_same_on_all_ranks(parameter.to_local(), mesh["tensor"].get_group())


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_compiled_blocks_that_are_recomputed(selective):
    if torch.__version__.startswith("2.13"):
        pytest.skip("PyTorch 2.13 cannot compile this with its own styles either")
    torch.compiler.reset()
    plain, batch = Llama(64, 1), tokens(0)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    options = {"context_fn": contexts} if selective else {}
    ours = parallelize(copy.deepcopy(plain), init_device_mesh(DEVICE, (2,)), True)
    ours.layers[0] = torch.compile(
        checkpoint_wrapper(ours.layers[0], **options), fullgraph=True, backend="aot_eager"
    )
    step(ours, batch=batch), step(plain, batch=batch)
    assert_same_gradients(ours, plain)
    with measured() as sent:
        step(ours, batch=batch)
    assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.25, 0.27)
    assert_between(sent.traffic.bytes_sent / sent.wire, 0.8, 1)
