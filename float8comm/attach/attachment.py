"""The owner of all that ``quantize_`` gives a model.

A module gets a config, which FSDP2 and DDP read as [Note: one path to a wrapper] describes, and a
mark if the config has an ``activation_format``. It also points to its ``Attachment``, which holds
the process-wide hooks. So those go with the last module that needs them.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, module_formats, selection, stored_weights
from float8comm._compat import module_calls
from float8comm.attach import activations, reference_models
from float8comm.attach.audit import Audit
from float8comm.config import Float8CommConfig, weight_spec
from float8comm.distributed.data_parallel import ddp, fsdp
from float8comm.format import describe
from float8comm.module_formats import ModuleFormats

_OWNER = "_float8comm_watch"  # released pickles hold this name


class Attachment:
    """Owns the modules that one call of ``quantize_`` took. A deep copy starts afresh."""

    live: ClassVar["WeakSet[Attachment]"] = WeakSet()

    def __init__(self) -> None:
        self.modules: WeakSet[nn.Module] = WeakSet()
        self.audit = Audit(self.modules)
        self.torchao_call: tuple[Float8CommConfig, fsdp.Shardings] | None = None  # until a forward
        self.has_run_unsharded = False
        self._holds = fsdp.installer.hold(), ddp.installer.hold(), _hold_module_hooks()
        Attachment.live.add(self)

    def __reduce__(self) -> Any:
        return Attachment, ()

    @staticmethod
    def for_torchao(config: Float8CommConfig) -> tuple["Attachment", fsdp.Shardings]:
        """Returns the attachment for a call of torchao's ``quantize_``.

        torchao hands over one module at a time. Those with one config share their work.
        """
        for owner in list(Attachment.live):
            if owner.modules and owner.torchao_call and owner.torchao_call[0] is config:
                return owner, owner.torchao_call[1]
        owner = Attachment()
        owner.torchao_call = config, fsdp.Shardings()
        return owner, owner.torchao_call[1]

    def add(self, module: nn.Module) -> None:
        """Takes on a model.

        Every module watches for the first step, since the root may be a mere container.
        """
        if (earlier := vars(module).get(_OWNER)) not in (None, self):
            earlier.release(module)
        self.modules.add(module)
        vars(module).update({_OWNER: self, "__prepare_scriptable__": _refuse_script})
        module_calls.add_forward_pre_hook(module, _OWNER, _before_forward)

    def release(self, module: nn.Module) -> None:
        self.modules.discard(module)
        if not self.modules:
            self.audit.finish()

    def configure(
        self,
        module: nn.Module,
        config: Float8CommConfig | None = None,
        weights: dict[str, Float8CommConfig] | None = None,
        prefix: str | None = None,
        *,
        forgets_weights: bool = False,
    ) -> None:
        """Adds the module, and sets those fields of its row that are given."""
        self.add(module)
        old = module_formats.row_of(module) or ModuleFormats()
        weights = ({} if forgets_weights else old.weights) | (weights or {})
        prefix = old.prefix if prefix is None else prefix
        new = replace(old, config=config or old.config, weights=weights, prefix=prefix)
        new.sharded = False
        module_formats.set_row(module, new)
        if weights:
            vars(module).setdefault("extra_repr", _compat.WeakMethod(_extra_repr, module))


def detach(model: nn.Module) -> None:
    """Removes all that any attachment has put on the model's modules."""
    for module in model.modules():
        if owner := vars(module).get(_OWNER):
            owner.release(module)
        _strip(module)
    activations.keep_exact(model)


def _strip(module: nn.Module) -> None:
    activations.unmark(module)
    vars(module).pop("_float8comm", None)
    module_calls.remove_forward_pre_hook(module, _before_forward)
    stored_weights.remove_load_hook(module)
    if vars(module).pop(_OWNER, None):
        del vars(module)["__prepare_scriptable__"]
    if isinstance(vars(module).get("extra_repr"), _compat.WeakMethod):
        del vars(module)["extra_repr"]


@_compat.while_held
def _hold_module_hooks() -> list[_compat.Undo]:
    registration = register_module_module_registration_hook(_on_registration)
    return [registration.remove, _compat.override(nn.Module, "__reduce_ex__", _reduce)]


