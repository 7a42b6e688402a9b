"""Looks inside modules and their wrappers, and gives them hooks."""

import copy
from collections.abc import Callable
from functools import partial
from inspect import ismethod
from typing import Any

from torch import Tensor, nn
from torch._dynamo import trace_rules

from float8comm._compat.patches import WeakMethod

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


def add_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Adds it once, by name: PyTorch's next number may be one that a loaded module has."""
    hooks: Any = module._load_state_dict_pre_hooks
    if not any(getattr(wrapped, "hook", None) is hook for wrapped in hooks.values()):
        hooks[hook.__name__] = nn.modules.module._WrappedHook(hook, module)


def add_outer_hooks(
    module: nn.Module, key: str, before: Callable[..., None], after: Callable[..., None]
) -> None:
    """Adds hooks outside all the module's others. ``after`` runs even if the forward raises.

    The compiler guards on a hook's key, so PyTorch's new number for each would make it recompile.
    """
    pre_hooks, hooks, always_called = _hook_tables(module)
    pre_hooks[key], hooks[key], always_called[key] = before, after, True
    pre_hooks.move_to_end(key, last=False)


def keep_hook_last(module: nn.Module, key: str) -> None:
    """Moves ``after`` behind the forward hooks that have been registered since."""
    if key in module._forward_hooks:
        module._forward_hooks.move_to_end(key)


def remove_outer_hooks(module: nn.Module, key: str) -> None:
    for table in _hook_tables(module):
        table.pop(key, None)


def add_call_hooks(
    module: nn.Module, key: str, before: Callable[..., None], after: Callable[..., None]
) -> None:
    """Adds outer hooks that stay outside the graph if the module is compiled in place.

    That is so of any hooks, unless the module's forward is PyTorch's own, as a ``Sequential``'s.
    """
    is_traced_whole = ismethod(module.forward) and trace_rules.check(module.forward)
    if is_traced_whole and (compiled := module._compiled_call_impl):
        module._compiled_call_impl = partial(_call_between, compiled, before, after, module)
    else:
        add_outer_hooks(module, key, before, after)
    if is_traced_whole:
        vars(module)["compile"] = WeakMethod(partial(_compile, key, before, after), module)


def remove_call_hooks(module: nn.Module, key: str) -> None:
    remove_outer_hooks(module, key)
    if isinstance(vars(module).get("compile"), WeakMethod):
        del vars(module)["compile"]
    if getattr(call := module._compiled_call_impl, "func", None) is _call_between:
        module._compiled_call_impl = call.args[0]  # type: ignore[union-attr]


def _compile(
    key: str, before: Any, after: Any, module: nn.Module, /, *args: Any, **kwargs: Any
) -> None:
    type(module).compile(module, *args, **kwargs)
    remove_outer_hooks(module, key)
    add_call_hooks(module, key, before, after)


def _call_between(
    call: Any, before: Any, after: Any, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    before(module, args)
    outputs = None
    try:
        return (outputs := call(*args, **kwargs))
    finally:
        after(module, args, outputs)


def add_forward_pre_hook(module: nn.Module, key: str, hook: Callable[..., Any]) -> None:
    """Adds it once, by key: PyTorch's next number may be one that a loaded module has."""
    if hook not in module._forward_pre_hooks.values():
        _hook_tables(module)[0][key] = hook


def remove_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Removes it from before the forward or a load, whatever key a pickle has given it."""
    for hooks in module._forward_pre_hooks, module._load_state_dict_pre_hooks:
        for key in [key for key, other in hooks.items() if getattr(other, "hook", other) is hook]:
            del hooks[key]


def child_named(module: nn.Module, name: str) -> nn.Module | None:
    return module._modules.get(name)


def _hook_tables(module: nn.Module) -> tuple[Any, Any, Any]:
    return module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called


def surround(
    module: nn.Module, key: str, before: Callable[..., None], after: Callable[..., None]
) -> Callable[[], None]:
    """Adds outer hooks that even code compiled earlier will run. Returns what removes them."""
    add_outer_hooks(module, key, before, after)
    # Code that was compiled when the module had no hooks does not look for any. It does check the
    # instance's own forward, so that changes to one that does the same.
    own = vars(module).get("forward")
    vars(module)["forward"] = same = module.forward if own is None else partial(own)

    def remove() -> None:
        remove_outer_hooks(module, key)
        if vars(module).get("forward") is same:
            del module.forward
            vars(module).update({} if own is None else {"forward": own})

    return remove
