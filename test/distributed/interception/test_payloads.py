"""Inside a block, only activations are rounded: no parameter, gradient, input, mask or logit."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from marked_models import Calling, Stack, Sum, calls_in, compressed, own, step
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks
from support import assert_between, assert_equal, assert_near, each, gather, randn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils.flop_counter import FlopCounterMode

from float8comm import track

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.same_on_any_route]


def block_that(call):
    """Its one layer takes in a width of 256."""
    return Calling(call, nn.Linear(256, 1024, bias=False).bfloat16())


def inside_a_block(call, dtype=torch.bfloat16):
    """Returns the call's result there, and the bytes that it sent."""
    model = compressed(Stack(block_that(lambda *_: call())))
    with measured() as sent:
        result = model(torch.ones(1, dtype=dtype))
    return result, sent


def assert_exact_inside(call, dtype=torch.bfloat16):
    found, sent = inside_a_block(call, dtype)
    assert_equal(found, call())
    assert sent.traffic.bytes_sent == sent.traffic.bytes_uncompressed > 0


def assert_compressed_inside(call, dtype=torch.bfloat16):
    found, sent = inside_a_block(call, dtype)
    assert_near(found, call(), 0.08)
    assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.25, 0.55)


def gather_parameters(flat):
    dist.all_gather_into_tensor(flat, flat.chunk(2)[dist.get_rank()], async_op=True).wait()


def gather_coalesced(flat):
    with dist._coalescing_manager(async_ops=True) as calls:
        for bucket in flat.chunk(2):
            dist.all_gather_into_tensor(bucket, bucket.chunk(2)[dist.get_rank()])
    calls.wait()


def reduce_gradients(flat):
    dist.reduce_scatter_tensor(flat.chunk(2)[dist.get_rank()], flat.clone())
    dist.group.WORLD.allreduce([flat]).wait()


def exchange_inputs(flat):
    dist.all_to_all_single(flat, flat.clone(), [4096] * 2, [4096] * 2)


@parameterized.expand(each(gather_parameters, gather_coalesced, reduce_gradients, exchange_inputs))
@on_ranks(2)
def test_a_frameworks_flat_buffers(move):
    """Megatron, DeepSpeed and TorchRec make these calls from a hook on one of a block's layers."""

    def sends_only_activations(mode):
        model = compressed(Stack(nn.Sequential(Sum())))
        found, expected = (own(8192).detach() for _ in range(2))
        model.layers[0][0].register_forward_pre_hook(lambda *_: move(found))
        move(expected)
        with mode:
            assert calls_in(step, model) == {"all_reduce": 2}
        assert_equal(found, expected)

    sends_only_activations(nullcontext())
    sends_only_activations(FlopCounterMode(display=False))


def average_a_buffer_of_the_root(model):
    dist.all_reduce(model.statistics)


def average_a_new_buffer(model):
    model.layers[0].statistics = own(64, 256).detach()
    dist.all_reduce(model.layers[0].statistics)


def average_part_of_a_weight(model):
    dist.all_reduce(model.layers[1].inner.weight.data[64:])


def prefetch_into_new_memory(model):
    weight = model.layers[1].inner.weight
    weight.data = torch.empty_like(weight)
    dist.all_gather_into_tensor(weight.data, own(512, 256).detach().to(weight.dtype))


def gather_a_weight_and_then_assign_it(model):
    weight = model.layers[1].inner.weight
    dist.all_gather_into_tensor(whole := torch.empty_like(weight), weight.data[:512])
    weight.data = whole


@parameterized.expand(
    each(
        average_a_buffer_of_the_root,
        average_a_new_buffer,
        average_part_of_a_weight,
        prefetch_into_new_memory,
        gather_a_weight_and_then_assign_it,
    )
)
@on_ranks(2)
def test_the_memory_of_parameters_and_buffers(move):
    def state_and_calls(prepare):
        def forward(_, x):
            dist.all_reduce(x.clone())
            move(model)
            return x

        torch.manual_seed(dist.get_rank())
        model = Stack(block_that(forward), block_that(lambda _, x: x))
        for module in model, model.layers[0]:
            module.register_buffer("statistics", own(64, 256).detach())
        prepare(model)
        calls = []
        for dtype in torch.bfloat16, torch.float16:  # which gives every tensor new memory
            calls.append(calls_in(model.to(dtype), own(64, 256).detach()))
        return model.state_dict(), calls

    found, calls = state_and_calls(compressed)
    assert_equal(found, state_and_calls(id)[0])
    assert calls == [{"all_reduce": 1}] * 2


def gather_a_weight(model):
    weight = model.layers[0].inner.weight.data
    dist.all_gather_into_tensor(weight, weight[:512].clone())


def gather_into_a_list(model):
    dist.all_gather(list(model.statistics.chunk(2)), model.statistics[:32] * 2)


def sum_a_flat_buffer(model):
    dist.all_reduce(flat := model.statistics.flatten() + 1)
    model.statistics.copy_(flat.view(64, 256))


@parameterized.expand(
    each(
        average_a_buffer_of_the_root,
        average_part_of_a_weight,
        gather_a_weight,
        gather_into_a_list,
        sum_a_flat_buffer,
    )
)
@on_ranks(2)
def test_in_place_calls_in_a_compiled_block(move):
    """Dynamo makes them functional, and copies their results. The two models share one graph."""

    def forward(_, x):
        dist.all_reduce(x.clone())
        move(model)
        return x

    torch.compiler.reset()
    models, states = [], []
    for prepare in id, compressed:
        torch.manual_seed(dist.get_rank())
        models.append(model := Stack(block_that(forward), block_that(lambda _, x: x)))
        model.register_buffer("statistics", own(64, 256).detach())
        model.layers[0].compile(fullgraph=True, backend="aot_eager")
        prepare(model)
    for model in models:
        with track() as traffic, torch.no_grad():
            model(own(64, 256))
        states.append(model.state_dict())
    assert_equal(*states)
    assert 0 < traffic.bytes_uncompressed - traffic.bytes_sent < own(64, 256).nbytes / 2