def _on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Sees a module with a config being wrapped, or replaced."""
    if torch.compiler.is_compiling() or new is None:
        return
    activations.follow(parent, name, new)
    if isinstance(parent, DistributedDataParallel | FullyShardedDataParallel):
        if not (configs := module_formats.configs_in(module_formats.rows_under(new))):
            return
        if isinstance(parent, FullyShardedDataParallel):
            raise ValueError(fsdp.FIRST_FSDP)
        if not list(parent.children()):  # all ranks are in DDP's constructor
            ddp.connect(parent, new, any(config.grad_format for config in configs))
    elif (old := module_calls.child_named(parent, name)) is not None and _OWNER in vars(old):
        # A layer that takes over another's parameters, as torchao's do, takes its config too.
        own, theirs = module_formats.row_of(old), dict(old.named_parameters(recurse=False))
        kept = [key for key, p in new.named_parameters(recurse=False) if p is theirs.get(key)]
        if own and kept and not module_formats.row_of(new):
            weights = {key: own.weights[key] for key in kept if key in own.weights}
            if selection.is_fake_quantized(new):
                weights = {k: selection.without_rounding(c) for k, c in weights.items()}
            vars(old)[_OWNER].configure(new, own.config, weights, own.prefix)


def _reduce(module: nn.Module, protocol: int) -> Any:
    """Copies or pickles a module with its configs, and none of our hooks.

    [Note: pickles]
    A pickle would name each hook's function, which could then never change. ``__getstate__`` is no
    place to drop them, since many modules have their own. Nor is a method on the instance, which
    would follow ``__dict__`` into another module. So this stands in for ``nn.Module``'s.
    """
    reduced: Any = super(nn.Module, module).__reduce_ex__(protocol)
    own, role = module_formats.row_of(module), activations.describe_role(module)
    owner = vars(module).get(_OWNER) or (own and Attachment())  # the first release had none
    if not (owner or role) or len(reduced) < 3 or not module_calls.is_whole_state(reduced[2]):
        return reduced
    make, args, state, *items = reduced
    configs = own and {"config": own.config, "weights": own.weights, "prefix": own.prefix}
    return rebuild, (make, args, owner, configs, role), module_calls.stripped(state, _strip), *items


def rebuild(make: Callable[..., Any], args: Any, owner: Any, configs: Any, role: Any) -> nn.Module:
    """Makes a module that is attached again once it has its state. Pickles name this function."""
    module = make(*args)

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        if configs:
            owner.configure(module, **configs)
        elif owner:
            owner.add(module)
        stored_weights.add_load_hook(module)
        if role:
            activations.restore_role(module, **role)

    vars(module)["__setstate__"] = set_state
    return module


def _extra_repr(module: nn.Module) -> str:
    parts = [type(module).extra_repr(module)]
    row = module_formats.row_of(module)
    for name, config in row.weights.items() if row else ():
        formats = describe(weight_spec(config).format), describe(config.grad_format)
        deltas = ", weight_deltas=True" * config.weight_deltas
        parts.append(
            "{}=Float8Comm(weight_format={}, grad_format={}{})".format(name, *formats, deltas)
        )
    return ", ".join(filter(None, parts))


def _refuse_script() -> None:
    raise RuntimeError(
        "torch.jit.script cannot keep what quantize_ put on this model; call dequantize_ first, "
        "and compress_gradients on the scripted model once it is data parallel"
    )


def _before_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling():
        _before_traced_forward()
    elif not _compat.is_in_backward():  # a repeated forward must be what the first was
        owner = vars(module).get(_OWNER)
        if owner and not owner.has_run_unsharded and reference_models.runs_unsharded(module):
            owner.has_run_unsharded = True
            reference_models.warn_if_policy_is_rounded(module)
        if owner is None or owner.audit.is_done:
            if owner is None or _compat.is_managed_by_fsdp(module):  # others may yet be exported
                module_calls.remove_forward_pre_hook(module, _before_forward)
            return
        owner.torchao_call = None
        owner.modules.add(module)  # a class that copies its own __dict__ was not rebuilt
        if torch.is_grad_enabled():
            owner.audit.before_forward(module)


@torch.compiler.assume_constant_result  # so the compiler runs it once, and breaks no graph
def _before_traced_forward() -> None:
    """Does the work of a forward's start in compiled code.

    Passing the module would make the compiler treat each of a model's equal blocks as new.
    """
    if torch.compiler.is_exporting():  # which 2.11 takes for true in any code that it traces
        warnings.warn(
            "a traced model forgets quantize_; call compress_gradients on it once it is data "
            "parallel",
            stacklevel=2,
        )
    elif torch.is_grad_enabled():
        for attachment in list(Attachment.live):
            if attachment.modules and not attachment.audit.is_done:
                attachment.audit.before_forward(None)
