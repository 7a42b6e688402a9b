"""No scale is shared between tokens, so changing later ones leaves earlier ones' bits alone.

Every tensor has the shape (n, 2, width). Each pair is an earlier token and a later one, so each
earlier token has a changed one on both sides.
"""

from functools import cache, partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from parameterized import parameterized
from ranks import DEVICE, ON_GLOO, on_ranks, topology
from support import (
    PER_ROW,
    assert_between,
    assert_equal,
    assert_near,
    each,
    expand,
    gather,
    randn,
    rounded_flat,
)
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import float8comm.distributed as dist8
from float8comm import MXFP8, NVFP4, Float8CommConfig, PerGroup, WireFormat, quantize_, track
from float8comm.distributed import functional
from float8comm.distributed.transport.state import GroupState

pytestmark = pytest.mark.route(part="model-parallel")

WIDTHS = [64, 80, 576, 2880, 7168]
# Each with its most bytes at those widths, as a share of bf16's, and the most error on any route.
FORMATS = {
    "default": (WireFormat(), 0.54, 0.07),
    "rows": (PER_ROW, 0.54, 0.07),
    "rotated": (WireFormat(torch.int8, rotate=True), 0.63, 0.02),
    "int4": (WireFormat(torch.int4, PerGroup(32), rounding="stochastic"), 0.33, 0.3),
    "MXFP8": (MXFP8, 0.53, 0.07),
    "NVFP4": (NVFP4, 0.33, 0.2),
}
SAME_NOISE = mock.patch.object(GroupState, "next_seed", lambda _: (0, 0))


@cache
def mesh():
    return init_device_mesh(DEVICE, (dist.get_world_size(),))


class Exchange(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x) * 1


class Model(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(*layers)])

    def forward(self, x):
        return self.blocks[0](x)


def with_activation_format(model, format):
    if format is not None:
        options = {"weight_format": None, "grad_format": None, "activation_min_bytes": 0}
        quantize_(model, Float8CommConfig(activation_format=format, **options))
    return model


def two_layers(width, between, styles=(ColwiseParallel, RowwiseParallel), **options):
    torch.manual_seed(0)
    model = Model(nn.Linear(width, 24, bias=False), nn.Linear(24, width, bias=False)).bfloat16()
    plan = {
        "blocks.0.0": styles[0](input_layouts=between, **options),
        "blocks.0.1": styles[1](output_layouts=between, **options),
    }
    return parallelize_module(model, mesh(), plan)


def styled(width, format, between):
    styles = dist8.Float8CommColwiseParallel, dist8.Float8CommRowwiseParallel
    return two_layers(width, between, styles, gather_format=format, reduce_format=format)


def stock_exchange(x, received=None, sent=None):
    return funcol.all_to_all_single_autograd(x, received, sent, dist.group.WORLD)


def dispatched(x, exchange):
    """Sends all but one pair of tokens to the next rank, and so nothing to a third."""
    rank, ranks, tokens = dist.get_rank(), dist.get_world_size(), x.flatten(0, 1)
    sent, received = [0] * ranks, [0] * ranks
    sent[rank] = received[rank] = 2
    sent[(rank + 1) % ranks] = received[rank - 1] = len(tokens) - 2
    return exchange(tokens, received, sent).view(x.shape)


def intercepted(call):
    return lambda width, format: with_activation_format(Model(Exchange(call)), format)


def form(call, *args, on_pairs=True):
    def make(width, format):
        group = mesh()

        def collective(x, *splits):
            return call(x, *args, *splits, group, format=format, grad_format=format)

        return collective if on_pairs else lambda x: dispatched(x, collective)

    return make


# Each makes a differentiable function, given a width and a format.
ROUTES = {
    "tensor parallelism": lambda w, f: with_activation_format(two_layers(w, Replicate()), f),
    "sequence parallelism": lambda w, f: with_activation_format(two_layers(w, Shard(0)), f),
    "Ulysses": intercepted(stock_exchange),
    "experts": intercepted(lambda x: dispatched(x, stock_exchange)),
    "styles": lambda w, f: styled(w, f, Replicate()),
    "sequence styles": lambda w, f: styled(w, f, Shard(0)),
    "all_reduce": form(functional.all_reduce, "sum"),
    "all_gather": form(functional.all_gather_tensor, 0),
    "reduce_scatter": form(functional.reduce_scatter_tensor, "avg", 0),
    "all_to_all": form(functional.all_to_all_single, None, None),
    "uneven all_to_all": form(functional.all_to_all_single, on_pairs=False),
}


