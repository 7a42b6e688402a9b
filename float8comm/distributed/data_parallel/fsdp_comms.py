"""FSDP2's all-gather, reduce-scatter and HSDP all-reduce, compressed.

Each replaces the comm of a parameter group. FSDP2 calls it on the stream that it keeps for that
collective, so encoding and decoding overlap with compute as the transfer does.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchao.quantization import PerBlock

from float8comm import _compat, switch
from float8comm._compat import GatherInput, ShardedParameter
from float8comm.codec.segment import Segment
from float8comm.distributed import algorithms
from float8comm.distributed.collectives.arguments import parameter_rows, reduction_factor
from float8comm.distributed.data_parallel.gather_mode import GatherMode
from float8comm.distributed.data_parallel.replicas import all_reduce_gradients
from float8comm.distributed.transport.agreement import check_same_config
from float8comm.distributed.transport.launch import Call, connect_early, launch, sending_exact
from float8comm.distributed.transport.topology import check_same_nodes
from float8comm.format import HIGH_PRECISION_DTYPES, WireFormat, is_storable, narrows
from float8comm.scaling.state import CompressionState, Contents
from float8comm.tracking import Route, all_reduce_bytes


class Comm:
    def __init__(self, compression: CompressionState) -> None:
        self.compression = compression

    def allocate(
        self, size: Sequence[int | torch.SymInt], *, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


def compresses(comm: object) -> bool:
    """Returns whether a gradient's comm is ours, with a format for a parameter that trains."""
    params = comm.compression.params if isinstance(comm, Comm) else ()
    return any(param.spec.format and param.parameter().requires_grad for param in params)


class _Stage(NamedTuple):
    """The parts of FSDP2's all-gather buffer that travel together."""

    dtype: torch.dtype
    spans: list[slice] | None  # in bytes, or None for the whole buffer
    contents: Contents | None  # None if they travel as they are


class WeightComm(Comm, _compat.AllGather):
    def __init__(self, compression: CompressionState, group: _compat.ParameterGroup) -> None:
        super().__init__(compression)
        self._group, self._mode = group, GatherMode.of(group)

    def _gather_exact(
        self, output: Tensor, own: Tensor, group: dist.ProcessGroup, async_op: bool
    ) -> dist.Work | None:
        with sending_exact("fsdp all_gather", group, own.device, output.nbytes - own.nbytes):
            return _compat.all_gather_single(output, own, group, async_op)

    def _prepare(self, group: dist.ProcessGroup, device: torch.device) -> None:
        if group not in self.compression.checked_groups:
            check_same_config(self.compression, group)
            if group.size() == self._group.shard_ranks:
                connect_early(group, device, compresses(self._group.reduce_scatter))


