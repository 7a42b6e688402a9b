"""A load starts a policy's scales afresh, unless a CommState is loaded too."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from llama import Llama
from parameterized import parameterized
from ranks import assert_same_on_all_ranks, on_ranks, shared_directory
from support import assert_equal, each, expand
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP
from training import assert_same_gradients, shard, step, tokens

from float8comm import CommState, DelayedScaling, Float8CommConfig, disabled, quantize_

pytestmark = [pytest.mark.route(part="state"), pytest.mark.same_on_any_route]

DELAYED = Float8CommConfig(weight_scaling=DelayedScaling(), grad_scaling=DelayedScaling())


def made(wrap=shard, factor=1.0):
    torch.manual_seed(0)
    quantize_(model := Llama(32, 1), DELAYED)
    torch._foreach_mul_([p.detach() for p in model.parameters()], factor)
    return wrap(model)


def train(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        step(model, optimizer)
    return model


def evaluate(model):
    with torch.no_grad():
        logits = model(tokens())
    if not isinstance(model, DDP):
        model.reshard()
    return logits


def histories(model):
    scaling = CommState(model).state_dict()["scaling"]
    return {(kind, name): own["history"] for kind in scaling for name, own in scaling[kind].items()}


@pytest.mark.streams
@expand(
    [(shard, "in place", 1.5), (shard, "and a new optimiser", 1.5), (DDP, "load_state_dict", 1.5)],
    slow=[(shard, "load_state_dict", 1.5), (shard, "assign", 1.5), (shard, "in place", 1e-3)],
)
@on_ranks(2)
def test_a_loaded_model_equals_a_fresh_one(wrap, way, factor):
    model, fresh = train(made(wrap)), made(wrap, factor)
    evaluate(model)
    if way == "in place":
        with shared_directory() as path:
            dcp.save(fresh.state_dict(), checkpoint_id=path)
            dcp.load(model.state_dict(), checkpoint_id=path)
    else:
        model.load_state_dict(copy.deepcopy(fresh.state_dict()), assign=way == "assign")
    if way == "and a new optimiser":  # this steps it once, to make its state
        get_optimizer_state_dict(model, torch.optim.AdamW(model.parameters()))
    assert_equal(evaluate(model), evaluate(fresh))
    train(model), train(fresh)
    assert_equal(histories(model), histories(fresh))
    step(model), step(fresh)
    assert_same_gradients(model, fresh, 0)


@parameterized.expand(each("before", "after"))
@on_ranks(2)
def test_a_comm_state_that_is_loaded_too_is_kept(order):
    model, saved = train(made()), train(made(factor=1.5))
    loads = [
        lambda: CommState(model).load_state_dict(CommState(saved).state_dict()),
        lambda: get_optimizer_state_dict(model, torch.optim.AdamW(model.parameters())),
        lambda: model.load_state_dict(saved.state_dict()),
    ]
    for load in loads if order == "before" else reversed(loads):
        load()
    found = histories(train(model, 1))
    assert_equal(found, histories(train(saved, 1)))
    assert {int(history.count_nonzero()) for history in found.values()} == {3}


@on_ranks(2)
def test_optimisers_are_no_load_and_a_write_restarts_only_its_weight():
    model = made()
    parameters, weight = list(model.parameters()), model.layers[0].attention.wq.weight
    optimizers = [torch.optim.SGD(parameters[start::2], 0.1) for start in range(2)]

    def both():
        step(model)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()

    both(), disabled()(both)(), both()
    if dist.get_rank() == 1:
        weight.data.to_local().mul_(2)
    both()
    for (_, name), history in histories(model).items():
        assert history.count_nonzero() == (1 if "wq" in name else 3), name
        assert_same_on_all_ranks(history)
