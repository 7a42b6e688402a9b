"""Finds which node each rank of a group is on, and joins the nodes with rails."""

import os
import socket
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from float8comm import _compat, hardware
from float8comm.distributed.transport.agreement import (
    agree_via_store,
    check_same,
    has_shared_store,
    roll_call,
)
from float8comm.distributed.transport.state import TopologyOverride, state_of, states
from float8comm.format import check_flags
from float8comm.tracking import LookUp, Placement

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Topology:
    """A group's ranks by node. A rail joins the ranks that have the same index in every node.

    There are as many rails as the largest node has ranks. In a smaller node, ranks are proxies on
    the rails that it lacks: they carry its traffic there, but own no part of the result.
    """

    def __init__(self, labels: Sequence[Hashable], compress_intra_node: bool = False) -> None:
        by_label: dict[Hashable, list[int]] = {}
        for rank, label in enumerate(labels):
            by_label.setdefault(label, []).append(rank)
        self.nodes = list(by_label.values())
        self.node_of = {rank: index for index, node in enumerate(self.nodes) for rank in node}
        self.rail_count = max(map(len, self.nodes))
        self.has_two_levels = 1 < len(self.nodes) < len(labels)
        self.compress_intra_node = compress_intra_node
        # Whether the nodes are of one size, and each holds consecutive ranks.
        self.is_regular = len(self.nodes) * self.rail_count == len(labels) and all(
            node[-1] - node[0] < self.rail_count for node in self.nodes
        )

    def neighbours(self, rank: int) -> list[int]:
        """Returns the ranks on this rank's node, itself included."""
        return self.nodes[self.node_of[rank]]

    def rails_of(self, rank: int) -> range:
        """Returns the rank's own rail, and then any on which it is a proxy."""
        node = self.neighbours(rank)
        return range(node.index(rank), self.rail_count, len(node))

    def rail(self, index: int) -> list[int]:
        """Returns each node's rank on this rail."""
        return [node[index % len(node)] for node in self.nodes]

    def owners(self, index: int) -> list[int | None]:
        """Returns the rail without its proxies."""
        return [node[index] if index < len(node) else None for node in self.nodes]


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
        nodes: a label for each rank of the group; equal labels share a node. By default, nodes are
            NCCL's. On gloo the label is torchrun's ``GROUP_RANK``, or else the host name.
        compress_intra_node: in a reduction that spans nodes, also compress the sum inside each
            node. It costs one more rounding. It also lets GPUs that share a node use weight deltas.

    Raises:
        TypeError: ``compress_intra_node`` is not a bool.
        ValueError: ``nodes`` does not have one label for each rank, or the group can be
            reconfigured.
    """
    check_flags(compress_intra_node=compress_intra_node)
    group = _compat.default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        return  # this rank is not in the group
    if nodes is not None and (_compat.is_torchft(group) or _compat.is_reconfigurable(group)):
        raise ValueError(
            "a group of torchft's, or one made with enable_reconfigure, cannot be divided into "
            "nodes, since its members may change"
        )
    if nodes is not None and (
        not isinstance(nodes, Sequence)
        or len(nodes) != group.size()
        or not all(isinstance(label, Hashable) for label in nodes)
    ):
        raise ValueError(
            f"nodes={nodes!r} must give one label for each of the group's {group.size()} ranks, "
            "such as [0, 0, 1, 1] for two nodes of two"
        )
    for state in list(states.values()):
        state.worker.join()  # calls already made keep the topology that they were made under
        state.has_only_fast_links.clear()
        state.placements.clear()
        for transport in state.transports.values():
            transport.forget_topology()
    labels = None if nodes is None else tuple(nodes)
    state_of(group).override = TopologyOverride(labels, compress_intra_node)


def topology_of(group: dist.ProcessGroup, device: torch.device) -> Topology:
    if _compat.is_reconfigurable(group):  # its members need not share a store, or stay the same
        return Topology([0] * group.size())
    override, labels = _override_for(group)
    if labels is None:
        # Two ranks have one level wherever they are.
        labels = discover_nodes(group, device) if group.size() > 2 else [0] * group.size()
    return Topology(labels, override.compress_intra_node)


def placement_of(group: dist.ProcessGroup, device: torch.device) -> Placement:
    """Returns where ``track()`` finds this rank's neighbours. Call it at both ends of a transfer.

    See [Note: counting never waits for a rank].
    """
    state = state_of(group)
    if device not in state.placements:
        backend = _compat.backend_name(group, device) if _compat.has_backend(group, device) else ""
        look_up = _neighbour_finder(group, device, backend)
        state.placements[device] = Placement(group.rank(), group.size(), look_up, backend == "gloo")
    return state.placements[device]


def _neighbour_finder(group: dist.ProcessGroup, device: torch.device, backend: str) -> LookUp:
    state, rank = state_of(group), group.rank()
    is_fixed = state.override or not _compat.is_reconfigurable(group)
    labels = _override_for(group)[1] if is_fixed else None
    if labels is None and backend and has_shared_store(group):
        if device.type not in state.roll_calls:
            topic, label = f"nodes of {device.type}", node_label(backend, device)
            state.roll_calls[device.type] = roll_call(group, topic, label)
        return state.roll_calls[device.type]
    labels = labels or ([0] * group.size() if backend == "fake" else range(group.size()))
    return lambda: ({peer for peer, label in enumerate(labels) if label == labels[rank]}, True)


def check_same_nodes(
    group: dist.ProcessGroup, replicas: dist.ProcessGroup, device: torch.device
) -> None:
    """Raises unless the ranks of ``replicas``, which each have their own ``group``, round alike."""
    if not has_shared_store(replicas):
        return
    topology = topology_of(group, device)
    nodes = f"{topology.nodes}{' compressed' * topology.compress_intra_node}"
    facts = {"the nodes of their data-parallel group": nodes if topology.has_two_levels else "flat"}
    advice = (
        "they hold replicas of a parameter, which would drift apart if their groups lie "
        "differently on nodes, so use a mesh whose inner dimensions divide a node's ranks, or call "
        "set_topology with nodes that make the groups alike"
    )
    check_same(replicas, "layout", facts, advice)


def has_only_fast_links(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Returns whether the group's GPUs share a node. The first call may wait for all ranks."""
    if _compat.backend_name(group, device) == "gloo" or _compat.is_reconfigurable(group):
        return False
    return len(set(_override_for(group)[1] or discover_nodes(group, device))) == 1


