"""A model's tensors as an export sees them: where each shard lies, and how it is rounded there."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from float8comm import _compat, selection
from float8comm.blocks import Blocks, block_of
from float8comm.blocks.grids import block_amax
from float8comm.codec.segment import ceil_div
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.transport.launch import sending_exact
from float8comm.format import HIGH_PRECISION_DTYPES, WireFormat, check_compressible, is_storable
from float8comm.tensor import Float8CommTensor
from float8comm.tracking import all_reduce_bytes

SCALE_SUFFIX = "_scale_inv"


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
        """Returns the box of the scales of every block that it touches."""
        sides = list(zip(self.starts, self.shape, block, strict=True))
        shape = tuple(ceil_div(start % size + n, size) if n else 0 for start, n, size in sides)
        return Box(tuple(start // size for start, _, size in sides), shape)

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
    start: int  # of this rank's piece, in the stretch
    strides: set[int]  # between the pieces, in any rank's group

    @property
    def own_length(self) -> int:
        return min(self.full, self.length - self.start)


def _cuts_of(x: DTensor) -> list[Cut] | None:
    """Returns how the shard was cut, or ``None`` if it holds partial sums or is interleaved."""
    if (order := _order_of_cuts(x)) is None:
        return None
    mesh, coordinates, cuts = x.device_mesh, x.device_mesh.get_coordinate(), []
    assert coordinates is not None
    shape, lengths = list(x.shape), [{size} for size in x.shape]  # this rank's, and every rank's
    for mesh_dim, dim in order:
        ranks = mesh.size(mesh_dim)
        full = ceil_div(shape[dim], ranks)
        start = min(coordinates[mesh_dim] * full, shape[dim])
        pieces = [(length, ceil_div(length, ranks)) for length in lengths[dim] if length]
        strides = {piece for length, piece in pieces if piece < length}
        cuts.append(Cut(mesh_dim, dim, shape[dim], full, start, strides))
        shape[dim] = cuts[-1].own_length
        lengths[dim] = {n for length, piece in pieces for n in (piece, length % piece)}
    local = _compat.local_tensor(x)
    if list(local.shape) != shape and (local.numel() or 0 not in shape):
        raise ValueError(
            f"a DTensor of shape {tuple(x.shape)} and placements {x.placements} should have a "
            f"shard of shape {tuple(shape)} on this rank, but has {tuple(local.shape)}"
        )
    return cuts


def _order_of_cuts(x: DTensor) -> list[tuple[int, int]] | None:
    """Returns each cut's mesh dimension and tensor dimension, in the order that they were made.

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


class Source(NamedTuple):
    """One tensor to export."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype  # in which it is exported, unless it has a format
    # Returns this rank's shard, or the whole tensor if there are no cuts. It may communicate.
    read: Callable[[], Any]
    device: torch.device
    format: WireFormat | None = None
    mesh: DeviceMesh | None = None
    cuts: Sequence[Cut] = ()  # in the order that they were made
    is_interleaved: bool = False  # or partial, so that ``read`` gathers it exact
    is_buffer: bool = False

    @property
    def box(self) -> Box:
        """Where this rank's shard lies."""
        starts, shape = [0] * len(self.shape), list(self.shape)
        for cut in self.cuts:
            starts[cut.dim] += cut.start
            shape[cut.dim] = cut.own_length
        return Box(tuple(starts), tuple(shape))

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

    @property
    def split_dims(self) -> set[int]:
        """The dimensions along which ranks share a block. All ranks get the same answer."""
        block = self.block
        return {cut.dim for cut in self.cuts if any(n % block[cut.dim] for n in cut.strides)}

    @property
    def scale_box(self) -> Box:
        """Where this rank's scales lie. Along ``split_dims`` it has everyone's."""
        starts, shape = map(list, self.box.in_blocks(block := self.block))
        for dim in self.split_dims:
            starts[dim], shape[dim] = 0, ceil_div(self.shape[dim], block[dim])
        return Box(tuple(starts), tuple(shape))

    def boxes(self) -> dict[str, Box]:
        """Returns the name of each result of ``export_shard``, and where it lies in the whole."""
        scales = {self.name + SCALE_SUFFIX: self.scale_box} if self.format else {}
        return {self.name: self.box} | scales

    def export_shard(self, shard: Any) -> list[Any]:
        """Returns the result of ``read`` as it is, or as codes and scales."""
        if self.format is None:
            return [shard]
        if self.split_dims:
            return _round_split_blocks(self, shard)
        block = self.block if self.cuts else block_of(self.format.granularity, shard.ndim)
        return [*Blocks.quantize(shard, block, self.code_dtype)[:2]]


