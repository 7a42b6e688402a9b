"""The autograd engine, the profiler, and the modes that a call may run in."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

backward_id = torch._C._current_graph_task_id
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
next_node_number = torch.autograd._get_sequence_nr
running_node: Callable[[], Any] = torch._C._current_autograd_node
version_of = attrgetter("_version")

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LEAF_NUMBER = 2**64 - 1


def running_node_number() -> int | None:
    """Returns the sequence number of the running autograd node. Leaves have none."""
    node = running_node()
    return None if node is None or node._sequence_nr() == _LEAF_NUMBER else node._sequence_nr()


def is_in_backward() -> bool:
    return backward_id() != -1


def may_need_backward() -> bool:
    """Returns whether a backward may follow.

    That includes an autograd function's forward, which reentrant checkpointing will repeat.
    """
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return torch.is_grad_enabled() or is_in_function


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def outside_modes() -> Iterator[None]:
    """Leaves the caller's modes, to make state that outlives the call that first needs it."""
    with (
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def profiled(name: str) -> Callable[[_Function], _Function]:
    """Gives each call a range, while a profiler runs."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_profiling():
                return function(*args, **kwargs)
            with torch.profiler.record_function(name):
                return function(*args, **kwargs)

        return call

    return decorate


def nodes_made_since(first: int, outputs: Any) -> Iterator[Node]:
    """Yields the nodes behind ``outputs`` that this thread has made since number ``first``."""
    numbers, seen = range(first, next_node_number()), set()
    waiting = [tensor.grad_fn for tensor in tensors_in(outputs)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node._sequence_nr() in numbers:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def tensors_in(value: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from tensors_in([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])


def is_in_checkpoint() -> bool:
    """Returns whether this forward is in a non-reentrant checkpoint, and so may be repeated."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
