"""FSDP2's all-gather, reduce-scatter and HSDP all-reduce, compressed.

Each replaces the comm of a parameter group. FSDP2 calls it on the stream that it keeps for that
collective, so encoding and decoding overlap with compute as the transfer does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat
from float8comm._compat import ShardedParameter
from float8comm.codec.layout import Segment
from float8comm.distributed.algorithms import flat
from float8comm.distributed.collectives.arguments import parameter_rows, reduction_factor
from float8comm.distributed.transport.agreement import check_same_config
from float8comm.distributed.transport.base import Link
from float8comm.distributed.transport.work import launch
from float8comm.format import WireFormat, check_compressible
from float8comm.scaling.state import CompressionState
from float8comm.tracking import TrafficMeter


class Comm:
    def __init__(self, compression: CompressionState) -> None:
        self.compression = compression

    def allocate(
        self, size: Sequence[int | torch.SymInt], *, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _Input(NamedTuple):
    """One parameter's bytes in FSDP2's all-gather buffer."""

    parameter: ShardedParameter
    dtype: torch.dtype
    start: int
    nbytes: int
    compression: CompressionState

    @property
    def key(self) -> int:
        return self.compression.key_of[self.parameter.owners[0]]

    @property
    def format(self) -> WireFormat | None:
        return self.compression.params[self.key].spec.format

    def segments(self, like: Tensor) -> list[Segment]:
        numel = self.nbytes // like.itemsize
        if self.format is None or not numel:
            return [Segment.uncompressed(numel, like.dtype)]
        check_compressible(f"the weight {self.parameter.owners[0][1]!r}", like)
        shard = self.compression.segment(
            self.key, _rows(self.parameter), like, groups_cross_rows=False
        )
        # With an integer reshard_after_forward, a rank holds several shards as they were decoded.
        # Encoding those again under the same groups gives the same values.
        return [shard] * (numel // shard.numel)


class AllGather(Comm, _compat.AllGather):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        check_same_config(self.compression, group)
        inputs, start = [], 0
        for parameter, dtype, numel in _compat.parameters_being_gathered():
            nbytes = numel * dtype.itemsize
            inputs.append(_Input(parameter, dtype, start, nbytes, self.compression))
            start += nbytes
        _check_size("all-gather", start, input_tensor.nbytes)
        # FSDP2 gathers in place: the input is this rank's row of the output.
        parts = output_tensor.view(torch.uint8).view(group.size(), start)
        gather = partial(_gather, inputs=inputs, parts=parts)
        return launch("fsdp all_gather", group, gather, [], [output_tensor], async_op)


def _gather(link: Link, inputs: list[_Input], parts: Tensor) -> None:
    if not parts.numel():
        return
    link.context = inputs[0].compression.gathering()
    link.meter.compression_ratio = _plain_bytes(inputs) / parts.size(1)
    dtypes = list(dict.fromkeys(i.dtype for i in inputs if i.format))
    if not dtypes:
        link.run([link.gather(parts, 1.0)])
    elif len(dtypes) == 1 and all(i.nbytes % dtypes[0].itemsize == 0 for i in inputs):
        _gather_as(link, inputs, parts.view(dtypes[0]))
    else:
        # The kernels take one dtype at a time, aligned, so these go through a copy.
        for dtype in dict.fromkeys(i.dtype for i in inputs):
            alike = [i for i in inputs if i.dtype == dtype]
            places = [parts.narrow(1, i.start, i.nbytes) for i in alike]
            staged = torch.cat(places, dim=1)
            if dtype in dtypes:
                _gather_as(link, alike, staged.view(dtype))
            elif staged.numel():
                link.run([link.gather(staged, 1.0)])
            _compat.foreach_copy(places, staged.split([i.nbytes for i in alike], dim=1))


def _gather_as(link: Link, inputs: list[_Input], parts: Tensor) -> None:
    pairs = [(i.key, segment) for i in inputs for segment in i.segments(parts)]
    keys, segments = zip(*pairs, strict=True)
    inputs[0].compression.report_errors(
        link.meter, link.context, keys, segments, parts[link.rank, None]
    )
    flat.all_gather(link, segments, parts[link.rank], parts)


def _plain_bytes(inputs: list[_Input]) -> int:
    """The size of the buffer if no parameter had compressed itself."""
    own = {i.parameter for i in inputs if i.parameter.has_own_all_gather}
    return sum(i.nbytes for i in inputs if not i.parameter.has_own_all_gather) + sum(
        parameter.padded_shard_shape.numel() * parameter.dtype.itemsize for parameter in own
    )


class _GradientComm(Comm):
    def reduction(
        self, algorithm: Callable[..., None], parts: Tensor, out: Tensor
    ) -> Callable[[Link], None] | None:
        """The job for the gradients in ``parts``, or ``None`` if none is to be compressed."""
        parameters = _compat.parameters_being_reduced()
        keys = [self.compression.key_of[parameter.owners[0]] for parameter in parameters]
        segments = tuple(
            self.compression.segment(key, _rows(parameter), out)
            for key, parameter in zip(keys, parameters, strict=True)
        )
        if not any(segment.group for segment in segments):
            return None
        check_compressible("the gradient", out)
        _check_size("gradient", sum(segment.numel for segment in segments), out.numel())

        def job(link: Link) -> None:
            with self.compression.reducing(link.meter, keys, segments, parts, out) as link.context:
                algorithm(link, segments)

        return job


class ReduceScatter(_GradientComm, _compat.ReduceScatter):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> dist.Work | None:
        check_same_config(self.compression, group)
        name, ranks = "fsdp reduce_scatter", group.size()
        parts, factor = input_tensor.view(ranks, output_tensor.numel()), _factor(op, ranks)
        reduce = partial(flat.reduce_scatter, parts=parts, out=output_tensor, factor=factor)
        if job := self.reduction(reduce, parts, output_tensor):
            return launch(name, group, job, [input_tensor], [output_tensor], async_op)
        TrafficMeter(name).add(output_tensor.nbytes * (ranks - 1), 1.0)
        return _compat.reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)


class AllReduce(_GradientComm):
    def __call__(
        self, tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work | None:
        check_same_config(self.compression, group)
        name, ranks = "fsdp all_reduce", group.size()
        reduce = partial(flat.all_reduce, values=tensor, factor=_factor(op, ranks))
        if ranks > 1 and (job := self.reduction(reduce, tensor[None], tensor)):
            return launch(name, group, job, [], [tensor], async_op)
        TrafficMeter(name).add(2 * tensor.nbytes * (ranks - 1) // ranks, 1.0)
        return dist.all_reduce(tensor, op=op, group=group, async_op=async_op)


def _factor(op: Any, ranks: int) -> float:
    if _compat.reduce_op_name(op) == "premul_sum":  # FSDP2's is a number, the same on every rank
        return float(_compat.premultiplier(op))
    return reduction_factor(op, ranks)


def _rows(parameter: ShardedParameter) -> tuple[int, ...]:
    return parameter_rows(parameter.owners[0][0], parameter.padded_shard_shape)


def _check_size(buffer: str, expected: int, found: int) -> None:
    if expected != found:
        raise RuntimeError(
            f"FSDP2's {buffer} buffer has size {found}, but its parameters account for {expected}; "
            f"this float8comm may not support PyTorch {torch.__version__}"
        )
