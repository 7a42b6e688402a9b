"""The autograd engine, the profiler, and the modes that a call may run in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

# PROFILER[IS_PROFILING] costs no call, which a function would.
PROFILER, IS_PROFILING = vars(torch.autograd.profiler), "_is_profiler_enabled"

backward_id = torch._C._current_graph_task_id
next_node_number = torch.autograd._get_sequence_nr

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LEAF_NUMBER = 2**64 - 1


def running_node_number() -> int | None:
    """Returns the sequence number of the running autograd node. Leaves have none."""
    node = torch._C._current_autograd_node()
    return None if node is None or node._sequence_nr() == _LEAF_NUMBER else node._sequence_nr()


def is_in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class _OuterBackward:
    """Process-wide, not per thread: backward runs on autograd's own threads."""

    id: int | None = None
    node_number: int | None = None


def outer_node_number() -> int | None:
    """Returns the number of the node that the outermost backward was last seen to run.

    Reentrant checkpointing's inner backward has nodes that another thread may have numbered. The
    first backward in which this is called counts as the outermost. Outside any it returns ``None``.
    """
    if not is_in_backward():
        _forget_outer_backward()  # in case it raised
        return None
    if _OuterBackward.id is None:
        _OuterBackward.id = backward_id()
        after_backward(_forget_outer_backward)
    if _OuterBackward.id == backward_id() and (number := running_node_number()) is not None:
        _OuterBackward.node_number = number
    return _OuterBackward.node_number


def _forget_outer_backward() -> None:
    _OuterBackward.id = _OuterBackward.node_number = None


def first_node_of_forward() -> int:
    """Returns the lowest number that a node can have if its backward needs what runs next.

    In an autograd function's forward, as under reentrant checkpointing, that node exists already.
    """
    _forget_outer_backward()  # in case it raised
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return next_node_number() - is_in_function


@contextmanager
def plain_modes() -> Iterator[None]:
    """For making state that outlives the call that happens to need it first."""
    with (
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def profiled(name: str) -> Callable[[_Function], _Function]:
    """Gives each call a range, while a profiler runs."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not PROFILER[IS_PROFILING]:
                return function(*args, **kwargs)
            with torch.profiler.record_function(name):
                return function(*args, **kwargs)

        return call

    return decorate


version_of = attrgetter("_version")
