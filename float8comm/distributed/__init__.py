"""Compressed forms of ``torch.distributed``'s collectives and parallel styles."""

from importlib import import_module
from typing import TYPE_CHECKING

from float8comm.distributed import functional
from float8comm.distributed.collectives.drop_in import (
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all,
    all_to_all_single,
    broadcast,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
)
from float8comm.distributed.collectives.point_to_point import (
    P2POp,
    batch_isend_irecv,
    irecv,
    isend,
    recv,
    send,
)
from float8comm.distributed.data_parallel.ddp import DDPHookState, ddp_hook
from float8comm.distributed.data_parallel.gradients import compress_gradients
from float8comm.distributed.interception.engine import compress_collectives
from float8comm.distributed.pipeline import Float8CommPipelineStage
from float8comm.distributed.tensor_parallel import (
    Float8CommColwiseParallel,
    Float8CommPrepareModuleInput,
    Float8CommRowwiseParallel,
)
from float8comm.distributed.transport.topology import set_topology

# Training needs nothing of export/, so that is imported at the first use of one of its names.
_IN_EXPORT = {"gather_weights": "gather", "WeightReceiver": "receiver", "WeightSender": "sender"}

if TYPE_CHECKING:
    from float8comm.export.gather import gather_weights
    from float8comm.export.receiver import WeightReceiver
    from float8comm.export.sender import WeightSender
else:

    def __getattr__(name: str) -> object:
        if name not in _IN_EXPORT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"float8comm.export.{_IN_EXPORT[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_IN_EXPORT]


__all__ = [
    "DDPHookState",
    "Float8CommColwiseParallel",
    "Float8CommPipelineStage",
    "Float8CommPrepareModuleInput",
    "Float8CommRowwiseParallel",
    "P2POp",
    "WeightReceiver",
    "WeightSender",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "batch_isend_irecv",
    "broadcast",
    "compress_collectives",
    "compress_gradients",
    "ddp_hook",
    "functional",
    "gather_weights",
    "irecv",
    "isend",
    "recv",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "send",
    "set_topology",
]
