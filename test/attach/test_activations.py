"""``activation_format``: one ``quantize_`` reaches PyTorch's own collectives inside a model."""

import copy
import pickle
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from llama import Llama, next_token_loss
from marked_models import (
    ALONE,
    BothWays,
    Calling,
    Stack,
    Sum,
    calls_in,
    compressed,
    compressed_calls,
    own,
    step,
)
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks, slow_on_strict
from stock_styles import WITHOUT_HEAD, block_step, calls_of, everything, parallel_block
from support import assert_between, assert_equal, assert_near, each, expand, gather
from tensor_parallel import parallelize
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental._context_parallel import _attention as ring
from torch.utils.checkpoint import checkpoint
from torchao.quantization import FqnToConfig
from torchao.quantization import quantize_ as torchao_quantize_
from training import tokens

from float8comm import (
    Float8CommConfig,
    WireFormat,
    dequantize_,
    disabled,
    quantize_,
    track,
)

pytestmark = pytest.mark.route(part="collectives")


class Headed(Stack):
    def __init__(self, sequence):
        *layers, head = parallel_block(sequence)
        super().__init__(nn.Sequential(*layers))
        self.head = head

    def forward(self, x):
        return self.head(super().forward(x))


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_tensor_parallelism_but_not_the_head(sequence):
    exact, _ = block_step(model := Headed(sequence), nullcontext())
    with everything(exclude=[model.head]):
        expected, in_context = block_step(model, nullcontext())
    found, sent = block_step(compressed(model), nullcontext())
    assert_equal(found, expected)
    for pair in zip(found, exact, strict=True):
        assert_near(*pair, 0.08)
    assert not torch.equal(found[0], exact[0])
    assert_between(sent.wire / in_context.wire, 0.99, 1.01)
    assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.5, 0.54)
    assert sequence or calls_of(sent.traffic) == {"all_reduce": WITHOUT_HEAD["all_reduce"]}


def compile_blocks(model):
    for block in model.layers:
        block.compile(fullgraph=True, backend="aot_eager")


def wrap_blocks(model):
    for index, block in enumerate(model.layers):
        model.layers[index] = torch.compile(block, fullgraph=True, backend="aot_eager")


def checkpoint_blocks(model):
    for index, block in enumerate(model.layers):
        model.layers[index] = checkpoint_wrapper(block)


def compile_whole(model):
    model.compile(backend="aot_eager")


@slow_on_strict
@expand(
    [(False, None), (True, None), (True, checkpoint_blocks)],
    slow=[(False, compile_blocks), (False, wrap_blocks), (False, compile_whole)],
)
@on_ranks(2)
def test_a_llama_that_is_parallelized_and_wrapped_afterwards(sequence, wrap):
    def gradient(prepare):
        torch.manual_seed(0)
        model = parallelize(prepare(Llama(128, 2).bfloat16()), mesh, False, sequence=sequence)
        torch.compiler.reset()
        wrap and wrap(model)
        with measured() as sent:
            next_token_loss(model(batch), batch).backward()
        return model.layers[0].attention.wq.weight.grad.full_tensor(), sent

    mesh = init_device_mesh(DEVICE, (2,))
    batch = torch.arange(1024).view(4, 256) % 251
    expected, plain = gradient(lambda model: model)
    found, sent = gradient(compressed)
    assert_near(found, expected, 0.1)
    assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.5, 0.54)
    assert sent.wire < (0.7 if sequence else 0.54) * plain.wire  # the head's logits stay exact


class Block(nn.Module):
    def __init__(self, sequence):
        super().__init__()
        self.inner = parallel_block(sequence)[:-1]

    def forward(self, x):
        return self.inner(x)


