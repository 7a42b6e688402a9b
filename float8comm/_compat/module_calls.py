"""Hooks around a module's call, and the autograd nodes that the call made."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from inspect import ismethod
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import trace_rules
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

from float8comm._compat import WeakMethod, next_node_number

running_node: Callable[[], Node | None] = torch._C._current_autograd_node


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
    """Adds it by key, since PyTorch's next number may be one that a loaded module has."""
    _hook_tables(module)[0][key] = hook


def has_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def remove_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    for key in [key for key, other in module._forward_pre_hooks.items() if other is hook]:
        del module._forward_pre_hooks[key]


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
    vars(module)["forward"] = stand_in = module.forward if own is None else partial(own)

    def remove() -> None:
        remove_outer_hooks(module, key)
        if vars(module).get("forward") is stand_in:
            del module.forward
            vars(module).update({} if own is None else {"forward": own})

    return remove


def nodes_made_since(first: int, outputs: Any) -> Iterator[Node]:
    """Yields the nodes behind ``outputs`` that this thread has made since number ``first``."""
    numbers, seen = range(first, next_node_number()), set()
    waiting = [tensor.grad_fn for tensor in _tensors_in(outputs)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() in numbers:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def _tensors_in(value: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors_in([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])


def is_in_checkpoint() -> bool:
    """Returns whether this forward is in a non-reentrant checkpoint, and so may be repeated."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
