"""A model's tensors as an export sees them: where each shard lies, and how to read it."""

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
from float8comm.blocks.grids import grid_shape
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.export.rounding import round_shard
from float8comm.export.sharding import Box, Sharding, sharding_of
from float8comm.format import HIGH_PRECISION_DTYPES, WireFormat, check_compressible, is_storable
from float8comm.tensor import Float8CommTensor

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