@slow_on_strict
@expand(
    [(True, compile_blocks), (False, wrap_blocks)],
    slow=[(False, compile_blocks), (True, wrap_blocks)],
)
@on_ranks(2)
def test_blocks_that_are_compiled_whole(sequence, wrap):
    expected, plain = block_step(Stack(Block(sequence)), nullcontext())
    wrap(model := compressed(Stack(Block(sequence))))
    for _ in range(2):
        found, sent = block_step(model, nullcontext())
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, 0.08)
    assert_between(sent.wire / sent.traffic.bytes_uncompressed, 0.5, 0.54)
    assert sent.wire <= 0.54 * plain.wire


@parameterized.expand(each(False, True))
@slow_on_strict
@on_ranks(2)
def test_a_sequential_block_that_is_compiled_in_place(is_compiled_first):
    torch.compiler.reset()
    expected, plain = block_step(model := Stack(nn.Sequential(Sum(), Sum())), nullcontext())
    for prepare in [compressed, compile_blocks][:: -1 if is_compiled_first else 1]:
        prepare(model)
    found, sent = block_step(model, nullcontext())
    assert_near(found[0], expected[0], 0.1)
    assert compressed_calls(sent.traffic) == {"all_reduce": 4}
    assert_between(sent.wire / plain.wire, 0.5, 0.54)
    dequantize_(model)
    assert_equal(block_step(model, nullcontext())[0][0], expected[0])


@on_ranks(2)
def test_a_whole_model_in_one_graph_is_refused():
    model = compressed(Calling(lambda inner, x: inner(x), Sum()))
    with pytest.raises(Exception, match="compile the blocks one by one"):
        torch.compile(model, fullgraph=True, backend="eager")(own(64, 256))


@on_ranks(4)
def test_beside_fsdp():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize(Llama(128, 1), mesh["tp"], False, sequence=False)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    quantize_(model, ALONE)
    with track() as traffic:
        model(tokens()).sum().backward()
    rows = traffic.operations
    assert rows["all_reduce"].bytes_sent < 0.27 * rows["all_reduce"].bytes_uncompressed
    assert all(row.bytes_sent == row.bytes_uncompressed for n, row in rows.items() if "fsdp" in n)


class LanguageModel(nn.Module):
    """Its head gathers masked logits, and its loss sums statistics across the vocabulary."""

    def __init__(self):
        super().__init__()
        self.after, self.generator, self.scorer = Sum(), Gather(), Sum()
        self.body = Stack(nn.Sequential(Sum()))

    def forward(self, x, repeats=1):
        for _ in range(repeats):
            hidden = self.body(BothWays.apply(x))
            logits = self.generator(x.detach().index_fill(1, torch.arange(3), -torch.inf))
        return hidden, logits, self.after(x), self.scorer(x), BothWays.apply(x)


class Gather(nn.Module):
    def forward(self, x):
        return gather(x, 0, dist.group.WORLD) + 0


@on_ranks(2)
def test_all_that_lies_outside_the_blocks_stays_exact():
    x, model = own(64, 256), compressed(LanguageModel())
    expected = LanguageModel()(x)
    with track() as traffic:
        found = model(x)
        sum(out.sum() for out in found).backward()
        Sum()(x)
    assert compressed_calls(traffic) == {"all_reduce": 2}
    assert_equal(found[1:], expected[1:])
    assert calls_in(model, x, 3) == {"all_reduce": 3}
    assert calls_in(model.body, x) == {"all_reduce": 1}  # as trainers call a backbone


@on_ranks(2)
def test_blocks_that_arrive_afterwards():
    def block():
        return nn.Sequential(Sum())

    model = compressed(Calling(lambda inner, x: inner(x), Stack(block())))
    model.inner.layers.append(block())
    assert calls_in(step, model) == {"all_reduce": 4}
    model.inner.layers[0] = Calling(lambda inner, x: inner(inner(x)), Sum())
    assert calls_in(step, model) == {"all_reduce": 6}
    model.inner = Stack(block(), block(), Sum())
    assert calls_in(step, model) == {"all_reduce": 4}
    model.inner.layers = nn.ModuleList(map(checkpoint_wrapper, model.inner.layers[:1]))
    assert calls_in(model, own(64, 256)) == {"all_reduce": 1}
    assert model.inner.layers[0]._forward_hooks
    dequantize_(model.inner.layers[0]._checkpoint_wrapped_module)
    assert not calls_in(step, model) and not any(m._forward_hooks for m in model.modules())


