"""A model whose traffic is left exact says so once, with advice that works."""

import copy
import re

import pytest
import torch
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks
from support import each
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torchao.quantization import quantize_ as torchao_quantize_
from training import (
    our_warnings,
    python_reducer,
    shard,
    sharded_by_transformers,
    step,
    tokens,
    twins,
)

import float8comm.distributed as dist8
from float8comm import (
    Float8CommConfig,
    WireFormat,
    quantize_,
)

pytestmark = pytest.mark.off_route


def tensor_parallel(model, mesh, colwise=ColwiseParallel, rowwise=RowwiseParallel):
    plan = {"w1": colwise(), "w3": colwise(), "w2": rowwise()}
    parallelize_module(model.layers[0].feed_forward, mesh, plan)
    return model


@parameterized.expand(
    [
        ("unwrapped", "compressed none of it"),
        ("compiled", "compressed none of it"),
        ("compiled copy", "compressed none of it"),
        ("container", "compressed none of it"),
        ("tensor", "feed_forward.w[123].weight is a DTensor"),
        ("tensor and fsdp", "is a DTensor"),
        ("torchao's quantize_", "is a DTensor"),
        ("python reducer", "Python reducer"),
        ("fsdp", None),
        ("hsdp", None),
        ("ddp", None),
        ("our styles", None),
        ("our styles and fsdp", None),
    ]
)
@on_ranks(4)
def test_a_model_that_is_left_exact_says_so_once(way, message):
    torch.compiler.reset()
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
    ours = dist8.Float8CommColwiseParallel, dist8.Float8CommRowwiseParallel
    model = Llama(32, 1)
    (torchao_quantize_ if "torchao" in way else quantize_)(
        nn.ModuleList(model.layers) if way == "container" else model, Float8CommConfig()
    )
    model = {
        "unwrapped": lambda: model,
        "compiled": lambda: torch.compile(model, backend="eager", fullgraph=True),
        "compiled copy": lambda: torch.compile(copy.deepcopy(model), backend="eager"),
        "container": lambda: model,
        "tensor": lambda: tensor_parallel(model, mesh["tensor"]),
        "torchao's quantize_": lambda: tensor_parallel(model, mesh["tensor"]),
        "tensor and fsdp": lambda: shard(tensor_parallel(model, mesh["tensor"]), mesh=mesh["data"]),
        "python reducer": lambda: python_reducer(model),
        "fsdp": lambda: shard(model),
        "hsdp": lambda: shard(model, mesh=mesh),
        "ddp": lambda: DDP(model),
        "our styles": lambda: tensor_parallel(model, mesh["tensor"], *ours),
        "our styles and fsdp": lambda: shard(
            tensor_parallel(model, mesh["tensor"], *ours), mesh=mesh["data"]
        ),
    }[way]()
    with our_warnings() as found:
        for _ in range(3):
            step(model, batch=tokens(0))
    assert len(found) == bool(message), found
    remedy = "compress_collectives" if way == "python reducer" else "activation_format"
    assert not message or (re.search(message, found[0]) and remedy in found[0])


def simple_fsdp(model, mesh):
    """As torchtitan's: each parameter is a shard, and reading it gathers it."""

    def gathered(module):
        whole = module._parameters["weight"].redistribute(placements=[Replicate()])
        return whole.to_local(grad_placements=[Partial("avg")])

    for module in model.modules():
        if hasattr(module, "weight"):
            module.weight = nn.Parameter(
                distribute_tensor(module.weight.detach(), mesh, [Shard(0)])
            )
            module.__class__ = type("SimpleFSDP", (type(module),), {"weight": property(gathered)})
    return model


@parameterized.expand(each("tensor", "simple fsdp", "python reducer"))
@on_ranks(2)
def test_the_call_that_the_warning_names_works(way):
    mesh = init_device_mesh(DEVICE, (2,))
    wrap = {"tensor": tensor_parallel, "simple fsdp": simple_fsdp}.get(
        way, lambda m, _: python_reducer(m)
    )
    bare, inside = (wrap(twins(Llama(128, 1))[1], mesh) for _ in range(2))
    with our_warnings() as found, measured() as exact:
        step(bare, batch=tokens(0))
    assert len(found) == 1
    with our_warnings() as found, measured() as sent, dist8.compress_collectives(mesh, min_bytes=0):
        step(inside, batch=tokens(0))
    assert not found and sent.wire < 0.35 * exact.wire
    if way != "python reducer":
        config = Float8CommConfig(activation_format=WireFormat(), activation_min_bytes=0)
        configured = wrap(twins(Llama(128, 1), config)[1], mesh)
        with our_warnings() as found, measured() as sent:
            step(configured, batch=tokens(0))
        assert not found and sent.wire < 0.5 * exact.wire


@on_ranks(2)
def test_transformers_own_tensor_parallelism_warns():
    quantize_(model := sharded_by_transformers(tp_size=2), Float8CommConfig())
    with our_warnings() as found:
        for _ in range(2):
            model(tokens(0), labels=tokens(0)).loss.backward()
    assert len(found) == 1 and "activation_format" in found[0]


@parameterized.expand(each("forward", "slice", "copied part", "second member"))
@on_ranks(2)
def test_a_step_may_begin_at_any_module(way):
    parts = {name: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for name in "ab"}
    quantize_(model := nn.ModuleDict(parts), Float8CommConfig())
    call = {
        "forward": model["a"].forward,
        "slice": model["a"][1:],
        "copied part": copy.deepcopy(model["a"]),
        "second member": model["b"],
    }[way]
    with our_warnings() as found:
        for _ in range(2):
            call(torch.ones(8)).sum().backward()
    assert len(found) == 1 and "compressed none of it" in found[0]
    assert not any(layer._forward_pre_hooks for layer in getattr(call, "__self__", call))


@on_ranks(2)
def test_a_model_that_gets_adapters_later_still_warns():
    import peft

    model = peft.get_peft_model(twins(Llama(32, 1))[1], peft.LoraConfig(target_modules=["wq"]))
    with our_warnings() as found:
        step(model.requires_grad_()), step(model)
    assert len(found) == 1 and "compressed none of it" in found[0]


@on_ranks(1)
def test_a_single_process_gets_no_warning():
    with our_warnings() as found:
        step(twins(Llama(32, 1))[1])
    assert not found
