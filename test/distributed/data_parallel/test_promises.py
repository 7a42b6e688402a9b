"""A model is compressed or says why not, never hangs, and leaves nothing behind."""

import copy
import gc
import inspect
import re
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, assert_same_on_all_ranks, in_new_process, measured, on_ranks
from support import assert_between, assert_equal, each
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed._composable import replicate
from torch.distributed._composable.replicate import _ReplicateState
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.modules import module as module_globals
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import optimizer as optimizer_globals
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import quantize_ as torchao_quantize_
from training import assert_same_gradients, shard, sharded_by_transformers, step, tokens, twins

import float8comm.distributed as dist8
from float8comm import (
    CommState,
    DelayedScaling,
    Float8CommConfig,
    Float8CommTensor,
    WireFormat,
    _compat,
    dequantize_,
    quantize_,
    track,
)
from float8comm.distributed.data_parallel import module_config

pytestmark = pytest.mark.off_route

DELAYED = Float8CommConfig(grad_scaling=DelayedScaling(), weight_scaling=DelayedScaling())


@contextmanager
def our_warnings():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if "quantize_" in str(each.message)]


def tensor_parallel(model, mesh, colwise=ColwiseParallel, rowwise=RowwiseParallel):
    plan = {"w1": colwise(), "w3": colwise(), "w2": rowwise()}
    parallelize_module(model.layers[0].feed_forward, mesh, plan)
    return model


def python_reducer(model):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        return DDP(model)


