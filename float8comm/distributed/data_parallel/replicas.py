"""The all-reduce between replicas, which DDP and HSDP share."""

import torch.distributed as dist
from torch import Tensor

from float8comm.distributed import algorithms
from float8comm.distributed.transport.launch import Call, launch
from float8comm.scaling.state import CompressionState, Contents


def all_reduce_gradients(
    operation: str,
    compression: CompressionState,
    contents: Contents,
    buffer: Tensor,
    group: dist.ProcessGroup,
    factor: float,
    async_op: bool,
    *,
    is_running_sum: bool = False,
) -> dist.Work | None:
    def reduce(call: Call) -> None:
        row = buffer[None]
        with compression.reducing(
            call.meter, contents, row, row, is_running_sum=is_running_sum
        ) as call.context:
            algorithms.all_reduce(call, contents.segments, row, row, factor)

    return launch(operation, group, reduce, [], [buffer], async_op)