def pairs(count, width, seed, *, changed):
    x = randn(count, 2, width, seed=seed + dist.get_rank(), dtype=torch.bfloat16)
    if changed:
        # So large that even a shared power of two, as in MXFP8, would cost a neighbour its bits.
        x[:, 1] = 37_000 * x[:, 1].flip(-1)
    return x


def both_ways(function, count, width, *, changed=False):
    x = pairs(count, width, 0, changed=changed).requires_grad_()
    with SAME_NOISE:
        out = function(x)
        (grad,) = torch.autograd.grad(out, x, pairs(len(out), width, 100, changed=changed))
    return out.detach() + 0, grad + 0


def assert_tokens_apart(run, exact, name):
    """``run`` gives a list of results, and ``exact`` is that list without compression."""
    _, share, limit = FORMATS[name]
    with track() as traffic:
        first = run(changed=False)
    for found, changed, expected in zip(first, run(changed=True), exact, strict=True):
        assert_equal(changed[:, 0], found[:, 0])
        assert not torch.equal(changed[:, 1], found[:, 1])
        assert_near(found, expected, limit)
    assert_between(traffic.bytes_sent / traffic.bytes_uncompressed, 0.25, share)


def check(route, name, width, numel, *, compiled=False):
    ranks, function = dist.get_world_size(), ROUTES[route](width, FORMATS[name][0])
    count = (numel // (2 * width * ranks) + 1) * ranks
    if compiled:
        torch.compiler.reset()
        compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
        if isinstance(function, Model):
            function.blocks[0] = compile(function.blocks[0])
        else:
            function = compile(function)
    exact = both_ways(ROUTES[route](width, None), count, width)
    try:
        assert_tokens_apart(partial(both_ways, function, count, width), exact, name)
    except AssertionError as error:
        raise AssertionError(f"{route}: {error}") from error


QUICK = [("default", 576), ("MXFP8", 80), ("NVFP4", 256)]
OTHERS = [case for case in product(FORMATS, WIDTHS) if case not in QUICK]


@expand(QUICK, slow=OTHERS)
@on_ranks(3)
def test_every_route(name, width):
    for route in ROUTES:
        check(route, name, width, 1 << 15)


@expand([], slow=list(product(["default", "MXFP8", "NVFP4"], [80, 2880])))
@on_ranks(3)
def test_in_several_chunks(name, width):
    for route in "all_reduce", "all_gather", "all_to_all", "uneven all_to_all":
        check(route, name, width, 3 << 20 if ON_GLOO else 1 << 18)


@expand([], slow=each(*ROUTES))
@on_ranks(2)
def test_compiled(route):
    check(route, "default", 576, 1 << 15, compiled=True)


@expand([("NVFP4", 80)], slow=list(product(FORMATS, [64, 576])))
@on_ranks(4)
def test_in_two_levels(name, width):
    for nodes, in_node in ("aabb", True), ("aabb", False), ("aaab", False):
        with topology(list(nodes), compress_intra_node=in_node):
            for route in "all_reduce", "all_gather", "reduce_scatter":
                function = ROUTES[route](width, FORMATS[name][0])
                first, changed = (both_ways(function, 100, width, changed=c) for c in (False, True))
                exact = both_ways(ROUTES[route](width, None), 100, width)
                assert_equal([x[:, 0] for x in changed], [x[:, 0] for x in first])
                assert_near(torch.cat(first), torch.cat(exact), FORMATS[name][2])
                assert not torch.equal(first[0], exact[0])


@expand(each("MXFP8"), slow=each(*(name for name in FORMATS if name != "MXFP8")))
@on_ranks(3)
def test_tokens_that_the_ranks_cannot_share_evenly(name):
    """A small all-reduce takes one step. In a larger one, up to two tokens are left over."""
    for width, count in product([64, 80, 576], [1, 100, 101, 102, 103]):
        function = ROUTES["all_reduce"](width, FORMATS[name][0])
        first, changed = (both_ways(function, count, width, changed=c)[0] for c in (False, True))
        assert_equal(changed[:, 0], first[:, 0])
        exact = both_ways(ROUTES["all_reduce"](width, None), count, width)[0]
        assert_near(first[-1], exact[-1], 1.5 * FORMATS[name][2])


class Shifted(nn.Module):
    """The gradient of its shift is that of its output."""

    def __init__(self, like):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros_like(like))

    def forward(self, x):
        return x + self.shift