class AllGather(WeightComm):
    def __init__(self, compression: CompressionState, group: _compat.ParameterGroup) -> None:
        super().__init__(compression, group)
        # A buffer has one form, or two with an integer reshard_after_forward.
        self._plans: dict[tuple[torch.dtype, int], tuple[list[_Stage], float]] = {}

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        if self._mode.is_exact:
            return self._gather_exact(output_tensor, input_tensor, group, async_op)
        self._prepare(group, input_tensor.device)
        if (form := (input_tensor.dtype, input_tensor.nbytes)) not in self._plans:
            self._plans[form] = self._plan(input_tensor)
        stages, input_ratio = self._plans[form]
        self.compression.before_gather(self._group.stock)

        def gather(call: Call) -> None:
            call.context, call.meter.input_ratio = self.compression.gathering(), input_ratio
            # FSDP2 gathers in place: the input is this rank's row of the output.
            buffer = output_tensor.view(call.size, input_tensor.shape[0])
            for stage in stages:
                self._gather(call, stage, buffer)

        return launch("fsdp all_gather", group, gather, [], [output_tensor], async_op)

    def _gather(self, call: Call, stage: _Stage, buffer: Tensor) -> None:
        if stage.spans is not None:
            columns = [buffer.view(torch.uint8)[:, span] for span in stage.spans]
            buffer = torch.cat(columns, dim=1)
        if stage.contents is None:
            algorithms.gather_bytes(call, buffer.view(torch.uint8))
        else:
            parts = buffer.view(stage.dtype)
            own = parts[call.rank : call.rank + 1]
            self.compression.report_errors(call.meter, call.context, stage.contents, own)
            algorithms.all_gather(call, stage.contents.segments, own, parts)
        if stage.spans is not None:
            _compat.foreach_copy(
                columns, buffer.split([column.size(1) for column in columns], dim=1)
            )

    def _plan(self, buffer: Tensor) -> tuple[list[_Stage], float]:
        inputs = [found for found in self._group.all_gather_inputs() if found.nbytes]
        _check_size("all-gather", sum(found.nbytes for found in inputs), buffer.nbytes)
        if not inputs:
            return [], 1.0
        dtypes = {found.dtype for found in inputs if self._format(found)}
        if not dtypes:
            stages = [_Stage(torch.uint8, None, None)]
        elif len(dtypes) == 1 and not any(i.nbytes % d.itemsize for i in inputs for d in dtypes):
            (dtype,) = dtypes
            stages = [_Stage(dtype, None, self._contents(inputs, dtype))]
        else:
            # The kernels take one dtype at a time, aligned, so these go through a copy.
            stages = []
            for dtype in dict.fromkeys(found.dtype for found in inputs):
                alike = [found for found in inputs if found.dtype == dtype]
                spans = [slice(found.start, found.start + found.nbytes) for found in alike]
                contents = self._contents(alike, dtype) if dtype in dtypes else None
                stages.append(_Stage(dtype, spans, contents))
        return stages, _uncompressed_bytes(inputs) / buffer.nbytes

    def _format(self, found: GatherInput) -> WireFormat | None:
        """Returns the format that an input travels in, so that backward sees forward's values.

        With an integer ``reshard_after_forward``, a rank holds several shards as they were decoded.
        They travel exact, usually inside a node, unless encoding them again gives the same codes.
        """
        if found.dtype not in HIGH_PRECISION_DTYPES:
            return None
        key = self.compression.key_of[found.parameter.owners[0]]
        format = self.compression.params[key].spec.format
        shard_nbytes = found.parameter.padded_shard_shape.numel() * found.dtype.itemsize
        is_decoded = found.nbytes > shard_nbytes
        is_rounded = narrows(format, found.dtype) and (not is_decoded or is_storable(format))
        return format if is_rounded else None

    def _contents(self, inputs: list[GatherInput], dtype: torch.dtype) -> Contents:
        pairs = []
        for found in inputs:
            owner, numel = found.parameter.owners[0], found.nbytes // dtype.itemsize
            key, shard = self.compression.key_of[owner], Segment.uncompressed(numel, dtype)
            if self._format(found):
                rows = _rows(found.parameter)
                shard = weight_segment(self.compression, key, rows, dtype)
            pairs += [(key, shard)] * (numel // shard.numel)
        return Contents.of(pairs)


def _uncompressed_bytes(inputs: list[GatherInput]) -> int:
    """Returns the size of the buffer if no parameter had compressed itself."""
    own = {i.parameter for i in inputs if i.parameter.has_own_all_gather}
    return sum(i.nbytes for i in inputs if not i.parameter.has_own_all_gather) + sum(
        parameter.padded_shard_shape.numel() * parameter.dtype.itemsize for parameter in own
    )


class _GradientComm(Comm):
    def __init__(self, compression: CompressionState) -> None:
        super().__init__(compression)
        # Which parameters have a gradient may change from step to step.
        self._contents = lru_cache(maxsize=16)(self._find_contents)
        self._has_compared_nodes = False
        self._patch = _compat.record_reductions()

    def _compressed_contents(self, group: dist.ProcessGroup, out: Tensor) -> Contents | None:
        if switch.state.is_off:
            return None
        check_same_config(self.compression, group)
        if out.dtype not in HIGH_PRECISION_DTYPES:
            return None
        reduced = _compat.parameters_being_reduced()
        contents = self._contents(reduced, out.dtype, out.numel())
        if contents.is_compressed and not self._has_compared_nodes:
            for replicas in _compat.replica_process_groups(reduced):
                if replicas not in self.compression.checked_groups:
                    check_same_nodes(group, replicas, out.device)
                    self.compression.checked_groups.add(replicas)
            self._has_compared_nodes = True
        return contents if contents.is_compressed else None

    def _find_contents(self, reduced: tuple[Any, ...], dtype: torch.dtype, numel: int) -> Contents:
        keys = {p: self.compression.key_of[p.owners[0]] for p in map(_compat.describe, reduced)}
        contents = Contents.of(
            [(key, self.compression.segment(key, _rows(p), dtype)) for p, key in keys.items()]
        )
        if contents.is_compressed:
            _check_size("gradient", sum(segment.numel for segment in contents.segments), numel)
        return contents


class ReduceScatter(_GradientComm, _compat.ReduceScatter):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> dist.Work | None:
        name, ranks, numel = "fsdp reduce_scatter", group.size(), output_tensor.numel()
        if (contents := self._compressed_contents(group, output_tensor)) is None:
            nbytes = output_tensor.nbytes * (ranks - 1)
            with sending_exact(name, group, output_tensor.device, nbytes, Route.REDUCE_SCATTER):
                return _compat.reduce_scatter_single(
                    output_tensor, input_tensor, op, group, async_op
                )
        parts, out = input_tensor.view(ranks, numel), output_tensor[None]
        factor = _factor(op, ranks)

        def reduce(call: Call) -> None:
            with self.compression.reducing(call.meter, contents, parts, out) as call.context:
                algorithms.reduce_scatter(call, contents.segments, parts, out, factor)

        return launch(name, group, reduce, [input_tensor], [output_tensor], async_op)


class AllReduce(_GradientComm):
    after_first_exact: Callable[[dist.ProcessGroup, torch.device], None] | None = None

    def __call__(
        self, tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work | None:
        name, ranks = "fsdp all_reduce", group.size()
        if ranks == 1 or (contents := self._compressed_contents(group, tensor)) is None:
            with sending_exact(name, group, tensor.device, all_reduce_bytes(tensor.nbytes, ranks)):
                work = dist.all_reduce(tensor, op=op, group=group, async_op=async_op)
            if (check := self.after_first_exact) and not switch.state.is_off:
                self.after_first_exact = None
                check(group, tensor.device)
            return work
        return all_reduce_gradients(
            name, self.compression, contents, tensor, group, _factor(op, ranks), async_op
        )


def _factor(op: Any, ranks: int) -> float:
    if (name := _compat.reduce_op_name(op)) == "premul_sum":  # FSDP2's is the same on every rank
        return float(_compat.premultiplier(op))
    return reduction_factor(name, ranks)


def _rows(parameter: ShardedParameter) -> tuple[int, ...]:
    return parameter_rows(parameter.owners[0][0], parameter.padded_shard_shape)


def weight_segment(
    compression: CompressionState, key: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Segment:
    """Returns the segment of a shard, or of each of its matrices if a block would straddle two."""
    granularity = getattr(compression.params[key].spec.format, "granularity", None)
    if (
        isinstance(granularity, PerBlock)
        and len(shape) > 2
        and shape[-2] % granularity.block_size[0]
    ):
        shape = shape[-2:]
    return compression.segment(key, shape, dtype, groups_cross_rows=False)


def _check_size(buffer: str, expected: int, found: int) -> None:
    if expected != found:
        raise RuntimeError(
            f"FSDP2's {buffer} buffer has size {found}, but its parameters account for {expected}; "
            f"this float8comm may not support PyTorch {torch.__version__}"
        )