@parameterized.expand(
    [
        ("unwrapped", "compressed none of it"),
        ("compiled", "compressed none of it"),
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
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
    ours = dist8.Float8CommColwiseParallel, dist8.Float8CommRowwiseParallel
    model = Llama(32, 1)
    (torchao_quantize_ if "torchao" in way else quantize_)(model, Float8CommConfig())
    model = {
        "unwrapped": lambda: model,
        "compiled": lambda: torch.compile(model, backend="eager", fullgraph=True),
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


@on_ranks(1)
def test_a_single_process_gets_no_warning():
    with our_warnings() as found:
        step(twins(Llama(32, 1))[1])
    assert not found


@parameterized.expand(each("model", "layer", "late", "late parts", "torchao", "gradients"))
@on_ranks(2)
def test_replicate(way):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    model = model[0] if way == "layer" else model
    if way in ("model", "layer"):
        quantize_(model, DELAYED)
    elif way == "torchao":
        torchao_quantize_(model, DELAYED)
    replicate(model, init_sync=False)
    if way.startswith("late"):
        with patch.object(_compat.ddp, "_replicated", {}):  # as if we had not seen it start
            model(torch.ones(128)).sum().backward()
        (quantize_ if way == "late" else torchao_quantize_)(model, DELAYED)
    elif way == "gradients":
        dist8.compress_gradients(model, DELAYED)
    with measured() as sent, our_warnings() as found:
        model(torch.randn(128) + dist.get_rank()).sum().backward()
    assert_between(sent.wire / sum(p.nbytes for p in model.parameters()), 0.25, 0.29)
    assert not found
    assert set(CommState(model).state_dict()["scaling"]["replicate"]) == set(model.state_dict())


@on_ranks(2)
def test_layers_that_torchao_replaces_keep_their_config():
    first, second = Llama(64, 1), Llama(64, 1)
    second.load_state_dict(first.state_dict())
    options = {
        "config": Float8LinearConfig(emulate=True),
        "module_filter_fn": lambda _, name: name != "output",
    }
    quantize_(first, Float8CommConfig())
    convert_to_float8_training(first, **options)
    quantize_(convert_to_float8_training(second, **options), Float8CommConfig())
    sent = []
    for model in first, second:
        with track() as traffic:
            step(shard(model))
        sent.append(traffic.operations["fsdp all_gather"])
    assert sent[0] == sent[1] and sent[0].bytes_sent < 0.5 * sent[0].bytes_uncompressed
    assert_same_gradients(first, second, 0)


@on_ranks(2)
def test_a_linear_layer_with_its_own_forward_multiplies_in_fp8():
    class Doubled(nn.Linear):
        def forward(self, x):
            assert isinstance(self.weight, Float8CommTensor)
            return 2 * nn.functional.linear(x, self.weight)

    own, stock = Doubled(32, 32, bias=False), nn.Linear(32, 32, bias=False)
    stock.load_state_dict(own.state_dict())
    for layer in own, stock:
        quantize_(layer, Float8CommConfig(fp8_matmul=True))
    x = torch.randn(4, 32)
    assert_equal(fully_shard(own)(x), 2 * fully_shard(stock)(x))


@parameterized.expand(each("early", "copied", "late", "late and inner", "hook"))
@on_ranks(2)
def test_a_rank_with_no_batch_at_all(way):
    plain, ours = twins(Llama(32, 1))
    model = DDP(ours if way in ("early", "copied") else plain)
    if way == "copied":
        model = copy.deepcopy(model)
    elif way == "hook":
        model.register_comm_hook(dist8.DDPHookState(), dist8.ddp_hook)
    elif way != "early":
        quantize_(model if way == "late" else plain, Float8CommConfig())
    with track() as traffic, model.join():
        for _ in range(2 * dist.get_rank()):
            step(model)
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_a_first_batch_that_runs_no_quantized_module():
    class Towers(nn.ModuleList):
        def forward(self, x):
            return self[dist.get_rank()](x)

    model = Towers([nn.Linear(64, 64), nn.Linear(64, 64)])
    quantize_(model[0], Float8CommConfig())
    with track() as traffic:
        (model := DDP(model, find_unused_parameters=True))(torch.ones(64)).sum().backward()
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_no_gradient_format_leaves_ddps_hook_free():
    step(model := DDP(twins(Llama(32, 1), Float8CommConfig(grad_format=None))[1]))
    model.register_comm_hook(None, fp16_compress_hook)
    assert step(model).isfinite()


@on_ranks(2)
def test_one_rank_evaluates_alone_with_gradients_on():
    model = DDP(twins(Llama(32, 1))[1]).eval()
    if dist.get_rank() == 0:
        model(tokens())
    dist.barrier()
    with track() as traffic:
        step(model.train())
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(3)
def test_a_sharded_optimizer_that_leaves_a_rank_nothing():
    quantize_(layer := nn.Linear(8, 8), DELAYED)
    model = DDP(layer)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for _ in range(3):
        model(torch.randn(8) + dist.get_rank()).sum().backward()
        optimizer.step()
    assert CommState(model).state_dict()["counts"]["replicate"]["weight"]["steps"] == 3
    assert_same_on_all_ranks(layer.weight)


@parameterized.expand([(w, m) for w in (shard, DDP) for m in ("inference", "autocast", "meta")])
@on_ranks(2)
def test_state_does_not_depend_on_how_the_first_call_ran(wrap, mode):
    config = Float8CommConfig(grad_scaling=DelayedScaling(), error_feedback=True)
    ours = twins(Llama(32, 1), config)[1]
    ours, usual = wrap(copy.deepcopy(ours)), wrap(ours)
    modes = {
        "inference": torch.inference_mode(),
        "autocast": torch.autocast(DEVICE),
        "meta": torch.device("meta"),
    }
    with modes[mode]:
        CommState(ours)
    for model in ours, usual:
        for _ in range(2):
            step(model)
            with torch.inference_mode(model is ours):
                CommState(model).step()
    assert_same_gradients(ours, usual, 0)
    CommState(ours).load_state_dict(CommState(usual).state_dict())


@on_ranks(2)
def test_a_first_forward_in_inference_mode():
    model = DDP(
        twins(Llama(32, 1), Float8CommConfig(error_feedback=True, grad_scaling=DelayedScaling()))[1]
    )
    with torch.inference_mode():
        model(tokens())
    with track() as traffic:
        step(model, torch.optim.SGD(model.parameters(), 0.1)), step(model)
    assert traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


@on_ranks(2)
def test_a_parameter_that_ddp_ignores_is_left_alone():
    model = nn.Sequential(nn.Linear(64, 64))
    model[0].wide = nn.Linear(4, 4).double()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.wide.weight", "0.wide.bias"])
    quantize_(model, Float8CommConfig())
    with track() as traffic:
        (model := DDP(model))(torch.ones(64)).sum().backward()
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


def global_hooks():
    gc.collect()
    tables = (
        module_globals._global_forward_pre_hooks,
        module_globals._global_module_registration_hooks,
        optimizer_globals._global_optimizer_pre_hooks,
        optimizer_globals._global_optimizer_post_hooks,
    )
    classes = nn.Module, DDP, FSDPParamGroup, _ReplicateState
    methods = [m for kind in classes for m in vars(kind).values() if inspect.isfunction(m)]
    return sum(map(len, tables)) + sum("float8comm" in m.__globals__["__name__"] for m in methods)


def hooks_come_and_go():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before, state = global_hooks(), dist8.DDPHookState()
    unrelated = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    quantized = twins(Llama(32, 1), DELAYED)[1]
    torch.compile(lambda x: unrelated[:1](x), fullgraph=True, backend="eager")(torch.ones(2))
    torch.compile(unrelated, fullgraph=True, backend="eager")(torch.ones(2))
    del state, quantized
    assert global_hooks() == before
    for wrap in DDP, lambda model: shard(model, mesh=init_device_mesh("cpu", (1,))):
        for is_undone in False, True:
            step(model := wrap(twins(Llama(32, 1), DELAYED)[1]))
            assert global_hooks() > before
            dequantize_(model) if is_undone else (model := None)
            assert global_hooks() == before


def hooks_made_as_they_are_registered():
    """Python has looked up the method before the state can override it."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for is_undone_later in False, True:
        dequantize_(inner := twins(Llama(32, 1))[1])
        model = DDP(inner)
        other = twins(Llama(32, 1))[1]
        step(model)
        del other
        assert not global_hooks()
        model.register_comm_hook(dist8.DDPHookState(config=DELAYED), dist8.ddp_hook)
        dequantize_(inner) if is_undone_later else None
        step(model)
        assert ("scaling" in CommState(model).state_dict()) != is_undone_later
        del model, inner


def test_a_state_that_is_made_as_it_is_registered():
    in_new_process(hooks_made_as_they_are_registered)


@on_ranks(2)
def test_copying_and_exporting_a_replica_that_has_run():
    model = DDP(twins(Llama(32, 1))[1])
    step(model), step(model)
    other = twins(Llama(32, 1).requires_grad_(False), Float8CommConfig(store_frozen=True))[1]
    CommState(shard(other))  # it is yet to be audited, which must not happen inside an export
    with pytest.warns(UserWarning, match="forgets quantize_"):
        torch.export.export(model.module.norm, (torch.ones(32),))
    model = copy.copy(model)
    gc.collect()  # the first reducer
    with track() as traffic:
        step(model)
    assert 0 < traffic.bytes_sent < 0.3 * traffic.bytes_uncompressed


def test_global_hooks_go_with_their_last_user():
    in_new_process(hooks_come_and_go)


def graphs_of_plain_models():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def counts():
        for wrap in DDP, python_reducer, lambda m: shard(m, mesh=init_device_mesh("cpu", (1,))):
            torch.compiler.reset()
            counter = CompileCounter()
            model = torch.compile(wrap(Llama(32, 1)), backend=counter)
            step(model), step(model)
            yield counter.frame_count, counter.op_count

    alone, quantized = list(counts()), twins(Llama(32, 1))[1]
    assert list(counts()) == alone and module_config.comm_configs_under(quantized)


@pytest.mark.slow
def test_other_models_compile_as_they_did():
    in_new_process(graphs_of_plain_models)


@on_ranks(2)
def test_profiler_ranges():
    model = shard(twins(Llama(32, 1))[1])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(model)
    names = {event.name for event in profile.events()}
    steps = "fsdp all_gather", "fsdp reduce_scatter", "encode", "decode", "decode_sum"
    assert {f"float8comm::{name}" for name in steps} <= names
