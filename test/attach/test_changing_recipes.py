"""A second quantize_ gives the bytes and the bits of a model that has had only that one."""

import copy
import gc
import warnings
import weakref
from itertools import product

import pytest
import torch
from ranks import measured, on_ranks, topology
from support import assert_between, assert_equal, each, expand
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torchao.quantization import FqnToConfig
from training import BF16, needs_emulation, shard, step

from float8comm import (
    AutoScaling,
    DelayedScaling,
    Float8CommConfig,
    WireFormat,
    disabled,
    quantize_,
    track,
)
from float8comm.config import RECIPES
from float8comm.distributed import DDPHookState, compress_gradients, ddp_hook
from float8comm.distributed.data_parallel import fsdp

pytestmark = [pytest.mark.route(part="state"), pytest.mark.same_on_any_route]

OPTIONS = {
    "scaled": {"weight_scaling": DelayedScaling(), "grad_scaling": AutoScaling(interval=1)},
    "feedback": {
        "grad_format": WireFormat(torch.int4, rounding="stochastic"),
        "error_feedback": True,
    },
    "matmul": {"fp8_matmul": True},
    "activations": {"activation_format": WireFormat(), "activation_min_bytes": 0},
}
WHEN = "both before", "one on each side", "both after", "steps between"


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 64)
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh()) for _ in range(2))
        )
        self.norm, self.output = nn.LayerNorm(64), nn.Linear(64, 256)

    def forward(self, x):
        return self.output(self.norm(self.layers(self.embedding(x))))


def apply(model, name):
    if name == "every matrix":
        quantize_(model, "accurate", lambda m, _: isinstance(m, nn.Linear | nn.Embedding))
    elif name == "by name":
        quantize_(model, FqnToConfig({"output": Float8CommConfig(grad_format=None)}))
    elif name in OPTIONS:
        quantize_(model, Float8CommConfig(**OPTIONS[name], emulate=needs_emulation()))
    else:
        quantize_(model, name)


def wrapped(model, kind):
    return DDP(model) if kind == "ddp" else shard(model, mp_policy=BF16)


def two_steps(model):
    """Returns the losses and this rank's parameters, and the traffic."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with measured() as sent:
        losses = [step(model, optimizer) for _ in range(2)]
    own = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    return losses + own, sent


def assert_as_fresh(first, second, kind, when):
    fresh = copy.deepcopy(changed := Biased())
    if when in ("both after", "steps between"):
        changed = wrapped(changed, kind)
    apply(changed, first)
    if when == "one on each side":
        changed = wrapped(changed, kind)
    fresh = wrapped(fresh, kind)
    if when == "steps between":
        two_steps(changed)
        with disabled():  # DDP rebuilds its buckets after a step
            two_steps(fresh)
        fresh.load_state_dict(changed.state_dict())
    apply(changed, second), apply(fresh, second)
    if when == "both before":
        changed = wrapped(changed, kind)

    (found, sent), (expected, fresh_sent) = two_steps(changed), two_steps(fresh)
    assert_equal(found, expected)
    assert_between(sent.wire / fresh_sent.wire, 0.98, 1.02)
    if kind == "ddp" and second == "lossless":  # DDP keeps a hook, whose traffic track() sees
        assert sent.traffic.bytes_sent == sent.traffic.bytes_uncompressed
    else:
        assert sent.traffic.operations == fresh_sent.traffic.operations
    for ours, theirs in zip(changed.modules(), fresh.modules(), strict=True):
        assert ours.extra_repr() == theirs.extra_repr()


QUICK = [
    ("lossless", "fp8", "fsdp"),
    ("4bit", "accurate", "ddp"),
    ("every matrix", "fp8", "fsdp"),
]
PAIRS = [
    *product(RECIPES, RECIPES),
    *product([*OPTIONS, "every matrix", "by name"], ["fp8", "lossless"]),
    *product(["lossless"], OPTIONS),
    *((name, name) for name in ("scaled", "feedback")),
]
EVERY = [(*pair, kind) for pair in PAIRS for kind in ("fsdp", "ddp")]


@expand(QUICK, slow=[case for case in EVERY if case not in QUICK])
@on_ranks(2)
def test_the_second_call_equals_a_fresh_models(first, second, kind):
    with warnings.catch_warnings(), topology(None, compress_intra_node=True):
        warnings.filterwarnings("ignore", ".*weight deltas have nothing to compress")
        for when in WHEN:
            assert_as_fresh(first, second, kind, when)


@on_ranks(2)
def test_leaving_weight_deltas_frees_their_copies():
    with topology(None, compress_intra_node=True):
        quantize_(model := Biased(), "lossless")
        step(shard(model))
        copies = [weakref.ref(group.all_gather.copy) for group in fsdp.groups_under(model)]
        quantize_(model, "fp8")
        step(model)
    assert [found() for found in copies] == [None] * 3


def rounded_in_a_step(model):
    with track(error=True) as traffic:
        step(model)
    return {(error.name, error.kind) for error in traffic.errors}


@on_ranks(2)
def test_calls_that_choose_weights_add_up():
    quantize_(model := Biased(), "fp8")
    quantize_(model, "accurate", lambda _, name: name == "output")
    quantize_(model, FqnToConfig({"embedding": Float8CommConfig()}))
    quantize_(model.layers[1], Float8CommConfig(weight_format=None))
    weights = {name for name, kind in rounded_in_a_step(shard(model)) if kind == "weight"}
    assert weights == {"embedding.weight", "layers.0.1.weight", "output.weight"}


@expand(each("fsdp"), slow=each("ddp", "hook"))
@on_ranks(2)
def test_a_format_chosen_for_gradients_outlasts_both_calls(way):
    model, config = wrapped(Biased(), "fsdp" if way == "fsdp" else "ddp"), Float8CommConfig()
    if way == "hook":
        model.register_comm_hook(DDPHookState(config=config), ddp_hook)
    else:
        compress_gradients(model, config)
    sent = set()
    for recipe in "4bit", "lossless", "fp8":
        quantize_(model, recipe)
        model.zero_grad()
        with track() as traffic:
            step(model)
        sent |= {row.bytes_sent for name, row in traffic.operations.items() if "reduce" in name}
    assert len(sent) == 1


@expand(each(copy.copy), slow=each(copy.deepcopy))
@on_ranks(2)
def test_a_copy_of_ddp_keeps_a_chosen_format_and_makes_up_none(make_copy):
    def share(model):
        with track() as traffic:
            step(model)
        return traffic.bytes_sent / traffic.bytes_uncompressed

    chosen, following = DDP(Biased()), DDP(Biased())
    compress_gradients(chosen), quantize_(following, "fp8")
    step(chosen), step(following)
    chosen, following = make_copy(chosen), make_copy(following)
    gc.collect()  # the first reducers
    quantize_(chosen, "4bit"), quantize_(following, "4bit")
    assert_between(share(chosen), 0.25, 0.28)
    assert_between(share(following), 0.14, 0.17)


@expand(each("accurate"), slow=each("fp8", "lossless"))
@on_ranks(2)
def test_stored_weights_stay_stored(recipe):
    model = Biased()
    model.layers.requires_grad_(False)
    quantize_(model, Float8CommConfig(store_frozen=True, emulate=True))
    quantize_(changed := copy.deepcopy(model), recipe)
    assert_equal(step(shard(changed)), step(shard(model)))