class Whole(torch.autograd.Function):
    """Repeats a weight's shard, and gives each rank the sum of its part's gradient."""

    @staticmethod
    def forward(ctx, shard):
        return shard.repeat(2, 1)

    @staticmethod
    def backward(ctx, grad):
        dist.reduce_scatter_tensor(part := grad.new_empty(1024, 256), grad.contiguous())
        return part


@on_ranks(2)
def test_a_parameters_gradient_behind_a_cast():
    def gradient(prepare):
        torch.manual_seed(0)
        model = Stack(block_that(lambda inner, x: x.half() @ Whole.apply(inner.weight.half()).T))
        prepare(model)
        step(model)
        return model.layers[0].inner.weight.grad

    assert_equal(gradient(compressed), gradient(id))


@on_ranks(2)
def test_a_parameters_gradient():
    def forward(inner, x):
        shared = DTensor.from_local(inner.weight, mesh, [Replicate()])
        return F.linear(x, shared.to_local(grad_placements=[Partial()]))

    def gradient(prepare):
        torch.manual_seed(0)
        model = Stack(block_that(forward))
        weight = model.layers[0].inner.weight
        weight.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
        prepare(model)
        step(model)
        return weight.grad + 0

    mesh = init_device_mesh(DEVICE, (2,))
    assert_equal(gradient(compressed), gradient(id))


def gathered(x, dim=0):
    return gather(x, dim, dist.group.WORLD) + 0


def masked(*shape, lowest=-torch.inf):
    bias = own(*shape).detach()
    return bias.masked_fill(bias > 0, lowest) + bias


@parameterized.expand(
    each(
        (192, 384),  # a shard of the queries
        (2, 192, 384),
        (2, 1, 64, 128),
        (2, 1, 128, 64),  # of the keys
        (1, 2, 128, 128),  # of the heads
        (64, 2, 3, 128),  # with the queries moved to the front
        (1, 1, 192, 384),
        (32, 1, 1, 64),  # a padding mask
        (2, 16, 512),  # logits, with a padded vocabulary
        (2, 16, 1024),
    )
)
@on_ranks(2)
def test_gathered_masks_and_logits(shape):
    for lowest in -torch.inf, torch.finfo(torch.bfloat16).min:
        mask = masked(*shape, lowest=lowest)
        assert_exact_inside(lambda: gathered(mask))  # noqa: B023


@parameterized.expand(each((64, 256), (2, 32, 256), (2, 32, 128), (1, 4, 96, 64), (96, 1, 2, 256)))
@on_ranks(2)
def test_gathered_hidden_states_keys_and_values(shape):
    assert_compressed_inside(lambda: gathered(own(*shape).detach()))


@on_ranks(2)
def test_a_width_that_only_one_rank_has():
    """The ranks' shards of a layer are uneven, and the smaller is padded for a gather."""
    padded, hidden = own(64, 192).detach(), own(64, 256).detach()
    layers = nn.ModuleList([nn.Linear(256, 8), nn.Linear([192, 128][dist.get_rank()], 256)])
    model = compressed(Stack(Calling(lambda _, x: gathered(x), layers)))
    assert_equal(model(padded), gathered(padded))
    assert (calls_in(model, padded), calls_in(model, hidden)) == ({}, {"all_gather": 1})


def exchanged(x):
    return funcol.all_to_all_single(x, None, None, dist.group.WORLD) + 0


def summed(x):
    return funcol.all_reduce(x, "sum", dist.group.WORLD) + 0


@on_ranks(2)
def test_fp32_statistics_in_a_block_of_16_bits():
    """diffusers exchanges a flat log-sum-exp, and Megatron sums attention's probabilities."""
    flat, probabilities, hidden = (
        randn(*shape, seed=dist.get_rank()) for shape in [(8192,), (2, 96, 96), (64, 256)]
    )
    for call in lambda: exchanged(flat), lambda: summed(probabilities):
        assert_exact_inside(call)
        with torch.autocast(DEVICE, torch.bfloat16):
            assert_exact_inside(call, torch.float32)
        assert_compressed_inside(call, torch.float32)
    assert_compressed_inside(lambda: summed(hidden))


@on_ranks(2)
def test_fp32_heads_under_autocast():
    """A rotary embedding makes queries and keys fp32."""
    heads = randn(2, 48, 4, 64, seed=dist.get_rank())
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_compressed_inside(lambda: exchanged(heads), torch.float32)
        assert_compressed_inside(lambda: gathered(heads), torch.float32)


@on_ranks(2)
def test_an_fp32_block_that_is_called_with_keywords():
    model = compressed(Stack(block_that(lambda _, x: exchanged(x)).float()))
    flat = randn(8192, seed=dist.get_rank())
    assert calls_in(lambda: model.layers[0](x=flat)) == {"all_to_all": 1}
    model.bfloat16()
    assert calls_in(lambda: model.layers[0](x=flat)) == {}


@on_ranks(2)
def test_rows_too_narrow_for_a_scale_of_their_own():
    assert_exact_inside(lambda: exchanged(own(512, 4, 16).detach()))
    assert_compressed_inside(lambda: exchanged(own(512, 4, 64).detach()))
