"""DistributedDataParallel."""

import gc
from typing import Any

from torch import Tensor, nn
from torch.distributed._composable import replicate as _replicate_function
from torch.distributed._composable.replicate import DDP as _Replicated
from torch.distributed._composable.replicate import _ReplicateState

_DDP_ATTRIBUTES = vars(nn.parallel.DistributedDataParallel)  # 2.11 guards on this, not on the class


def running_ddp() -> Any:
    """The ``DistributedDataParallel`` whose forward is running, if any."""
    return _DDP_ATTRIBUTES["_active_ddp_module"]


def ddp_may_join(ddp: Any) -> bool:
    return ddp._join_config.enable


def ddp_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


def ddp_hook_name(ddp: Any) -> str:
    """The name of the communication hook that is registered, or an empty string."""
    return ddp._get_ddp_logging_data().get("comm_hook", "")


def ddp_has_run(ddp: Any) -> bool:
    return ddp._lazy_init_ran


def ddp_ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def ddp_uses_python_reducer(ddp: Any) -> bool:
    return ddp._use_python_reducer


def has_python_reducer(parameter: Tensor) -> bool:
    hooks = (parameter._post_accumulate_grad_hooks or {}).values()
    names = (getattr(getattr(hook, "func", None), "__name__", "") for hook in hooks)
    return "compiled_accum_grad_hook" in names


def ddp_behind(module: nn.Module, *, start: bool = False) -> Any:
    """The module if it is a DDP, or the DDP that ``replicate()`` makes at its first forward."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return module
    if not isinstance(module, _Replicated):
        return None
    state = _replicate_function.state(module)
    if start and state._init_args:
        state.lazy_init()
    return getattr(state, "_ddp", None)


def ddp_model(ddp: Any) -> nn.Module:
    """``replicate()`` gives its DDP only a list of the model's parameters."""
    states = _instances(_ReplicateState) if type(ddp.module) is nn.ParameterList else []
    return next((s.module for s in states if getattr(s, "_ddp", None) is ddp), ddp.module)


def every_ddp() -> list[Any]:
    return [d for d in _instances(nn.parallel.DistributedDataParallel) if "_comm_hooks" in vars(d)]


def _instances(kind: type) -> list[Any]:
    """Slow. A link from a module to its wrapper, or from a hook to its DDP, would replace this."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]
