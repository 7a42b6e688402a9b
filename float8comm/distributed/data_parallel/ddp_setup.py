"""Gives a DDP the hook of ``ddp.py`` when its modules' configs call for it."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, switch
from float8comm.config import Float8CommConfig
from float8comm.distributed.data_parallel import module_config
from float8comm.distributed.data_parallel.ddp import (
    DDPHookState,
    bind_state_of,
    check_gradient,
    model_of,
    own_state,
    param_infos,
    parameters_of,
)
from float8comm.distributed.transport.agreement import check_same_config
from float8comm.distributed.transport.launch import connect_early
from float8comm.scaling.state import CompressionState

PYTHON_REDUCER = (
    "DDP's Python reducer has no buckets to compress; run forward and backward inside "
    "float8comm.distributed.compress_collectives(group), or give "
    "torch._dynamo.config.optimize_ddp another value"
)


@dataclass
class _Replica:
    """What is known of a DDP that has met float8comm."""

    configs: list[Float8CommConfig] = field(default_factory=list)
    is_current: bool = False


_replicas: WeakKeyDictionary[DistributedDataParallel, _Replica] = WeakKeyDictionary()


def _replica(ddp: DistributedDataParallel) -> _Replica:
    if ddp not in _replicas:
        _replicas[ddp] = _Replica()
    return _replicas[ddp]


def replicas_under(model: nn.Module) -> list[DistributedDataParallel]:
    found = (_compat.ddp_behind(module, start=True) for module in model.modules())
    return [ddp for ddp in found if ddp is not None]


def replicas_touching(model: nn.Module) -> list[DistributedDataParallel]:
    """The DDPs that are in the model, or else those that it is in."""
    if inside := [d for d in map(_compat.ddp_behind, model.modules()) if d is not None]:
        return inside
    # A DDP holds each of its parameters, so this spares most calls the search.
    held = next((p for p in model.parameters() if p.requires_grad), None)
    if held is None or not dist.is_initialized() or not _compat.is_in_use(held):
        return []
    return [ddp for ddp in _compat.every_ddp() if any(p is held for p in ddp.parameters())]


def reread_configs() -> None:
    """After a module's config has changed. A module does not know which DDP holds it."""
    for ddp, replica in _replicas.items():
        replica.is_current = ddp._float8comm_has_looked = False  # type: ignore[assignment]


def check_can_compress(ddp: DistributedDataParallel, modules: Container[nn.Module]) -> None:
    if (state := own_state(ddp)) is None:
        _refuse_other_hook(ddp)
    if state is None or state._follows_marks:
        for module, _, label, parameter in parameters_of(ddp):
            if label and module in modules and parameter.requires_grad:
                check_gradient(label, module, parameter)


def _refuse_other_hook(ddp: DistributedDataParallel) -> None:
    if registered := _compat.ddp_hook_name(ddp):
        raise ValueError(
            f"DDP already has the communication hook {registered}, and it allows only one; "
            "remove it, or keep it by passing grad_format=None to Float8CommConfig"
        )


def install_hook(
    ddp: DistributedDataParallel, config: Float8CommConfig, *, follows_modules: bool = False
) -> None:
    if _compat.ddp_uses_python_reducer(ddp):
        raise ValueError(f"cannot compress these gradients: {PYTHON_REDUCER}")
    if (state := own_state(ddp)) is None:
        _refuse_other_hook(ddp)
    state = state or DDPHookState()
    state._end_search()
    state.config, state._follows_marks = config, follows_modules
    state._bind(ddp)


def install_comms(ddp: DistributedDataParallel) -> None:
    """Follows the configs of the modules that DDP has wrapped, unless the user gave it our hook."""
    if (replica := _replica(ddp)).is_current or _compat.ddp_uses_python_reducer(ddp):
        return
    state, found = own_state(ddp), module_config.comm_configs_under(model_of(ddp))
    configs = module_config.configs_in(found)
    is_wanted = state._follows_marks if state else any(config.grad_format for config in configs)
    if is_wanted and configs != replica.configs:
        install_hook(ddp, module_config.commonest_config(found), follows_modules=True)
    elif configs and not replica.configs and not _compat.ddp_hook_name(ddp):
        _compare_in_first_backward(ddp)
    replica.configs, replica.is_current = configs, True
    for comm_config in found:
        comm_config.replicated = True


def _compare_in_first_backward(ddp: DistributedDataParallel) -> None:
    """For a rank with no format, and so no hook. One that has a format would wait for it."""
    weak = ref(ddp)

    def compare(_: Tensor) -> None:
        ddp = weak()
        if not handles or switch.state.is_off or not getattr(ddp, "require_backward_grad_sync", 1):
            return
        _compat.after_backward(partial(_remove, handles.copy()))
        handles.clear()
        # Under join(), a rank may never run a backward.
        if ddp is not None and not _compat.ddp_hook_name(ddp) and not _compat.ddp_may_join(ddp):
            params = param_infos(ddp, ddp.process_group, lambda _: module_config.EXACT).values()
            compression = CompressionState("replicate", list(params), ddp.device)
            check_same_config(compression, ddp.process_group)

    handles = [
        p.register_post_accumulate_grad_hook(compare) for p in ddp.parameters() if p.requires_grad
    ]


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def install_when_needed(ddp: DistributedDataParallel) -> None:
    """Not yet, since the user may register a hook. But before any rank's first all-reduce.

    A rank's first batch may run no module that has a config, and under ``join()`` it may have none.
    """
    vars(ddp)["join_hook"] = _compat.WeakMethod(_join_hook, ddp)
    if not _compat.has_forward_pre_hook(ddp, _before_forward):
        ddp.register_forward_pre_hook(_before_forward)


def connect(ddp: DistributedDataParallel, model: nn.Module, will_reduce: bool) -> None:
    """Takes NCCL's memory before training does. Two ranks only gather, which needs no more."""
    ignored = _compat.ddp_ignored_names(model)  # which may be on another device
    parameter = next((p for name, p in model.named_parameters() if name not in ignored), None)
    if parameter is not None and ddp.process_group.size() > 2:
        connect_early(ddp.process_group, parameter.device, will_reduce)


def _before_forward(ddp: DistributedDataParallel, _: object) -> None:
    if not torch.compiler.is_compiling():
        install_comms(ddp)
        ddp._float8comm_has_looked = True  # type: ignore[assignment]


def _join_hook(ddp: DistributedDataParallel, **options: Any) -> Any:
    hook = type(ddp).join_hook(ddp, **options)
    install_comms(ddp)
    return hook


def undo(ddp: DistributedDataParallel) -> None:
    """After ``dequantize_``. DDP cannot give up a hook, so ours stays and sends exact."""
    replica = _replica(ddp)
    found = module_config.comm_configs_under(model_of(ddp))
    replica.configs = module_config.configs_in(found)
    if not found:
        vars(ddp).pop("join_hook", None)
        _compat.remove_forward_pre_hook(ddp, _before_forward)
    if (state := own_state(ddp)) is None:
        return
    owners = ([(module, name)] for module, name, _, _ in parameters_of(ddp))
    if state._follows_marks or all(map(module_config.is_exact, owners)):
        state.config, state._follows_marks = module_config.commonest_config(found), True
    state._bind(ddp)


def compression_states(ddp: DistributedDataParallel) -> list[CompressionState]:
    bind_state_of(ddp)
    state = own_state(ddp)
    return [state._compression] if state and state._compression else []