def _round_split_blocks(source: Source, shard: Tensor) -> list[Tensor]:
    """Returns a shard's codes and scales, once the ranks that share a block know its maximum."""
    assert source.mesh is not None
    dims, dtype, scales = source.split_dims, source.code_dtype, source.scale_box
    amax = shard.new_zeros(scales.shape, dtype=torch.float32)
    own = amax[source.box.in_blocks(source.block).within(scales).slices]
    frame = _Frame(shard, source.box.starts, source.block, dims) if shard.numel() else None
    if frame:
        own.copy_(block_amax(frame.values.abs(), frame.block))
    for cut in source.cuts:
        if cut.dim in dims and amax.numel():
            _share_largest(amax, source.mesh.get_group(cut.mesh_dim))
    codes = frame.rounded(own, dtype) if frame else shard.to(dtype)
    return [codes, Blocks.quantize(amax, [1] * amax.ndim, dtype).scale]


def _share_largest(amax: Tensor, group: dist.ProcessGroup) -> None:
    nbytes = all_reduce_bytes(amax.nbytes, group.size())
    with sending_exact("gather_weights", group, amax.device, nbytes):
        # Integers sort like the floats, but put NaN on top on every backend.
        dist.all_reduce(amax.abs_().view(torch.int32), dist.ReduceOp.MAX, group)


class _Frame:
    """A shard with a margin where its blocks go on to other ranks.

    Each such block's true maximum is put in the margin, so the usual kernels find the right scale.
    """

    def __init__(
        self, shard: Tensor, starts: Sequence[int], block: Sequence[int], dims: set[int]
    ) -> None:
        self.block, shape = list(block), list(shard.shape)
        self._inside, self._margins = [slice(None)] * shard.ndim, list[tuple[int, int]]()
        for dim in dims:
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
            index: list[slice | int] = [slice(None, None, size) for size in self.block]
            index[dim] = side
            self.values[tuple(index)] = amax.select(dim, side)
        return Blocks.quantize(self.values, self.block, dtype).qdata[tuple(self._inside)]


def source_of(name: str, value: Any, format: WireFormat | None = None) -> Source:
    """Describes a value of a state dict."""
    if not isinstance(value, Tensor):
        return Source(name, (), torch.uint8, lambda: value, torch.device("cpu"))
    if format is not None:
        check_compressible(name, value)
    if value.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values to gather")
    shape, read = tuple(value.shape), partial(_values_of, value)
    source = Source(name, shape, value.dtype, read, value.device, format)
    if not isinstance(value, DTensor):
        return source
    check_in_mesh(dist.get_rank(), name, mesh := value.device_mesh)
    cuts = _cuts_of(value)
    source = source._replace(mesh=mesh, cuts=cuts or (), is_interleaved=cuts is None)

    def read_shard() -> Tensor:
        if source.is_interleaved:
            return _values_of(value.redistribute(mesh, [Replicate()] * mesh.ndim).to_local())
        # Under CPU offload, the shard is not where the groups can send it from.
        shard = _compat.local_tensor(value).to(mesh.device_type)
        return _values_of(shard).reshape(source.box.shape)

    return source._replace(read=read_shard)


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
    sources, first, buffers = [], dict[int, Source](), set(map(id, model.buffers()))
    for name, value in state.items():
        source = source_of(name, value, format if id(value) in chosen else None)
        source = source._replace(is_buffer=id(value) in buffers)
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
    if names := [source.name for source in sources if source.is_interleaved]:
        warnings.warn(
            f"{', '.join(names)} will be gathered uncompressed, because their shards are "
            "interleaved or partial; shard them with Shard or Replicate",
            stacklevel=3,
        )


def coordinates_of(rank: int, mesh: DeviceMesh) -> list[int] | None:
    """Returns a global rank's coordinates in a mesh, if it is there."""
    if rank == dist.get_rank():
        return None if (own := mesh.get_coordinate()) is None else list(own)
    return next(iter((mesh.mesh == rank).nonzero().tolist()), None)


def check_in_mesh(rank: int, name: str, mesh: DeviceMesh) -> None:
    if coordinates_of(rank, mesh) is None:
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
