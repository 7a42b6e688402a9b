"""Which module is running, and which module made the autograd node that is running."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

from float8comm._compat import next_node_number

_RECOMPUTING = ("torch.nn.modules.module", "torch.utils.checkpoint")

running_node: Callable[[], Node | None] = torch._C._current_autograd_node


def surround(
    module: nn.Module, key: str, before: Callable[..., None], after: Callable[..., None]
) -> Callable[[], None]:
    """Adds hooks outside all the module's others. Returns what removes them.

    The compiler guards on a hook's key, so PyTorch's new number for each would make it recompile.
    """
    pre_hooks: Any = module._forward_pre_hooks
    hooks: Any = module._forward_hooks
    always_called: Any = module._forward_hooks_always_called
    pre_hooks[key], hooks[key], always_called[key] = before, after, True
    pre_hooks.move_to_end(key, last=False)
    # Code that was compiled when the module had no hooks does not look for any. It does check the
    # instance's own forward, so that changes to one that does the same.
    own = vars(module).get("forward")
    vars(module)["forward"] = stand_in = module.forward if own is None else partial(own)

    def remove() -> None:
        del pre_hooks[key], hooks[key], always_called[key]
        if vars(module).get("forward") is stand_in:
            del module.forward
            vars(module).update({} if own is None else {"forward": own})

    return remove


def nodes_made_since(first: int, outputs: Any) -> Iterator[Node]:
    """Those behind ``outputs`` that this thread has made since ``next_node_number`` gave that."""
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


def may_be_recomputed() -> bool:
    """Whether this forward is inside an activation checkpoint, which saves tensors by hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_recomputing() -> bool:
    """In a backward: whether the running node has started a forward, to get its saved tensors."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if "__name__" in frame.f_globals and frame.f_globals["__name__"] in _RECOMPUTING:
            return True
        frame = frame.f_back
    return False
