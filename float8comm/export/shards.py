"""A model's tensors as an export sees them: where each shard lies, and how it is rounded there."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from float8comm import _compat, selection
from float8comm.blocks.blocks import Blocks, block_of
from float8comm.blocks.grids import block_amax, grid_shape
from float8comm.codec.segment import ceil_div
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.transport.state import own_calls
from float8comm.format import HIGH_PRECISION_DTYPES, WireFormat, check_compressible, is_storable
from float8comm.tensor import Float8CommTensor
from float8comm.tracking import TrafficMeter, all_reduce_bytes


class Box(NamedTuple):
    """A part of a tensor that is one run of indices in each dimension."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + n) for start, n in zip(*self, strict=True))

    def in_blocks(self, block: Sequence[int]) -> "Box":
        """Returns the box of its scales, if it starts where a block does."""
        starts = tuple(start // size for start, size in zip(self.starts, block, strict=True))
        return Box(starts, tuple(map(ceil_div, self.shape, block)))

    def spanning(self, dim: int, length: int) -> "Box":
        """Returns the box widened to the whole of one dimension."""
        starts, shape = list(self.starts), list(self.shape)
        starts[dim], shape[dim] = 0, length
        return Box(tuple(starts), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.starts, other.starts))
        ends = (min(a.stop, b.stop) for a, b in zip(self.slices, other.slices, strict=True))
        shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, shape) if all(n > 0 for n in shape) else None

    def within(self, outer: "Box") -> "Box":
        """Returns the same part, counted from the start of ``outer``."""
        return Box(tuple(a - b for a, b in zip(self.starts, outer.starts, strict=True)), self.shape)


class Cut(NamedTuple):
    """One mesh dimension's division of a stretch of a tensor's dimension, as by ``torch.chunk``."""

    mesh_dim: int
    dim: int
    length: int  # of the stretch that this rank's group shares
    full: int  # of each piece but the last ones, which may be short or empty


class Sharding(NamedTuple):
    cuts: list[Cut]  # in the order that they were made
    starts: list[int]  # of this rank's shard
    shape: list[int]
    # For each dimension, lengths whose sums give the start of every rank's shard.
    strides: list[set[int]]

    @property
    def box(self) -> Box:
        return Box(tuple(self.starts), tuple(self.shape))

    def splits_blocks(self, block: Sequence[int]) -> list[bool]:
        """Returns, for each dimension, whether ranks share a block.

        All ranks get the same answer.
        """
        pairs = zip(self.strides, block, strict=True)
        return [any(not size or stride % size for stride in strides) for strides, size in pairs]


def sharding_of(x: DTensor) -> Sharding | None:
    """Returns where the shard lies, or ``None`` if it holds partial sums or is interleaved."""
    if (order := _order_of_cuts(x)) is None:
        return None
    mesh, place = x.device_mesh, x.device_mesh.get_coordinate()
    assert place is not None
    shape, lengths = list(x.shape), [{size} for size in x.shape]  # this rank's, and every rank's
    sharding = Sharding([], [0] * x.ndim, shape, [set() for _ in shape])
    for mesh_dim, dim in order:
        ranks = mesh.size(mesh_dim)
        full = ceil_div(shape[dim], ranks)
        sharding.cuts.append(Cut(mesh_dim, dim, shape[dim], full))
        start = min(place[mesh_dim] * full, shape[dim])
        sharding.starts[dim] += start
        shape[dim] = min(full, shape[dim] - start)
        pieces = [(length, ceil_div(length, ranks)) for length in lengths[dim] if length]
        sharding.strides[dim].update(piece for length, piece in pieces if piece < length)
        lengths[dim] = {n for length, piece in pieces for n in (piece, length % piece)}
    local = _compat.local_tensor(x)
    if list(local.shape) != shape and (local.numel() or 0 not in shape):
        raise ValueError(
            f"a DTensor of shape {tuple(x.shape)} and placements {x.placements} should have a "
            f"shard of shape {tuple(shape)} on this rank, but has {tuple(local.shape)}"
        )
    return sharding


def _order_of_cuts(x: DTensor) -> list[tuple[int, int]] | None:
    """Returns the cuts in the order that they were made.

    Mesh dimensions cut from left to right, except that FSDP2 cuts after tensor parallelism.
    """
    mesh, by_dim = x.device_mesh, [list[int]() for _ in x.shape]
    for mesh_dim, placement in reversed(list(enumerate(x.placements))):
        if placement.is_replicate() or mesh.size(mesh_dim) == 1:
            continue
        if (factor := _compat.split_factor(placement)) is None:
            return None
        order, earlier, pieces = by_dim[placement.dim], 0, 1  # type: ignore[attr-defined]
        while pieces < factor and earlier < len(order):
            earlier, pieces = earlier + 1, pieces * mesh.size(order[earlier])
        if pieces != factor:
            return None
        order.insert(earlier, mesh_dim)
    return [(mesh_dim, dim) for dim, order in enumerate(by_dim) for mesh_dim in order]