@on_ranks(2)
def test_a_new_format_does_not_reach_a_forward_that_is_repeated():
    def gradient(between):
        model = compressed(Calling(partial(checkpoint, use_reentrant=False), Sum()))
        loss = model(x := own(64, 256)).sum()
        between(model)
        loss.backward()
        return x.grad

    other = replace(ALONE, activation_format=WireFormat(torch.int4))
    assert_equal(gradient(lambda model: quantize_(model, other)), gradient(id))


class TwoModels(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.reference = LanguageModel(), LanguageModel()

    def forward(self, x):
        return self.policy(x), self.reference(x)


@on_ranks(2)
def test_a_reference_is_rounded_as_its_policy():
    with track() as traffic:
        assert_equal(*compressed(TwoModels())(own(64, 256)))
    assert compressed_calls(traffic) == {"all_reduce": 2}


@parameterized.expand([(inside, kind) for inside in (False, True) for kind in (False, True)])
@on_ranks(2)
def test_checkpointing_repeats_what_forward_did(is_inside, use_reentrant):
    def gradient(call):
        def with_own_sum(inner, x):
            return call(lambda x: inner(BothWays.apply(x)), x)

        model = Calling(with_own_sum, Sum())
        model = compressed(nn.Sequential(model) if is_inside else model)
        with track() as traffic:
            model(x := own(64, 256)).sum().backward()
        return x.grad, calls_of(traffic)["all_reduce"]

    expected, calls = gradient(lambda function, x: function(x))
    found, more_calls = gradient(partial(checkpoint, use_reentrant=use_reentrant))
    assert_equal(found, expected)
    assert (calls, more_calls) == ((4, 6) if is_inside else (2, 3))


class Ulysses(nn.Module):
    """Swaps a shard of the sequence for a shard of the heads, which have 32 elements, and back."""

    def __init__(self, flattens):
        super().__init__()
        self.flattens = flattens

    def swapped(self, x):
        sent = x.flatten() if self.flattens else x
        return funcol.all_to_all_single_autograd(sent, None, None, dist.group.WORLD).view(x.shape)

    def forward(self, x):
        return self.swapped(self.swapped(x).sin()) + 0


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_ulysses(flattens):
    def run(model):
        with measured() as sent:
            out = model(x := own(2, 4096, 4, 32))
            out.backward(x.detach())
        return out, x.grad + 0, sent.wire

    config = Float8CommConfig(activation_format=WireFormat())  # each run has 1 MiB
    quantize_(model := nn.Sequential(Ulysses(flattens)), config)
    expected, found = run(Ulysses(flattens)), run(model)
    assert_near(found[0], expected[0]), assert_near(found[1], expected[1], 0.09)
    assert_between(found[2] / expected[2], 0.5, 0.54)


class _Ring(torch.autograd.Function):
    """PyTorch's ring attention has no rule for a CPU, but runs with its flash kernels."""

    @staticmethod
    def forward(ctx, *inputs):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse, *_ = ring._templated_ring_attention(dist.group.WORLD, 2, flash, *inputs)
        ctx.save_for_backward(*inputs, out, lse)
        return out

    @staticmethod
    def backward(ctx, grad):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        arguments = dist.group.WORLD, 2, flash, grad, "grad_out", *ctx.saved_tensors, False
        return ring._templated_ring_attention_backward(*arguments, dropout_p=0.0)[:3]


class RingAttention(nn.Module):
    def forward(self, x):
        return _Ring.apply(*x)


@parameterized.expand(each("ALL_TO_ALL", "ALL_GATHER"))
@on_ranks(4, gloo_only="it runs on the CPU's attention kernels")
def test_ring_attention(rotation):
    def run(model):
        with measured() as forward:
            out = model(x := own(3, 1, 8, 256, 64))
        with track() as backward:
            out.backward(x[0].detach())
        return out, x.grad, forward.wire, calls_of(backward)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ring._cp_options, "rotate_method", ring._RotateMethod[rotation])
        patch.setattr(ring._cp_options, "enable_load_balance", False)
        expected, found = run(RingAttention()), run(compressed(nn.Sequential(RingAttention())))
    assert_near(found[0], expected[0], 0.08), assert_near(found[1], expected[1], 0.08)
    assert_between(found[2] / expected[2], 0.5, 0.54)
    assert found[3]["all_to_all (exact)"] >= 4 and "all_to_all" not in found[3]


