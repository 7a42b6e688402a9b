"""Knows whether a module that must stay exact is running, forward or backward.

Hooks mark its forward. Its backward is the autograd nodes that its forward made, which get a tag.
Neither depends on the order in which autograd runs nodes, so every rank decides alike.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from float8comm import _compat
from float8comm._compat import module_calls

_TAG = "float8comm_excluded"
_REASON = (
    "a module in compress_collectives' exclude runs between graphs; allow graph breaks, or "
    "compile the model's blocks and leave that module outside them"
)


class _Forward(NamedTuple):
    module: nn.Module
    first_node: int
    may_be_recomputed: bool


class _Running(threading.local):
    def __init__(self) -> None:
        self.forwards: list[_Forward] = []


_lock = threading.Lock()
_users: Counter[nn.Module] = Counter()
_unhook: dict[nn.Module, Callable[[], None]] = {}
_running = _Running()


@contextmanager
def excluding(modules: Sequence[nn.Module]) -> Iterator[None]:
    with _lock:
        for module in modules:
            if not _users[module]:
                _unhook[module] = module_calls.surround(module, _TAG, _before, _after)
            _users[module] += 1
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                _users[module] -= 1
                if not _users[module]:
                    del _users[module]
                    _unhook.pop(module)()
            # No hook runs after a KeyboardInterrupt.
            _running.forwards = [f for f in _running.forwards if f.module in _users]


def is_excluded() -> bool:
    if _running.forwards:
        return True
    node = module_calls.running_node() if _users else None
    if node is None or _TAG not in (tags := node.metadata):  # type: ignore[operator]
        return False
    # The node may be the first to need a checkpoint that has other modules in it too.
    return not (tags[_TAG].may_be_recomputed and module_calls.is_recomputing())  # type: ignore[index]


@torch.compiler.disable(reason=_REASON)
def _before(module: nn.Module, args: Any) -> None:
    if module in _users:  # a copy of the module has its hooks too
        first_node = _compat.next_node_number()
        _running.forwards.append(_Forward(module, first_node, module_calls.may_be_recomputed()))


@torch.compiler.disable(reason=_REASON)
def _after(module: nn.Module, args: Any, outputs: Any) -> None:
    if _running.forwards and _running.forwards[-1].module is module:
        forward = _running.forwards.pop()
        for node in module_calls.nodes_made_since(forward.first_node, outputs):
            node.metadata[_TAG] = forward  # type: ignore[index]
