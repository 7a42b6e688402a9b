"""The autograd engine, the profiler, and the modes that a call may run in."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from operator import attrgetter
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

backward_id = torch._C._current_graph_task_id
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
next_node_number = torch.autograd._get_sequence_nr
version_of = attrgetter("_version")

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LEAF_NUMBER = 2**64 - 1


def running_node_number() -> int | None:
    """Returns the sequence number of the running autograd node. Leaves have none."""
    node = torch._C._current_autograd_node()
    return None if node is None or node._sequence_nr() == _LEAF_NUMBER else node._sequence_nr()


def is_in_backward() -> bool:
    return backward_id() != -1


def is_called_from(module: str, *functions: str) -> bool:
    """Returns whether such a function of that module is on the stack, since a backward began."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return True
        frame = frame.f_back
    return False


def is_repeating_forward() -> bool:
    """Returns whether PyTorch's checkpointing, reentrant or not, is running a forward again."""
    return is_called_from("torch.utils.checkpoint", "backward", "unpack_hook")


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