@expand(QUICK, slow=OTHERS)
@on_ranks(2)
def test_a_pipeline(name, width):
    rank, format = dist.get_rank(), FORMATS[name][0]

    def run(changed, format=format):
        x = pairs(8, width, 0, changed=changed)
        # Unless it is named, an output with such large values counts as a mask.
        module, options = Shifted(x), {"format": format, "grad_format": format, "outputs": [0]}
        stage = dist8.Float8CommPipelineStage(module, rank, 2, torch.device(DEVICE), **options)
        schedule = pipelining.ScheduleGPipe(stage, 1, lambda out, grad: (out * grad).sum())
        with SAME_NOISE:
            out = schedule.step(target=x) if rank else schedule.step(x)
        return [out.detach() if rank else module.shift.grad]

    assert_tokens_apart(run, run(False, None), name)


@expand(
    [("default", 0.52)], slow=[("rows", 0.57), ("rotated", 0.57), ("int4", 0.32), ("NVFP4", 0.38)]
)
@on_ranks(3)
def test_a_flattened_tensor(name, share):
    """Ring attention sends such tensors. The default format travels as MXFP8."""
    world = dist.group.WORLD
    for call in (
        lambda x: funcol.all_reduce(x, "sum", world),
        lambda x: gather(x, 0, world),
        lambda x: funcol.permute_tensor(x, [1, 2, 0], world),
    ):
        layer = Exchange(lambda x, call=call: call(x.flatten()).view(-1, 2, 96))
        model = with_activation_format(Model(layer), FORMATS[name][0])
        with track() as traffic, SAME_NOISE:
            first, changed = (model(pairs(200, 96, 0, changed=c)) for c in (False, True))
        assert_equal(changed[:, 0], first[:, 0])
        assert_near(first, layer(pairs(200, 96, 0, changed=False)), FORMATS[name][2])
        assert_between(traffic.bytes_sent / traffic.bytes_uncompressed, share - 0.02, share)


@on_ranks(2)
def test_a_token_keeps_its_bits_wherever_others_are_routed():
    for width, format in product([80, 576], [WireFormat(), MXFP8, NVFP4]):
        x, back = pairs(8, width, 0, changed=False).flatten(0, 1), []
        for staying in 1, 6:
            splits = [staying, 16 - staying][:: 1 - 2 * dist.get_rank()]
            there = functional.all_to_all_single(x, splits, splits, mesh(), format=format)
            back.append(functional.all_to_all_single(there, splits, splits, mesh(), format=None))
        assert_equal(*back)
        assert not torch.equal(back[0], x)


@parameterized.expand([(1, 1.0), (4, 1.0), (8, 0.75), (16, 0.625)])
@on_ranks(2)
def test_a_narrow_row_has_its_own_scale_or_travels_exact(width, share):
    for route in "all_reduce", "all_gather", "all_to_all", "uneven all_to_all":
        function = ROUTES[route](width, WireFormat())
        with track() as traffic:
            first, changed = (both_ways(function, 1024, width, changed=c) for c in (False, True))
        assert_equal([x[:, 0] for x in changed], [x[:, 0] for x in first])
        exact = both_ways(ROUTES[route](width, None), 1024, width)
        assert_near(first[0], exact[0], 0.06 * (share < 1))
        assert_between(traffic.bytes_sent / traffic.bytes_uncompressed, share, share + 0.01)


@on_ranks(2)
def test_ranks_may_view_a_buffer_differently_in_the_drop_in_calls_and_the_context():
    every = [randn(16, 576, seed=rank) for rank in range(2)]
    for call in dist8.all_reduce, dist8.compress_collectives(None, min_bytes=0)(dist.all_reduce):
        x = every[dist.get_rank()].clone()
        call(x.view(-1) if dist.get_rank() else x)
        assert_equal(x, sum(map(rounded_flat, every)))


@on_ranks(2, gloo_only="only gloo compares the ranks' calls")
def test_tokens_of_different_widths_are_refused():
    x = torch.ones([(4, 160), (8, 80)][dist.get_rank()])
    with pytest.raises(ValueError, match="disagree"):
        functional.all_to_all_single(x, None, None, mesh())
