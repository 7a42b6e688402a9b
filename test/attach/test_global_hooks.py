"""What is installed in PyTorch changes no other code, and goes with its last user."""

import gc
import inspect

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from ranks import in_new_process
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed._composable.replicate import _ReplicateState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.nn.modules import module as module_globals
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import optimizer as optimizer_globals
from training import python_reducer, shard, step, twins

import float8comm.distributed as dist8
from float8comm import (
    CommState,
    DelayedScaling,
    Float8CommConfig,
    dequantize_,
    module_formats,
)

pytestmark = pytest.mark.off_route
DELAYED = Float8CommConfig(grad_scaling=DelayedScaling(), weight_scaling=DelayedScaling())


def global_hooks():
    gc.collect()
    tables = (
        module_globals._global_forward_pre_hooks,
        module_globals._global_module_registration_hooks,
        optimizer_globals._global_optimizer_pre_hooks,
        optimizer_globals._global_optimizer_post_hooks,
    )
    owners = nn.Module, DDP, _fsdp_param_group, _fsdp_param_group.FSDPParamGroup, _ReplicateState
    methods = [m for owner in owners for m in vars(owner).values() if inspect.isfunction(m)]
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
    assert list(counts()) == alone and module_formats.rows_under(quantized)


@pytest.mark.slow
def test_other_models_compile_as_they_did():
    in_new_process(graphs_of_plain_models)