@on_ranks(2)
def test_turning_it_off():
    model = Stack(nn.Sequential(Sum(), nn.Linear(256, 256).bfloat16()), nn.Sequential(Sum()))
    model.layers[0].append(nn.Sequential(Sum(), nn.Linear(256, 256).bfloat16()))
    assert calls_in(step, compressed(model)) == {"all_reduce": 6}
    for context in disabled(), everything(format=None), everything(exclude=[model]):
        with context:
            assert not calls_in(step, model)
    dequantize_(model.layers[0][2])
    assert calls_in(step, model) == {"all_reduce": 4}
    dequantize_(model.layers[1])
    assert calls_in(step, model) == {"all_reduce": 2}
    assert calls_in(step, compressed(model)) == {"all_reduce": 6}
    quantize_(model, "accurate")
    assert not calls_in(step, model) and "int8" in repr(model)
    dequantize_(compressed(model))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@on_ranks(2)
def test_copies_keep_it():
    model = compressed(nn.Sequential(Sum(), Sum()))
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert calls_in(step, other) == {"all_reduce": 4}


class Failing(Sum):
    error = None

    def forward(self, x):
        if self.error:
            raise self.error
        return super().forward(x)


@parameterized.expand(each(RuntimeError, KeyboardInterrupt, SystemExit))
@on_ranks(2)
def test_a_forward_that_was_cut_short_leaves_nothing_compressed(error):
    model = compressed(nn.Sequential(Failing()))
    model[0].error = error
    try:
        step(model)
    except error:  # while the traceback still holds the block's frames
        assert not calls_in(BothWays.apply, own(64, 256)) and not calls_in(step, Sum())
        model[0].error = None
    assert calls_in(step, model) == {"all_reduce": 2} and not calls_in(step, Sum())


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_between_a_forward_and_its_backward_it_waits_for_the_next(use_reentrant):
    def gradient(between):
        torch.manual_seed(0)
        block = nn.Sequential(Sum(), nn.Linear(256, 256), Sum()).bfloat16()
        model = Calling(partial(checkpoint, use_reentrant=use_reentrant), block)
        for module in block, model:
            fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)))
        loss = model(x := own(64, 256)).sum()
        between(model)
        loss.backward()
        return x.grad, calls_in(step, model)

    config = Float8CommConfig(emulate=True, activation_format=WireFormat(), activation_min_bytes=0)
    found, calls = gradient(lambda model: quantize_(model, config))
    assert_equal(found, gradient(id)[0])
    assert {"all_reduce", "fsdp all_gather"} <= set(calls)


def test_bad_arguments():
    model = nn.Sequential(nn.Linear(8, 8))
    for error, match, call in [
        (TypeError, "activation_format", lambda: Float8CommConfig(activation_format="fp8")),
        (ValueError, "negative", lambda: Float8CommConfig(activation_min_bytes=-1)),
        (ValueError, "unknown recipe", lambda: quantize_(model, "fp9")),
        (ValueError, "whole model", lambda: quantize_(model, FqnToConfig({"0": ALONE}))),
        (ValueError, "whole model", lambda: torchao_quantize_(model, ALONE)),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert not model[0]._forward_pre_hooks
