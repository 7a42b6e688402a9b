"""What ``quantize_`` puts on a module so that its config takes effect, and shows."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import finalize, ref

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat
from float8comm.distributed.data_parallel import ddp_setup, fsdp, module_config
from float8comm.distributed.data_parallel.audit import Audit
from float8comm.format import describe

_WATCH = "_float8comm_watch"


def attach(module: nn.Module, audit: Audit) -> module_config.ModuleCommConfig:
    comm_config = module_config.add_comm_config(module)
    watch_forward(module, audit)  # the root may be a container, whose own hooks never run
    _compat.on_fsdp_init(module, partial(fsdp.install_comms, comm_config))
    return comm_config


def watch_forward(module: nn.Module, audit: Audit) -> None:
    if (earlier := vars(module).get(_WATCH)) is not None:
        earlier.audit.modules.discard(module)
    vars(module).update({_WATCH: _Watch(module, audit), "__prepare_scriptable__": _refuse_script})
    if not _compat.has_forward_pre_hook(module, _before_forward):
        module.register_forward_pre_hook(_before_forward)


def show_formats(module: nn.Module) -> None:
    vars(module).setdefault("extra_repr", _compat.WeakMethod(_extra_repr, module))


def detach(module: nn.Module) -> None:
    if module_config.comm_config_of(module):
        _compat.on_fsdp_init(module, None)
    module_config.remove_comm_config(module)
    _stop_watching(module)
    if isinstance(vars(module).get("extra_repr"), _compat.WeakMethod):
        del vars(module)["extra_repr"]


def _stop_watching(module: nn.Module) -> None:
    _compat.remove_forward_pre_hook(module, _before_forward)
    if (watch := vars(module).pop(_WATCH, None)) is not None:
        del vars(module)["__prepare_scriptable__"]
        watch.audit.modules.discard(module)
        if not watch.audit.modules:
            watch.audit.finish()


def _extra_repr(module: nn.Module) -> str:
    parts = [type(module).extra_repr(module)]
    comm_config = module_config.comm_config_of(module)
    for name, config in comm_config.weights.items() if comm_config else ():
        formats = describe(config.weight_format), describe(config.grad_format)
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


class _Watch:
    """Ties a module to its audit, in copies too, and keeps the registration hook alive."""

    def __init__(self, module: nn.Module, audit: Audit) -> None:
        self._module, self.audit, self._hook = ref(module), audit, _RegistrationHook.shared()
        audit.modules.add(module)

    def __reduce__(self) -> Any:
        return _Watch, (self._module(), self.audit)


class _RegistrationHook:
    """Sees a module with a config being wrapped in DDP, or replaced."""

    _instance: Callable[[], "_RegistrationHook | None"] = staticmethod(lambda: None)

    @classmethod
    def shared(cls) -> "_RegistrationHook":
        if (hook := cls._instance()) is None:
            cls._instance = ref(hook := cls())
            finalize(hook, register_module_module_registration_hook(_on_registration).remove)
        return hook


def _on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or new is None:
        return
    if isinstance(parent, DistributedDataParallel):
        if found := module_config.comm_configs_under(new):
            ddp_setup.install_when_needed(parent)
        if found and not list(parent.children()):  # all ranks are in its constructor
            configs = module_config.configs_in(found)
            ddp_setup.connect(parent, new, any(config.grad_format for config in configs))
    elif (old := _compat.child_named(parent, name)) is not None and _WATCH in vars(old):
        _inherit(old, new)


def _inherit(old: nn.Module, new: nn.Module) -> None:
    """A layer that takes over another's parameters, as torchao's do, takes its config too."""
    config = module_config.comm_config_of(old)
    theirs = dict(old.named_parameters(recurse=False))
    kept = [name for name, p in new.named_parameters(recurse=False) if p is theirs.get(name)]
    if config is None or not kept or module_config.comm_config_of(new):
        return
    inherited = attach(new, vars(old)[_WATCH].audit)
    inherited.config, inherited.prefix = config.config, config.prefix
    inherited.weights = {name: config.weights[name] for name in kept if name in config.weights}
    if inherited.weights:
        show_formats(new)


def _before_forward(module: nn.Module, args: Any) -> None:
    _install_in_running_ddp()
    _guard_compiled_code_on_ddp()
    if torch.compiler.is_compiling():
        _warn_if_exporting()
        _audit_every_model()
        return
    if _compat.is_in_backward():  # a repeated forward must be what the first was
        return
    if (replica := _compat.ddp_behind(module, start=True)) is not None:
        ddp_setup.install_comms(replica)  # replicate()'s own hook may come after this one
    is_sharded = _compat.is_managed_by_fsdp(module) and _check_installed(module)
    watch = vars(module).get(_WATCH)
    if watch is not None and not watch.audit.is_done:
        watch.audit.begin()
        if torch.is_grad_enabled():
            watch.audit.before_forward(module)
    elif is_sharded:
        _stop_watching(module)


def _check_installed(module: nn.Module) -> bool:
    """Normally done already. If it failed then, it must fail again rather than go uncompressed."""
    comm_config = next(filter(None, map(module_config.comm_config_of, module.modules())), None)
    if comm_config is not None and not comm_config.sharded:
        fsdp.install_comms(comm_config)
        if not comm_config.sharded:
            raise ValueError("quantize_ cannot work with FullyShardedDataParallel; use fully_shard")
    return comm_config is not None


def _guard_compiled_code_on_ddp() -> None:
    """Compiled code skips the installation, so it must be compiled again under another DDP.

    Reading this attribute makes the compiler guard on it. A hook that DDP called on the modules it
    wraps would replace this.
    """
    if (replica := _compat.running_ddp()) is not None and not replica._float8comm_has_looked:
        raise RuntimeError("this DDP ran a compiled module before its gradients were compressed")


# The compiler runs each of these once, as it traces, and breaks no graph for them.


@torch.compiler.assume_constant_result
def _warn_if_exporting() -> None:
    if torch.compiler.is_exporting():  # which 2.11 takes for true in any code that it traces
        warnings.warn(
            "a traced model forgets quantize_; call compress_gradients on it once it is data "
            "parallel",
            stacklevel=2,
        )


@torch.compiler.assume_constant_result
def _install_in_running_ddp() -> None:
    if (replica := _compat.running_ddp()) is not None:
        ddp_setup.install_comms(replica)
        replica._float8comm_has_looked = True


@torch.compiler.assume_constant_result
def _audit_every_model() -> None:
    """Passing the module would make the compiler treat each of a model's equal blocks as new."""
    if torch.is_grad_enabled() and _compat.running_ddp() is None:
        for audit in list(Audit.unfinished):
            audit.before_forward(None)
