"""What float8comm keeps for each process group, and for each thread that calls one."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from float8comm import _compat
from float8comm.distributed.transport.work import Worker
from float8comm.tracking import LookUp, Placement


class TopologyOverride(NamedTuple):
    labels: tuple[Hashable, ...] | None = None
    compress_intra_node: bool = False


class GroupState:
    """It goes when the group does, so nothing in here may hold the group, except weakly."""

    any_was_called = False  # whether this process has made a compressed call, on any group

    def __init__(self, membership: str | None) -> None:
        self.membership = membership
        self.calls = 0
        self.transports: dict[torch.device, Any] = {}
        self.override: TopologyOverride | None = None
        self.discovered_nodes: dict[torch.device, list[int]] = {}
        self.placements: dict[torch.device, Placement] = {}
        self.roll_calls: dict[str, LookUp] = {}  # by type of device
        self.has_only_fast_links: dict[torch.device, bool] = {}
        self.subgroups: dict[tuple[torch.device, tuple[int, ...], int | None], Any] = {}
        self.store_calls: defaultdict[str, Iterator[int]] = defaultdict(count)  # by topic
        self.worker = Worker()
        self.worker_store: dist.Store | None = None
        self.streams: dict[torch.device, torch.Stream] = {}  # of asynchronous calls
        self.last_rule: object = ()  # of PyTorch's own collectives
        self.block_widths: WeakKeyDictionary[torch.nn.Module, frozenset[int]] = WeakKeyDictionary()
        self.announced: set[str] = set()  # each rule so far
        self.due_checks: list[Callable[[], None]] = []  # before the next compressed call
        # Transfers on gloo so far, by peer and tag; and receives that have yet to learn theirs.
        self.sends: Counter[tuple[int, int]] = Counter()
        self.receives: Counter[tuple[int, int]] = Counter()
        self.unmatched_receives: list[int] = []  # their tags
        self.receiving = threading.Lock()
        self.abandoned: list[dist.Work] = []  # gloo may still write to their buffers

    def next_seed(self) -> tuple[int, int]:
        """Returns a seed for stochastic rounding outside a model.

        A run repeats after ``torch.manual_seed``.
        """
        self.calls, GroupState.any_was_called = self.calls + 1, True
        return torch.default_generator.initial_seed(), self.calls - 1


states: WeakKeyDictionary[dist.ProcessGroup, GroupState] = WeakKeyDictionary()


def state_of(group: dist.ProcessGroup) -> GroupState:
    try:
        state = states[group]
    except KeyError:
        return states.setdefault(group, GroupState(_compat.membership(group)))
    if state.membership and state.membership != (membership := _compat.membership(group)):
        # The group was reconfigured. Ranks and counts start afresh, as they do in a new process.
        state = states[group] = GroupState(membership)
    return state


class _OwnCalls(threading.local):
    """Marks the collectives that float8comm itself issues, which have their format already."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


own_calls = _OwnCalls()
