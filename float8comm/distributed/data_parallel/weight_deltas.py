"""FSDP2's all-gather under ``weight_deltas``, and when it keeps and uses a copy of the weights.

[Note: when the host waits for sizes]
NCCL must be told a message's size, so the host has to see the sizes before it can send the deltas.
A prefetch is issued before the current block is launched, and waiting then would idle the GPU. So
inside a forward or a backward, the second half of the gather is enqueued only when FSDP2 asks for
the weights. It goes on the gather's own stream, where it overlaps the blocks queued by then.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, hardware
from float8comm._compat.callers import Caller, callers
from float8comm.codec import deltas
from float8comm.distributed.algorithms import plans
from float8comm.distributed.algorithms.gather import NodeCopy, Proposal
from float8comm.distributed.data_parallel.fsdp_comms import WeightComm
from float8comm.distributed.transport import Geometry
from float8comm.distributed.transport.agreement import agree_via_store
from float8comm.distributed.transport.launch import Call, launch, transport_of, uses_gloo
from float8comm.distributed.transport.state import own_calls, state_of
from float8comm.distributed.transport.topology import Topology, has_only_fast_links, placement_of
from float8comm.distributed.transport.work import has_streams
from float8comm.scaling.state import CompressionState

logger = logging.getLogger("float8comm")

_IN_ONE_NODE = (
    "their shards lie inside one node, where a copy saves no network (if its links are slow, call "
    "float8comm.distributed.set_topology(compress_intra_node=True))"
)
_ONLY_REPLICAS_CROSS = (
    "weight deltas save nothing between nodes here, since the shards lie inside each node and the "
    'replicas\' gradients travel exact; a recipe such as "fp8" would compress those'
)
_NO_ROOM = "their copies would take more than a quarter of a GPU's memory"
_FURTHER_BACKWARDS = 32


class DeltaAllGather(WeightComm):
    def __init__(
        self, compression: CompressionState, group: _compat.ParameterGroup, budget: "CopyBudget"
    ) -> None:
        super().__init__(compression, group)
        self._budget = budget
        self._forwards = self._mode.passes = OpenForwards()
        self.copy: NodeCopy | None = None
        self._elements: dict[tuple[torch.dtype, int], torch.dtype] = {}

    def free_copy(self) -> None:
        # A prefetch may still be using it, on a thread or on a stream.
        if (group := self._group.shard_process_group) is not None:
            state_of(group).worker.join()
        if self.copy is not None and has_streams(self.copy.rows):
            torch.accelerator.synchronize(self.copy.rows.device)
        if not self._group.has_pending_all_gather:
            self._mode.on_wait = None
        self.copy = None
        self._forwards.bypass()

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        self._mode.on_wait = None  # FSDP2 drops a prefetch that it turned out not to need
        # After an integer reshard_after_forward, a few ranks hold the weights that forward saw.
        is_among_few = group.size() != self._group.shard_ranks
        if is_among_few or self._mode.is_exact or not input_tensor.numel():
            if not is_among_few:
                self._forwards.bypass()
            return self._gather_exact(output_tensor, input_tensor, group, async_op)
        self._prepare(group, input_tensor.device)
        if not self._budget.allows(self, group, input_tensor):
            if self.copy is not None:  # the topology has changed
                self.free_copy()
            self._forwards.bypass()
            return self._gather_exact(output_tensor, input_tensor, group, async_op)
        if hardware.is_capturing(input_tensor.device):
            raise RuntimeError(
                "a CUDA graph cannot capture weight_deltas, whose sizes change from step to step; "
                "turn them off, or capture only the model's blocks"
            )
        # See [Note: which gathers update the copy].
        may_reuse = self._forwards.saw_the_copy and self._serves_a_backward()
        element, counts = self._element(input_tensor), self._forwards.counts()
        is_in_pass = self._group.is_in_forward or self._group.is_in_backward
        defers = is_in_pass and not uses_gloo(group, input_tensor.device)

        def gather(call: Call) -> None:
            call.meter.add_uncompressed(output_tensor.nbytes - input_tensor.nbytes)
            copy, own, geometry = self.copy, input_tensor.view(element), call.transport.geometry
            if copy is None or copy.geometry is not geometry or copy.numel != own.numel():
                self.copy = copy = None  # first, or there would be two
                self.copy = copy = NodeCopy(geometry, own)
            elif may_reuse:
                return copy.gather(call, output_tensor.view(call.size, -1))
            finish = partial(self._finish, call, copy, copy.propose(call, own, counts))
            if not defers:
                return finish(output_tensor)
            stream = torch.accelerator.current_stream(own.device) if has_streams(own) else None
            self._mode.on_wait = partial(_resume, finish, stream)
            return None

        return launch("fsdp all_gather", group, gather, [], [output_tensor], async_op)

    def _serves_a_backward(self) -> bool:
        """Tells a backward's own gathers from those of a new forward in a gradient's hook."""
        return _compat.is_in_backward() and (
            self._group.is_in_backward or Caller.RECOMPUTER in callers(until=Caller.BACKWARD)
        )

    def _finish(self, call: Call, copy: NodeCopy, proposal: Proposal, output: Tensor) -> None:
        # FSDP2 gathers in place, so this rank's row of the output still holds its input.
        parts = output.view(call.size, -1)
        self._forwards.after_update(*copy.update(call, proposal, parts[call.rank]))
        copy.gather(call, parts)

    def _element(self, buffer: Tensor) -> torch.dtype:
        """Returns the dtype to read the buffer as. Any is exact, but the right one is smallest."""
        if buffer.dtype in deltas.DTYPES:
            return buffer.dtype
        if (form := (buffer.dtype, buffer.nbytes)) not in self._elements:
            group, nbytes = self._group, Counter[torch.dtype]()
            pairs = zip(group.parameters, group.sharded_parameters, strict=True)
            trained = {described.owners for described, p in pairs if p.requires_grad}
            for found in group.all_gather_inputs():
                nbytes[found.dtype] += found.nbytes * (found.parameter.owners in trained)
            fitting = [d for d in nbytes if d in deltas.DTYPES and not buffer.nbytes % d.itemsize]
            self._elements[form] = max(fitting, key=nbytes.__getitem__, default=torch.float8_e4m3fn)
        return self._elements[form]


@_compat.profiled("float8comm::fsdp all_gather")
def _resume(finish: Callable[[Tensor], None], stream: torch.Stream | None, output: Tensor) -> None:
    """Finishes a gather that was left waiting for its sizes.

    See [Note: when the host waits for sizes].
    """
    with own_calls:
        if stream is None:
            return finish(output)
        with stream:
            finish(output)
        return torch.accelerator.current_stream(output.device).wait_stream(stream)


class OpenForwards:
    """Counts one FSDP2 group's forwards that have yet to have their backward.

    [Note: which gathers update the copy]
    Every gather for a new forward does, so that it sees the masters, whatever has written to them.
    A backward may take the copy as it is if that still holds what its own forward saw. Every rank
    must decide alike, or some would wait for an exchange that the others skip. Autograd's numbers,
    grad mode and a graph's lifetime can differ by rank, so each rank counts FSDP2's forwards and
    backwards, and the decision rests on the highest counts in the last exchange of sizes.

    A change of the copy strands the forwards that still await a backward. Nothing tells which of
    the next backwards is theirs, or whether their graphs were dropped, so a good many gather
    afresh. That costs only an exchange of sizes, and one stray forward does not slow the rest of
    the run.
    """

    def __init__(self) -> None:
        self._open = 0  # since the copy last changed
        self._doubtful_backwards = 0
        self._was_bypassed = self._expects_backward = False
        self._sure_backwards = 0

    @property
    def saw_the_copy(self) -> bool:
        """Whether a backward that runs now belongs to a forward that saw the present copy."""
        return self._sure_backwards > 0 and not (self._doubtful_backwards or self._was_bypassed)

    def before_unshard(self) -> None:
        self._expects_backward = _compat.may_need_backward() and not _compat.is_in_backward()

    def after_forward(self) -> None:
        self._open += self._expects_backward

    def after_backward(self) -> None:
        self._open = max(self._open - (not _compat.keeps_graph()), 0)
        self._sure_backwards = max(self._sure_backwards - 1, 0)
        self._doubtful_backwards = max(self._doubtful_backwards - 1, 0)

    def bypass(self) -> None:
        """Notes that the group's weights were gathered without the copy, or that it was freed."""
        self._was_bypassed = True

    def counts(self) -> tuple[int, ...]:
        return self._open, self._doubtful_backwards, self._was_bypassed, self._expects_backward

    def after_update(self, highest_counts: Sequence[int], has_changed: bool) -> None:
        self._open, self._doubtful_backwards, was_bypassed, expects_backward = highest_counts
        if self._open and (has_changed or was_bypassed):
            self._open, self._doubtful_backwards = 0, self._open + _FURTHER_BACKWARDS
        self._sure_backwards, self._was_bypassed = self._open + expects_backward, False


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
    """Decides which of a model's blocks keep a copy. The others gather as stock does.

    A copy is worth its memory only where it saves the network, and only while the GPU has room.
    Ranks can differ in both their GPUs and what else they hold, so they vote once for each block.
    The models on a GPU share its quarter.
    """

    def __init__(self, blocks: int, compresses_more: Callable[[], bool]) -> None:
        self._blocks, self._compresses_more, self._has_news = blocks, compresses_more, False
        self._decisions: WeakKeyDictionary[object, _Decision] = WeakKeyDictionary()
        self._cpu_groups: WeakSet[dist.ProcessGroup] = WeakSet()
        self._has_warned_of_network = False
        _budgets.add(self)

    def allows(self, block: object, group: dist.ProcessGroup, own: Tensor) -> bool:
        """Returns whether the block keeps a copy. Every rank of the group must call it."""
        if not is_gpu(own.device):
            self._cpu_groups.add(group)
            return True
        geometry, last = transport_of(group, own.device).geometry, self._decisions.get(block)
        if is_new := last is None or not last.applies_to(geometry.topology, own):
            self._decisions.pop(block, None)
            self._decisions[block], self._has_news = _decide(group, geometry, own), True
        # A block may never run, so the first pass is also over when one comes round again.
        if self._has_news and (not is_new or (not last and len(self._decisions) == self._blocks)):
            self._report()
        return self._decisions[block].refusal is None

    def check_network_is_spared(self, replicas: dist.ProcessGroup, device: torch.device) -> None:
        """Warns if only HSDP's exact gradients leave a node of CPUs, whose copies always stay."""
        saves_nothing = self._cpu_groups and not any(
            placement_of(group, device).spans_nodes()
            or transport_of(group, device).geometry.topology.compress_intra_node
            for group in self._cpu_groups
        )
        if self._has_warned_of_network or not saves_nothing or self._compresses_more():
            return
        if placement_of(replicas, device).spans_nodes():
            self._has_warned_of_network = True
            warnings.warn(_ONLY_REPLICAS_CROSS, stacklevel=2)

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
