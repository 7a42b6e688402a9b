"""Decides which of a model's blocks keep a copy for weight deltas. The others gather as stock does.

A copy is worth its memory only where it saves the network, and only while the GPU has room. Ranks
can differ in both their GPUs and what else they hold, so they vote once for each block.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm.distributed.algorithms import plans
from float8comm.distributed.transport import Geometry
from float8comm.distributed.transport.agreement import agree_via_store
from float8comm.distributed.transport.launch import transport_of
from float8comm.distributed.transport.topology import Topology, has_only_fast_links

logger = logging.getLogger("float8comm")

_IN_ONE_NODE = (
    "their shards lie inside one node, where a copy saves no network (if its links are slow, call "
    "float8comm.distributed.set_topology(compress_intra_node=True))"
)
_NO_ROOM = "their copies would take more than a quarter of a GPU's memory"


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def memory_of(device: torch.device) -> int:
    return torch.get_device_module(device).get_device_properties(device).total_memory


class _Decision(NamedTuple):
    topology: Topology
    part_bytes: int
    device: torch.device
    reserved_bytes: int  # even while ``resync`` has freed the copy
    refusal: str | None

    def applies_to(self, topology: Topology, own: Tensor) -> bool:
        # By value, since a ``set_topology`` for another group renews it on only some of our ranks.
        return (
            self.part_bytes == own.nbytes
            and self.topology.compress_intra_node == topology.compress_intra_node
            and (self.topology is topology or self.topology.nodes == topology.nodes)
        )


class CopyBudget:
    """One for each model. The models on a GPU share its quarter."""

    def __init__(self, blocks: int, compresses_more: Callable[[], bool]) -> None:
        self._blocks, self._compresses_more, self._has_news = blocks, compresses_more, False
        self._decisions: WeakKeyDictionary[object, _Decision] = WeakKeyDictionary()
        _budgets.add(self)

    def allows(self, block: object, group: dist.ProcessGroup, own: Tensor) -> bool:
        """Returns whether the block keeps a copy. Every rank of the group must call it."""
        if not is_gpu(own.device):
            return True
        geometry, last = transport_of(group, own.device).geometry, self._decisions.get(block)
        if is_new := last is None or not last.applies_to(geometry.topology, own):
            self._decisions.pop(block, None)
            self._decisions[block], self._has_news = _decide(group, geometry, own), True
        # A block may never run, so the first pass is also over when one comes round again.
        if self._has_news and (not is_new or (not last and len(self._decisions) == self._blocks)):
            self._report()
        return self._decisions[block].refusal is None

    def reserved_on(self, device: torch.device) -> int:
        return sum(d.reserved_bytes for d in self._decisions.values() if d.device == device)

    def _report(self) -> None:
        self._has_news = False
        refusals = Counter(d.refusal for d in self._decisions.values() if d.refusal)
        for reason, count in refusals.items():
            message = "%d of %d blocks are gathered whole, without weight deltas, since %s"
            logger.info(message, count, self._blocks, reason)
        if refusals.total() == len(self._decisions) and not self._compresses_more():
            warnings.warn(
                "weight deltas have nothing to compress in this model's blocks, since "
                f'{" or ".join(refusals)}; a recipe such as "fp8" would also compress gradients',
                stacklevel=2,
            )


_budgets: WeakSet[CopyBudget] = WeakSet()


def _decide(group: dist.ProcessGroup, geometry: Geometry, own: Tensor) -> _Decision:
    decided = partial(_Decision, geometry.topology, own.nbytes, own.device)
    if not geometry.topology.compress_intra_node and has_only_fast_links(group, own.device):
        return decided(0, _IN_ONE_NODE)
    rows = plans.rank_order(geometry).block
    needed = (rows.stop - rows.start) * own.nbytes
    reserved = sum(budget.reserved_on(own.device) for budget in _budgets)
    fits = reserved + needed <= memory_of(own.device) // 4
    if agree_via_store(group, "room for a copy", fits, all):
        return decided(needed, None)
    return decided(0, _NO_ROOM)
