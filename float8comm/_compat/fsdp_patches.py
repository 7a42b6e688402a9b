"""What float8comm changes inside FSDP2, for want of hooks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from float8comm._compat.patches import Undo, call_before

Hooks = tuple[Callable[..., Any], Callable[..., Any]]  # before and after an all-gather


class ParamWithHooks(FSDPParam):
    all_gather_hooks: Hooks

    @property
    def _sharded_local_tensor(self) -> Tensor:
        shard, (before, after) = super()._sharded_local_tensor.detach(), self.all_gather_hooks
        hooked = shard.detach()
        hooked.fsdp_pre_all_gather = lambda mesh: before(shard.to(self.device), mesh)
        hooked.fsdp_post_all_gather = after
        # CPU offload's copy would have no hooks.
        hooked.to = lambda *_, **__: hooked  # type: ignore[method-assign]
        return hooked


_GATHERED = "all_gather_outputs", "_unsharded_inner_tensors", "_unsharded_param"


def change_form(fsdp_param: Any, kind: type) -> None:
    """Switches a parameter to its form with hooks, or back.

    FSDP2 keeps the tensors of its first gather for good, so each form has its own set.
    """
    state, forms = vars(fsdp_param), vars(fsdp_param).setdefault("_float8comm_forms", {})
    forms[type(fsdp_param)] = {name: state.pop(name) for name in _GATHERED if name in state}
    fsdp_param.__class__, fsdp_param.all_gather_outputs = kind, []
    fsdp_param._init_extensions()
    state.update(forms.pop(kind, {}))


class AllReduceRedirect:
    """Stands in for the group that FSDP2 hands to ``dist.all_reduce``, and for nothing else.

    The all-reduce comm of PyTorch 2.16 replaces this.
    """

    def __init__(self, real: dist.ProcessGroup, comm: Callable[..., Any]) -> None:
        self.real, self.all_reduce_comm = real, comm

    def allreduce(self, tensors: list[Tensor], options: Any) -> None:
        self.all_reduce_comm(tensor=tensors[0], group=self.real, op=options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def watch_unshards(callback: Callable[[Any], None]) -> list[Undo]:
    """Calls back with FSDP2's own group, before any group gathers its weights."""

    def before(group: Any, *_: Any, **__: Any) -> None:
        callback(group)

    return [call_before(FSDPParamGroup, "unshard", before, is_traced=lambda _: True)]


def observe(group: Any, observer: Any) -> None:
    """Overrides one group's methods so that they tell the observer. ``None`` undoes that."""
    kind = type(group)

    def unshard(*args: Any, **kwargs: Any) -> None:
        observer.before_unshard()
        kind.unshard(group, *args, **kwargs)

    def pre_forward(*args: Any, **kwargs: Any) -> Any:
        # Modules that were sharded as a list each call this.
        is_new = group._training_state != TrainingState.FORWARD
        inputs = kind.pre_forward(group, *args, **kwargs)
        if is_new and observer.passes:
            observer.passes.after_forward()
        return inputs

    def pre_backward(*args: Any, **kwargs: Any) -> None:
        is_repeat = group._training_state == TrainingState.PRE_BACKWARD
        if is_repeat:  # for an earlier forward; FSDP2 would do nothing
            unshard()
            group.wait_for_unshard()
        kind.pre_backward(group, *args, **kwargs)
        if not is_repeat and observer.passes:
            observer.passes.after_backward()

    def wait_for_unshard() -> None:
        on_wait, observer.on_wait = observer.on_wait, None
        if on_wait and (result := group._all_gather_result):
            on_wait(result.all_gather_output)
        kind.wait_for_unshard(group)

    overrides = {
        "_float8comm_observer": observer,
        "unshard": unshard,
        "pre_forward": pre_forward,
        "pre_backward": torch.compiler.disable(pre_backward),
        "wait_for_unshard": wait_for_unshard,
    }
    for name, override in overrides.items():
        setattr(group, name, override) if observer else vars(group).pop(name, None)