def round_shard(
    shard: Tensor,
    sharding: Sharding,
    shape: Sequence[int],
    block: Sequence[int],
    dtype: torch.dtype,
    groups: Sequence[dist.ProcessGroup],
) -> tuple[Tensor, Tensor]:
    """Returns its codes and scales. Along a dimension whose blocks are split, those are everyone's.

    ``shape`` is the whole tensor's, ``block`` gives every size, and ``groups`` are the mesh's.
    """
    is_split = sharding.splits_blocks(block)
    if not any(is_split):
        return Blocks.quantize(shard, block, dtype)[:2]
    grid = grid_shape(
        [n if s else m for n, m, s in zip(shape, shard.shape, is_split, strict=True)], block
    )
    amax, own = shard.new_zeros(grid, dtype=torch.float32), [slice(None)] * shard.ndim
    codes = shard.new_empty(shard.shape, dtype=dtype)
    if shard.numel():
        frame = _Frame(shard, sharding.starts, block, is_split)
        for dim in frame.dims:
            first = sharding.starts[dim] // block[dim]
            own[dim] = slice(first, first + ceil_div(frame.values.size(dim), frame.block[dim]))
        amax[tuple(own)] = block_amax(frame.values.abs(), frame.block)
    if amax.numel():
        for cut in sharding.cuts:
            if is_split[cut.dim]:
                _share_largest(amax, groups[cut.mesh_dim])
    if shard.numel():
        codes = frame.rounded(amax[tuple(own)], dtype)
    return codes, Blocks.quantize(amax, [1] * amax.ndim, dtype).scale


def _share_largest(amax: Tensor, group: dist.ProcessGroup) -> None:
    """Takes the maximum over the ranks.

    Integers sort like the floats, but put NaN on top on every backend.
    """
    TrafficMeter("gather_weights").add(all_reduce_bytes(amax.nbytes, group.size()), 1.0)
    with own_calls:
        dist.all_reduce(amax.abs_().view(torch.int32), dist.ReduceOp.MAX, group)


class _Frame:
    """A shard with a margin where its blocks go on to other ranks.

    Each such block's true maximum is put in the margin, so the usual kernels find the right scale.
    """

    def __init__(
        self, shard: Tensor, starts: Sequence[int], block: Sequence[int], is_split: Sequence[bool]
    ) -> None:
        self.dims = [dim for dim, split in enumerate(is_split) if split]
        self.block, shape = list(block), list(shard.shape)
        self._inside, self._margins = [slice(None)] * shard.ndim, list[tuple[int, int]]()
        for dim in self.dims:
            length, before = shard.size(dim), starts[dim] % block[dim]
            if before + length < block[dim]:  # as with many ranks, so keep the margin thin
                before, self.block[dim] = 0, length + 1
            after = int((before + length) % self.block[dim] > 0)
            self._inside[dim], shape[dim] = slice(before, before + length), before + length + after
            self._margins += [(dim, side) for side, size in ((0, before), (-1, after)) if size]
        self.values = shard.new_zeros(shape)
        self.values[tuple(self._inside)] = shard

    def rounded(self, amax: Tensor, dtype: torch.dtype) -> Tensor:
        for dim, side in self._margins:
            places: list[slice | int] = [slice(None, None, size) for size in self.block]
            places[dim] = side
            self.values[tuple(places)] = amax.select(dim, side)
        return Blocks.quantize(self.values, self.block, dtype).qdata[tuple(self._inside)]


SCALE_SUFFIX = "_scale_inv"


