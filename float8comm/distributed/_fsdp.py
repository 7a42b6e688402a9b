"""FSDP2's all-gather, reduce-scatter and HSDP all-reduce, compressed.

Each replaces the comm of a parameter group. FSDP2 calls it on the stream that it keeps for that
collective, so encoding and decoding overlap with compute as the transfer does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from float8comm import _compat, hardware, marks
from float8comm._compat import ParameterGroup, ShardedParameter
from float8comm.config import Float8CommConfig
from float8comm.distributed import _algorithms
from float8comm.distributed._arguments import parameter_rows, reduction_factor
from float8comm.distributed._link import Link
from float8comm.distributed._work import launch
from float8comm.format import WireFormat, check_compressible
from float8comm.layout import Segment
from float8comm.tracking import Meter

GradientFormat = Callable[[marks.Owners], WireFormat | None]


class _Comm:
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
    format: WireFormat | None

    def segments(self, like: Tensor) -> list[Segment]:
        numel = self.nbytes // like.itemsize
        if self.format is None or not numel:
            return [Segment.uncompressed(numel, like.dtype)]
        check_compressible(f"the weight {self.parameter.owners[0][1]!r}", like)
        shard = Segment.of(_rows(self.parameter), self.format, like, groups_cross_rows=False)
        # With an integer reshard_after_forward, a rank holds several shards as they were decoded.
        # Encoding those again under the same groups gives the same values.
        return [shard] * (numel // shard.numel)


class _AllGather(_Comm, _compat.AllGather):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        inputs, start = [], 0
        for parameter, dtype, numel in _compat.parameters_being_gathered():
            nbytes = numel * dtype.itemsize
            inputs.append(_Input(parameter, dtype, start, nbytes, _weight_format(parameter)))
            start += nbytes
        _check_size("all-gather", start, input_tensor.nbytes)
        # FSDP2 gathers in place: the input is this rank's row of the output.
        parts = output_tensor.view(torch.uint8).view(group.size(), start)
        gather = partial(_gather, inputs=inputs, parts=parts)
        return launch("fsdp all_gather", group, gather, [], [output_tensor], async_op)


def _gather(link: Link, inputs: list[_Input], parts: Tensor) -> None:
    if not parts.numel():
        return
    link.meter.inflation = _plain_bytes(inputs) / parts.size(1)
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
    segments = tuple(segment for i in inputs for segment in i.segments(parts))
    _algorithms.all_gather(link, segments, parts[link.rank], parts)


def _plain_bytes(inputs: list[_Input]) -> int:
    """The size of the buffer if no parameter had compressed itself."""
    own = {i.parameter for i in inputs if i.parameter.has_own_all_gather}
    return sum(i.nbytes for i in inputs if not i.parameter.has_own_all_gather) + sum(
        parameter.padded_shard_shape.numel() * parameter.dtype.itemsize for parameter in own
    )


class _GradientComm(_Comm):
    def __init__(self, format_of: GradientFormat) -> None:
        self._format_of = format_of

    def segments(self, shards: Tensor) -> tuple[Segment, ...] | None:
        """One for each gradient in the buffer, or ``None`` if none is to be compressed."""
        parameters = _compat.parameters_being_reduced()
        formats = [self._format_of(parameter.owners) for parameter in parameters]
        if not any(formats):
            return None
        check_compressible("the gradient", shards)
        segments = tuple(
            Segment.of(_rows(parameter), format, shards)
            for parameter, format in zip(parameters, formats, strict=True)
        )
        _check_size("gradient", sum(segment.numel for segment in segments), shards.numel())
        return segments


class _ReduceScatter(_GradientComm, _compat.ReduceScatter):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> dist.Work | None:
        name, ranks = "fsdp reduce_scatter", group.size()
        if (segments := self.segments(output_tensor)) is None:
            Meter(name).add(output_tensor.nbytes * (ranks - 1), 1.0)
            return _compat.reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)
        reduce = partial(
            _algorithms.reduce_scatter,
            segments=segments,
            parts=input_tensor.view(ranks, output_tensor.numel()),
            out=output_tensor,
            factor=_factor(op, ranks),
        )
        return launch(name, group, reduce, [input_tensor], [output_tensor], async_op)


class _AllReduce(_GradientComm):
    def __call__(
        self, tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work | None:
        name, ranks = "fsdp all_reduce", group.size()
        if ranks == 1 or (segments := self.segments(tensor)) is None:
            Meter(name).add(2 * tensor.nbytes * (ranks - 1) // ranks, 1.0)
            return dist.all_reduce(tensor, op=op, group=group, async_op=async_op)
        reduce = partial(
            _algorithms.all_reduce, segments=segments, values=tensor, factor=_factor(op, ranks)
        )
        return launch(name, group, reduce, [], [tensor], async_op)


def _factor(op: Any, ranks: int) -> float:
    if _compat.reduce_op_name(op) == "premul_sum":  # FSDP2's is a number, the same on every rank
        return float(_compat.premultiplier(op))
    return reduction_factor(op, ranks)


def _rows(parameter: ShardedParameter) -> tuple[int, ...]:
    return parameter_rows(parameter.owners[0][0], parameter.padded_shard_shape)


def _weight_format(parameter: ShardedParameter) -> WireFormat | None:
    config = None if parameter.has_own_all_gather else marks.weight_config(parameter.owners)
    return config.weight_format if config else None


def _check_size(buffer: str, expected: int, found: int) -> None:
    if expected != found:
        raise RuntimeError(
            f"FSDP2's {buffer} buffer has size {found}, but its parameters account for {expected}; "
            f"this float8comm may not support PyTorch {torch.__version__}"
        )


def groups_under(root: nn.Module) -> list[ParameterGroup]:
    return [group for module in root.modules() for group in _compat.parameter_groups(module)]


def take_up(mark: marks.Mark) -> None:
    """Acts on all the marks in the sharded model that holds this one."""
    if mark.sharded:
        return
    trees = [(root, marks.marks_under(root)) for root in _compat.sharded_modules()]
    trees = [(root, found) for root, found in trees if mark in found]
    if not trees:
        return
    root, found = max(trees, key=lambda tree: len(list(tree[0].modules())))
    default = marks.commonest_config(found)

    def format_of(owners: marks.Owners) -> WireFormat | None:
        return marks.gradient_config(owners, default).grad_format

    groups = groups_under(root)
    for group in groups:
        _check_weights(group)
    # A group that compress_gradients has set up keeps that setting.
    fresh = [group for group in groups if not isinstance(group.reduce_scatter, _Comm)]
    install_gradient_comms(fresh, format_of, format_of)
    for group in groups:
        if group.all_gather is None:
            group.all_gather = _AllGather()
    for other in found:
        other.sharded = True


def _check_weights(group: ParameterGroup) -> None:
    for parameter in group.parameters:
        config: Float8CommConfig | None = marks.weight_config(parameter.owners)
        if config is None or config.weight_format is None:
            continue
        if not config.emulate:
            hardware.check_weight_format(config.weight_format, group.device)
        _refuse_custom(group.all_gather, "all-gather", "weight_format=None")


def install_gradient_comms(
    groups: Sequence[ParameterGroup], shard: GradientFormat, replicate: GradientFormat
) -> None:
    for group in groups:
        owners = [parameter.owners for parameter in group.parameters]
        if any(map(shard, owners)):
            _refuse_custom(group.reduce_scatter, "reduce-scatter", "grad_format=None")
        if group.replicates and any(map(replicate, owners)):
            _refuse_custom(group.all_reduce, "all-reduce", "grad_format=None")
    for group in groups:
        if not _is_custom(group.reduce_scatter):
            group.reduce_scatter = _ReduceScatter(shard)
        if group.replicates and not _is_custom(group.all_reduce):
            group.all_reduce = _AllReduce(replicate)


def _is_custom(comm: object) -> bool:
    return comm is not None and not isinstance(comm, _Comm)


def _refuse_custom(comm: object, collective: str, way_out: str) -> None:
    if _is_custom(comm):
        raise ValueError(
            f"FSDP2 already has a custom {collective}, {type(comm).__name__}, which compression "
            f"would replace; remove it, or keep it by passing {way_out} to Float8CommConfig"
        )
