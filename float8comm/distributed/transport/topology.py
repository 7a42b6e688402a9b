"""Which node each rank of a group is on."""

import os
import socket
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from float8comm import _compat
from float8comm.distributed.transport.store import share


class Topology:
    """A group's ranks by node. Within a node, one rank, the carrier, deals with each outsider."""

    def __init__(self, labels: Sequence[Hashable], compress_intra_node: bool = False) -> None:
        by_label: dict[Hashable, list[int]] = {}
        for rank, label in enumerate(labels):
            by_label.setdefault(label, []).append(rank)
        self.nodes = list(by_label.values())
        self.compress_intra_node = compress_intra_node
        self.node_of = {rank: index for index, node in enumerate(self.nodes) for rank in node}
        # Counting node by node pairs equal local ranks, which share a rail, when nodes are equal.
        self._position = {rank: position for position, rank in enumerate(self.node_of)}
        self._carried: dict[int, list[int]] = {}

    @cached_property
    def has_two_levels(self) -> bool:
        return 1 < len(self.nodes) < len(self.node_of)

    def neighbours(self, rank: int) -> list[int]:
        """The ranks on this rank's node, itself included."""
        return self.nodes[self.node_of[rank]]

    def carriers(self, rank: int) -> list[int]:
        """For each node, the rank there that deals with ``rank``: on its own node, itself."""
        return [self._carrier(node, rank) for node in range(len(self.nodes))]

    def carried(self, carrier: int) -> list[int]:
        """The ranks that ``carrier`` deals with for its node, itself included."""
        if carrier not in self._carried:
            node, ranks = self.node_of[carrier], range(len(self.node_of))
            self._carried[carrier] = [r for r in ranks if self._carrier(node, r) == carrier]
        return self._carried[carrier]

    def _carrier(self, node: int, rank: int) -> int:
        if self.node_of[rank] == node:
            return rank
        return self.nodes[node][self._position[rank] % len(self.nodes[node])]


class _Override(NamedTuple):
    labels: tuple[Hashable, ...] | None
    compress_intra_node: bool


_overrides: WeakKeyDictionary[dist.ProcessGroup, _Override] = WeakKeyDictionary()
_discovered: WeakKeyDictionary[dist.ProcessGroup, tuple[str, ...]] = WeakKeyDictionary()
_topologies: WeakKeyDictionary[dist.ProcessGroup, Topology] = WeakKeyDictionary()


def set_topology(
    group: dist.ProcessGroup | None = None,
    *,
    nodes: Sequence[Hashable] | None = None,
    compress_intra_node: bool = False,
) -> None:
    """Overrides which node each rank is on. Call it alike on every rank, between collectives.

    Args:
        group: the default group if ``None``. Groups with no setting of their own, such as those of
            a device mesh, follow the default group's.
        nodes: a label for each rank of the group; equal labels share a node. By default the label
            is torchrun's ``GROUP_RANK``, or else the host name.
        compress_intra_node: in a reduction that spans nodes, also compress the sum inside each
            node. It costs one more rounding.
    """
    group = _compat.default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        return  # this rank is not in the group
    if nodes is not None and (
        not isinstance(nodes, Sequence)
        or len(nodes) != group.size()
        or not all(isinstance(label, Hashable) for label in nodes)
    ):
        raise ValueError(
            f"nodes={nodes!r} must give one label for each of the group's {group.size()} ranks, "
            "such as [0, 0, 1, 1] for two nodes of two"
        )
    _overrides[group] = _Override(None if nodes is None else tuple(nodes), compress_intra_node)
    _topologies.clear()


def topology_of(group: dist.ProcessGroup) -> Topology:
    if group not in _topologies:
        owner = group if group in _overrides else _compat.default_group()
        labels, compress_intra_node = _overrides.get(owner, _Override(None, False))
        if labels is None:
            labels = _discover(group)
        elif owner is not group:
            labels = tuple(labels[rank] for rank in dist.get_process_group_ranks(group))
        _topologies[group] = Topology(labels, compress_intra_node)
    return _topologies[group]


def node_label() -> str:
    return os.environ.get("GROUP_RANK") or socket.gethostname()


def _discover(group: dist.ProcessGroup) -> tuple[Hashable, ...]:
    if group.size() <= 2:
        return (0,) * group.size()  # two ranks have one level wherever they are
    if group not in _discovered:
        _discovered[group] = tuple(share(group, "node", node_label()))
    return _discovered[group]
