"""DistributedDataParallel."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed._composable import replicate as _replicate_function
from torch.distributed._composable.replicate import DDP as _Replicated
from torch.distributed._composable.replicate import _ReplicateState
from torch.nn.parallel import DistributedDataParallel

from float8comm._compat.patches import Undo, call_before

ddp_may_join = attrgetter("_join_config.enable")

# replicate() gives its DDP only a list of the parameters. These are the models, by that list.
_replicated: WeakKeyDictionary[nn.Module, Callable[[], nn.Module | None]] = WeakKeyDictionary()


def watch_ddps(
    before_step: Callable[[Any], None],
    before_hook: Callable[..., None],
    in_hook: Callable[[Any], None],
) -> list[Undo]:
    """Calls back before a DDP's forward or joined step, and before ``register_comm_hook``.

    ``in_hook`` is called even by a ``register_comm_hook`` that Python had looked up already.
    """
    before = partial(call_before, DistributedDataParallel, is_traced=ddp_uses_python_reducer)
    return [
        before("_pre_forward", lambda ddp, /, *_, **__: before_step(ddp)),
        before("_match_all_reduce_for_bwd_pass", before_step),
        before("register_comm_hook", before_hook),
        before("_check_comm_hook", lambda ddp, _: in_hook(ddp)),
        call_before(_ReplicateState, "init", _note_replicated, is_traced=lambda _: False),
    ]


def _note_replicated(state: Any, /, module: nn.Module, *_: Any, **__: Any) -> None:
    _replicated[state._param_list] = ref(module)


def ddp_divides_by_active_ranks(ddp: Any) -> bool:
    return ddp._join_config.enable and not ddp._divide_by_initial_world_size


def ddp_localized_parameters(ddp: Any) -> list[Tensor]:
    """Returns the parameters that DDP has made of DTensors' local tensors."""
    return [parameter for parameter in ddp._module_parameters if hasattr(parameter, "_st_info")]


def ddp_replica_process_groups(parameters: Iterable[Tensor]) -> list[ProcessGroup]:
    """Returns the groups, such as tensor parallelism's, whose ranks each reduce a replica.

    DDP holds the local tensor of each DTensor. A parameter that was none is a replica everywhere.
    """
    specs: list[Any] = [getattr(parameter, "_st_info", None) for parameter in parameters]
    return [
        mesh.get_group(dim)
        for mesh in dict.fromkeys(spec.mesh for spec in specs if spec is not None)
        for dim in range(mesh.ndim)
        if any(s is None or s.mesh != mesh or s.placements[dim].is_replicate() for s in specs)
    ]


def ddp_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


def ddp_hook_name(ddp: Any) -> str:
    """Returns the name of the communication hook that is registered, or an empty string."""
    return ddp._get_ddp_logging_data().get("comm_hook", "")


def ddp_ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def ddp_uses_python_reducer(ddp: Any) -> bool:
    return ddp._use_python_reducer


def has_python_reducer(parameter: Tensor) -> bool:
    hooks = (parameter._post_accumulate_grad_hooks or {}).values()
    names = (getattr(getattr(hook, "func", None), "__name__", "") for hook in hooks)
    return "compiled_accum_grad_hook" in names


def ddp_behind(module: nn.Module, *, start: bool = False) -> Any:
    """Returns the module if it is a DDP, or the DDP that ``replicate()`` has made for it."""
    if isinstance(module, DistributedDataParallel):
        return module
    if not isinstance(module, _Replicated):
        return None
    state = _replicate_function.state(module)
    _note_replicated(state, module)
    if start and state._init_args:
        state.lazy_init()
    return getattr(state, "_ddp", None)


def ddp_model(ddp: Any) -> nn.Module:
    """Returns the model, or the list of parameters of a ``replicate()`` that was never seen."""
    model = _replicated[ddp.module]() if ddp.module in _replicated else None
    return ddp.module if model is None else model
