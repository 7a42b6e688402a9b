"""Looks inside modules and their wrappers."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from float8comm._compat.autograd import is_called_from

# Under these names, torch.compile and activation checkpointing keep what they wrap.
WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
EXPORTED_MODULE_NAME = "_export_root"  # likewise torch.export


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Returns a child under each of its names, where ``named_children`` gives only the first."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def parameters_and_buffers(roots: list[nn.Module]) -> list[Tensor]:
    """Lists them in a fraction of the time that ``parameters()`` takes, since it makes no names."""
    waiting: list[Any] = list(roots)
    seen, tensors = set(), []
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            waiting += module._modules.values()
            tensors += [*module._parameters.values(), *module._buffers.values()]
    return [tensor for tensor in tensors if tensor is not None]


def copy_with(
    module: nn.Module, convert: Callable[[Tensor], Tensor], sharing: nn.Module | None = None
) -> nn.Module:
    """Returns a copy of a module with each tensor converted, except for the child ``sharing``.

    FSDP2's modules refuse ``deepcopy``.
    """
    if module is sharing:
        return module
    clone: Any = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(clone)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for tensors in clone._parameters, clone._buffers:
        tensors.update({name: convert(t) for name, t in tensors.items() if t is not None})
    for name, child in children_of(module):
        clone._modules[name] = copy_with(child, convert, sharing)
    return clone


def is_loading_pretrained() -> bool:
    """Returns whether transformers' ``from_pretrained`` is applying a ``TorchAoConfig``."""
    return is_called_from("transformers.integrations.torchao", "convert")


def add_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Adds it once, by name: PyTorch's next number may be one that a loaded module has."""
    hooks: Any = module._load_state_dict_pre_hooks
    if not any(getattr(wrapped, "hook", None) is hook for wrapped in hooks.values()):
        hooks[hook.__name__] = nn.modules.module._WrappedHook(hook, module)


def remove_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, wrapped in hooks.items() if getattr(wrapped, "hook", None) is hook]:
        del hooks[key]