class Source(NamedTuple):
    """One tensor to export."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype  # in which it is exported, unless it has a format
    # Returns this rank's shard, or the whole tensor if there is no sharding. It may communicate.
    read: Callable[[], Any]
    device: torch.device
    mesh: DeviceMesh | None = None
    sharding: Sharding | None = None
    format: WireFormat | None = None

    @property
    def block(self) -> list[int]:
        """The extent of one scale in each dimension."""
        if self.format is None:
            return [1] * len(self.shape)
        sizes = block_of(self.format.granularity, len(self.shape))
        return [size or length or 1 for size, length in zip(sizes, self.shape, strict=True)]

    @property
    def code_dtype(self) -> torch.dtype:
        """Checkpoints hold e4m3fn whatever GPU made them, and engines convert it as they load."""
        return (self.format and self.format.dtype) or torch.float8_e4m3fn

    def boxes(self) -> dict[str, Box]:
        """Returns the name of each result of ``export_shard``, and where it lies in the whole."""
        box = self.sharding.box if self.sharding else Box.whole(self.shape)
        if self.format is None:
            return {self.name: box}
        own, grid = box.in_blocks(self.block), grid_shape(self.shape, self.block)
        is_split = self.sharding.splits_blocks(self.block) if self.sharding else []
        for dim in (dim for dim, split in enumerate(is_split) if split):
            own = own.spanning(dim, grid[dim])
        return {self.name: box, self.name + SCALE_SUFFIX: own}

    def export_shard(self, shard: Any) -> list[Any]:
        """Returns the result of ``read`` as it is, or as codes and scales."""
        if self.format is None:
            return [shard]
        dtype = self.code_dtype
        if self.mesh is None or self.sharding is None:
            block = block_of(self.format.granularity, shard.ndim)
            return [*Blocks.quantize(shard, block, dtype)[:2]]
        groups = self.mesh.get_all_groups()
        return [*round_shard(shard, self.sharding, self.shape, self.block, dtype, groups)]


def source_of(name: str, value: Any, format: WireFormat | None = None) -> Source:
    """Describes a value of a state dict."""
    if not isinstance(value, Tensor):
        return Source(name, (), torch.uint8, lambda: value, torch.device("cpu"))
    if format is not None:
        check_compressible(name, value)
    if value.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values to gather")
    shape, dtype = tuple(value.shape), value.dtype
    if not isinstance(value, DTensor):
        return Source(name, shape, dtype, lambda: _values_of(value), value.device, format=format)
    mesh = value.device_mesh
    check_in_mesh(dist.get_rank(), name, mesh)
    sharding = sharding_of(value)

    def read() -> Tensor:
        if sharding is None:
            return _values_of(value.redistribute(mesh, [Replicate()] * mesh.ndim).to_local())
        # Under CPU offload, the shard is not where the groups can send it from.
        return _values_of(_compat.local_tensor(value).to(mesh.device_type)).reshape(sharding.shape)

    return Source(name, shape, dtype, read, value.device, mesh, sharding, format)


def _values_of(tensor: Tensor) -> Tensor:
    tensor = _compat.awaited(tensor).detach()
    return tensor.dequantize() if isinstance(tensor, Float8CommTensor) else tensor


def state_sources(
    model: nn.Module,
    format: WireFormat | None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> list[Source]:
    """Describes a model's state dict. The names of a tied tensor share one ``read``."""
    state = model.state_dict(keep_vars=True)  # first, since it makes FSDP2 put its shards back
    chosen = _chosen(model, filter_fn) if format else set()
    sources, first = [], dict[int, Source]()
    for name, value in state.items():
        source = source_of(name, value, format if id(value) in chosen else None)
        if source.format and name + SCALE_SUFFIX in state:
            raise ValueError(f"the model already has a {name + SCALE_SUFFIX}")
        sources.append(first.setdefault(id(value), source)._replace(name=name))
    if format and not any(source.format for source in sources):
        warnings.warn(
            f"found no weights to compress in this {type(model).__name__}; "
            "check the names or the filter_fn that choose them",
            stacklevel=3,
        )
    return sources


def _chosen(model: nn.Module, filter_fn: Callable[[nn.Module, str], bool] | None) -> set[int]:
    """Returns the weights' ids, since wrappers give a parameter another name when it is saved."""
    weights = selection.filtered_weights(model, filter_fn) if filter_fn else default_matrices(model)
    return {id(module.get_parameter(name)) for module, name in weights}


def default_matrices(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns the default weights less convolutions, whose few taps would need too many scales."""
    return [
        (module, name)
        for module, name in selection.default_weights(model)
        if parameter_rows(module, shape := module.get_parameter(name).shape) == shape
    ]


def warn_of_interleaved(sources: Sequence[Source]) -> None:
    if names := [source.name for source in sources if source.mesh and not source.sharding]:
        warnings.warn(
            f"{', '.join(names)} will be gathered uncompressed, because their shards are "
            "interleaved or partial; shard them with Shard or Replicate",
            stacklevel=3,
        )


def place_of(rank: int, mesh: DeviceMesh) -> list[int] | None:
    """Returns a global rank's coordinates in a mesh, if it is there."""
    if rank == dist.get_rank():
        return None if (place := mesh.get_coordinate()) is None else list(place)
    return next(iter((mesh.mesh == rank).nonzero().tolist()), None)


def check_in_mesh(rank: int, name: str, mesh: DeviceMesh) -> None:
    if place_of(rank, mesh) is None:
        raise ValueError(
            f"rank {rank} holds no shard of {name}; under pipeline parallelism, gather each "
            "stage on its own ranks, and give it a dst among them"
        )


def check_format(format: object) -> None:
    if not isinstance(format, WireFormat):
        raise TypeError(
            f"format={format!r} is not a WireFormat; pass, for example, "
            "WireFormat(granularity=PerBlock([128, 128]))"
        )
    if not is_storable(format) or format.scale_dtype != torch.float32:
        raise ValueError(
            "weights are exported as unrotated FP8 with nearest rounding and fp32 scales, "
            f"not {format}"
        )


def check_dtype(dtype: object) -> None:
    if dtype not in HIGH_PRECISION_DTYPES:
        raise TypeError(f"dtype={dtype!r} must be torch.bfloat16, torch.float16 or torch.float32")
