"""Knows which marked module is running, in forward or in backward.

[Note: a module's backward]
Hooks mark a module's forward. Its backward is the autograd nodes that the forward made, which are
tagged when it ends. That does not depend on the order in which autograd runs nodes, or on its
threads, so every rank decides alike. A forward that checkpointing repeats follows the node that
asked for it if the checkpoint lies inside the module, and otherwise the hooks, which run again. A
reentrant checkpoint makes its nodes only in backward, and they are tagged then.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from float8comm import _compat
from float8comm._compat import callers
from float8comm.distributed.interception.payloads import BlockCall
from float8comm.distributed.interception.rules import Rule

_TAG = "float8comm_region"
_REASON = (
    "a module in compress_collectives' exclude runs between graphs; allow graph breaks, or "
    "compile the model's blocks and leave that module outside them"
)


class Region(NamedTuple):
    """One forward of a module."""

    rule: Rule | None  # for the groups that no context names
    is_excluded: bool  # whether it stays exact on those that one does, too
    block: BlockCall | None
    module_id: int
    first_node: int
    is_in_checkpoint: bool


class _Running(threading.local):
    def __init__(self) -> None:
        self.regions: list[tuple[Region, FrameType | None]] = []  # with their modules' calls


_running = _Running()


def enter(
    module: nn.Module,
    rule: Rule | None,
    *,
    block: BlockCall | None = None,
    is_excluded: bool = False,
) -> None:
    if (outer := _innermost()) and outer.is_excluded:
        rule, is_excluded = None, True
    origin = id(module), _compat.next_node_number(), _compat.is_in_checkpoint()
    _running.regions.append((Region(rule, is_excluded, block, *origin), callers.module_call()))


def leave(module: nn.Module, outputs: Any) -> None:
    if (region := _innermost()) and region.module_id == id(module):
        _running.regions.pop()
        _tag(region, region.first_node, outputs)


def _tag(region: Region, first_node: int, outputs: Any) -> None:
    for node in _compat.nodes_made_since(first_node, outputs):
        if node.metadata.setdefault(_TAG, region) is region:  # type: ignore[attr-defined]
            callers.after_recomputing(node, partial(_tag, region))


def _innermost() -> Region | None:
    """Returns the region whose forward is running.

    PyTorch runs no hook after a ``KeyboardInterrupt`` or ``sys.exit``, so a region also ends once
    its module's call has left the stack.
    """
    while _running.regions:
        region, call = _running.regions[-1]
        if call is None or callers.is_running(call):
            return region
        _running.regions.pop()
    return None


def current() -> Region | None:
    if _running.regions and (region := _innermost()):
        return region
    if (node := _compat.running_node()) is None:
        return None
    region = node.metadata.get(_TAG)  # type: ignore[attr-defined]
    return None if region and region.is_in_checkpoint and callers.is_recomputing() else region


_lock = threading.Lock()
_excluded: Counter[nn.Module] = Counter()
_unhook: dict[nn.Module, Callable[[], None]] = {}


@contextmanager
def excluding(modules: Sequence[nn.Module]) -> Iterator[None]:
    with _lock:
        for module in modules:
            if not _excluded[module]:
                _unhook[module] = _compat.surround(module, _TAG, _before, _after)
            _excluded[module] += 1
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                _excluded[module] -= 1
                if not _excluded[module]:
                    del _excluded[module]
                    _unhook.pop(module)()


@torch.compiler.disable(reason=_REASON)
def _before(module: nn.Module, args: Any) -> None:
    if module in _excluded:  # a copy of the module has its hooks too
        enter(module, None, is_excluded=True)


@torch.compiler.disable(reason=_REASON)
def _after(module: nn.Module, args: Any, outputs: Any) -> None:
    if module in _excluded:
        leave(module, outputs)
