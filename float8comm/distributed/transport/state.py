"""All that float8comm keeps for a process group. It goes when the group does."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from float8comm import _compat
from float8comm.distributed.transport.work import Worker


class TopologyOverride(NamedTuple):
    labels: tuple[Hashable, ...] | None = None
    compress_intra_node: bool = False


class GroupState:
    """Nothing in here may hold the group itself, except weakly."""

    def __init__(self, membership: str | None) -> None:
        self.membership = membership
        self.calls = 0
        self.transports: dict[torch.device, Any] = {}
        self.override: TopologyOverride | None = None
        self.discovered_nodes: dict[torch.device, list[int]] = {}
        self.has_only_fast_links: dict[torch.device, bool] = {}
        self.subgroups: dict[tuple[torch.device, tuple[int, ...], int | None], Any] = {}
        self.store_calls: Counter[str] = Counter()  # by topic
        self.worker = Worker()
        self.worker_store: dist.Store | None = None
        self.streams: dict[torch.device, torch.Stream] = {}  # of asynchronous calls
        self.last_rule: object = ()  # of PyTorch's own collectives
        self.announced: list[str] = []  # each rule so far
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
        self.calls += 1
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
