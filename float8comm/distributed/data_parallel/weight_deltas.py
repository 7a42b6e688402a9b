"""FSDP2's all-gather under ``weight_deltas``.

[Note: when the host waits for sizes]
NCCL must be told a message's size, so the host has to see the sizes before it can send the deltas.
A prefetch is issued before the current block is launched, and waiting then would idle the GPU. So
inside a forward or a backward, the second half of the gather is enqueued only when FSDP2 asks for
the weights. It goes on the gather's own stream, where it overlaps the blocks queued by then.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, hardware
from float8comm.codec import deltas
from float8comm.distributed.algorithms.gather import NodeCopy, Proposal
from float8comm.distributed.data_parallel.copy_budget import CopyBudget
from float8comm.distributed.data_parallel.fsdp_comms import WeightComm
from float8comm.distributed.data_parallel.open_forwards import OpenForwards
from float8comm.distributed.transport.launch import Call, launch, uses_gloo
from float8comm.distributed.transport.state import own_calls, state_of
from float8comm.distributed.transport.work import has_streams
from float8comm.scaling.state import CompressionState


class DeltaAllGather(WeightComm):
    def __init__(
        self, compression: CompressionState, group: _compat.ParameterGroup, budget: CopyBudget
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
            self._group.is_in_backward or _compat.is_repeating_forward()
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