def _override_for(group: dist.ProcessGroup) -> tuple[TopologyOverride, Sequence[Hashable] | None]:
    """Returns what ``set_topology`` has said of this group, and its label for each rank."""
    if not (state_of(group).override or _compat.is_listed(group)):
        return TopologyOverride(), range(group.size())  # such as torchft's replicas, at their sites
    owner = group if state_of(group).override else _compat.default_group()
    override = state_of(owner).override or TopologyOverride()
    if override.labels is None or owner is group:
        return override, override.labels
    return override, [override.labels[rank] for rank in dist.get_process_group_ranks(group)]


def discover_nodes(group: dist.ProcessGroup, device: torch.device) -> list[int]:
    """Returns the number of each rank's node. The first call waits for all ranks."""
    found = state_of(group).discovered_nodes
    if device not in found:
        label = node_label(_compat.backend_name(group, device), device)
        found[device] = agree_via_store(group, "node", label, _numbered)
    return found[device]


def _numbered(labels: list[str]) -> list[int]:
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    return [numbers[label] for label in labels]


def node_label(backend: str, device: torch.device) -> str:
    if backend == "gloo":
        return os.environ.get("GROUP_RANK") or socket.gethostname()
    # As NCCL decides: hosts that share an NVLink fabric are one node.
    if os.environ.get("NCCL_MNNVL_ENABLE") != "0" and (domain := hardware.nvlink_domain(device)):
        return domain
    boot_id = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""
    return os.environ.get("NCCL_HOSTID", socket.gethostname() + boot_id)
