"""The owner of all that ``quantize_`` gives a model.

A module gets a row, which FSDP2 and DDP read as [Note: one path to a wrapper] describes, and a mark
if the config has an ``activation_format``. It also points to its ``Attachment``, which holds the
process-wide hooks. So those go with the last module that needs them.

Pickles name the hooks in this file, so one that moves needs an entry in ``released_names.py``.
"""

import warnings
from dataclasses import replace
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, module_formats, selection, stored_weights
from float8comm.attach import activations
from float8comm.attach.audit import Audit
from float8comm.config import Float8CommConfig, weight_spec
from float8comm.distributed.data_parallel import ddp, fsdp
from float8comm.format import describe
from float8comm.module_formats import ModuleFormats

_OWNER = "_float8comm_watch"  # released pickles hold this name
_ON_COPY = "_float8comm_on_copy"


class Attachment:
    """Owns the modules that one call of ``quantize_`` took. A deep copy starts afresh."""

    live: ClassVar["WeakSet[Attachment]"] = WeakSet()

    def __init__(self) -> None:
        self.modules: WeakSet[nn.Module] = WeakSet()
        self.audit = Audit(self.modules)
        self.torchao_call: tuple[Float8CommConfig, fsdp.Shardings] | None = None  # until a forward
        self._holds = fsdp.installer.hold(), ddp.installer.hold(), _watch_registrations()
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
        if (earlier := vars(module).get(_OWNER)) not in (None, self):
            earlier.release(module)
        self.modules.add(module)
        vars(module).update({_OWNER: self, "__prepare_scriptable__": _refuse_script})
        vars(module)[_ON_COPY] = _compat.OnCopy(module, _attach_copy)
        # Any module may be the one that a step begins with. The hook removes itself after that.
        _compat.add_forward_pre_hook(module, _OWNER, _before_forward)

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
        if weights and isinstance(vars(module).get("extra_repr"), _compat.WeakMethod | None):
            vars(module)["extra_repr"] = _compat.WeakMethod(_extra_repr, module)


def detach(model: nn.Module) -> None:
    """Removes all that any attachment has put on the model's modules."""
    for module in model.modules():
        if owner := vars(module).pop(_OWNER, None):
            owner.release(module)
            del vars(module)["__prepare_scriptable__"]
        vars(module).pop(_ON_COPY, None)
        if isinstance(vars(module).get("extra_repr"), _compat.WeakMethod):
            del vars(module)["extra_repr"]
        activations.unmark(module)
        _compat.remove_pre_hook(module, _before_forward)
        stored_weights.remove_load_hook(module)
    module_formats.set_dequantized(model.modules())
    activations.keep_exact(model)


def _attach_copy(module: nn.Module) -> None:
    if owner := vars(module).get(_OWNER):
        owner.add(module)


@_compat.while_held
def _watch_registrations() -> list[_compat.Undo]:
    return [register_module_module_registration_hook(_on_registration).remove]


def _on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Sees a module with a config being wrapped, replaced or exported."""
    if torch.compiler.is_dynamo_compiling() or new is None:
        return
    if torch.compiler.is_compiling():
        if name == _compat.EXPORTED_MODULE_NAME and module_formats.rows_under(new):
            warnings.warn(
                "a traced model forgets quantize_; call compress_gradients on it once it is data "
                "parallel",
                stacklevel=2,
            )
        return
    activations.follow(parent, name, new)
    if isinstance(parent, DistributedDataParallel | FullyShardedDataParallel):
        if not (configs := module_formats.configs_in(module_formats.rows_under(new))):
            return
        if isinstance(parent, FullyShardedDataParallel):
            raise ValueError(fsdp.FIRST_FSDP)
        if not list(parent.children()):  # all ranks are in DDP's constructor
            ddp.connect(parent, new, any(config.grad_format for config in configs))
    elif (old := _compat.child_named(parent, name)) is not None and _OWNER in vars(old):
        # A layer that takes over another's parameters, as torchao's do, takes its config too.
        own, theirs = module_formats.row_of(old), dict(old.named_parameters(recurse=False))
        kept = [key for key, p in new.named_parameters(recurse=False) if p is theirs.get(key)]
        if own and kept and not module_formats.row_of(new):
            weights = {key: own.weights[key] for key in kept if key in own.weights}
            if selection.is_fake_quantized(new):
                weights = {k: selection.without_rounding(c) for k, c in weights.items()}
            vars(old)[_OWNER].configure(new, own.config, weights, own.prefix)


def _extra_repr(module: nn.Module | None) -> str:
    if module is None:  # this is a shallow copy, whose original has gone
        return ""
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
    # A forward that checkpointing repeats must be what the first was.
    elif (owner := vars(module).get(_OWNER)) and not _compat.is_in_backward():
        owner.torchao_call = None
        owner.modules.add(module)  # a class that copies itself is not told of its copies
        owner.audit.before_forward(module)
        if owner.audit.is_done:
            _compat.remove_pre_hook(module, _before_forward)


@torch.compiler.assume_constant_result  # so the compiler runs it once, and breaks no graph
def _before_traced_forward() -> None:
    """Does the work of a forward's start in compiled code.

    Passing the module would make the compiler treat each of a model's equal blocks as new.
    """
    if not torch.compiler.is_exporting():  # which 2.11 takes for true in any code that it traces
        for attachment in list(Attachment.live):
            if attachment.modules:
                attachment.audit.before_forward(None)
