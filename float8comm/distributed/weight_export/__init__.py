"""``gather_weights``: a sharded model's weights as FP8, for an inference engine or a checkpoint."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torchao.quantization import PerBlock

from float8comm import _compat
from float8comm.codec.blocks import Blocks, block_of
from float8comm.codec.segment import ceil_div
from float8comm.distributed.collectives.arguments import parameter_rows
from float8comm.distributed.data_parallel import selection
from float8comm.distributed.weight_export.joining import Part, start_joining
from float8comm.distributed.weight_export.rounding import round_shard
from float8comm.distributed.weight_export.sharding import Sharding, sharding_of
from float8comm.format import WireFormat, check_compressible, is_storable
from float8comm.hardware import wire_dtype
from float8comm.tensor import Float8CommTensor

_DEFAULT_FORMAT = WireFormat(granularity=PerBlock([128, 128]))
_SCALE_SUFFIX = "_scale_inv"

# Waits, and gives a tensor, or its codes and scales; or nothing, on a rank that is not dst.
_Finish = Callable[[], list[Tensor]]


class _Entry(NamedTuple):
    name: str
    value: Any
    format: WireFormat | None  # None for an exact one
    sharding: Sharding | None


def gather_weights(
    model: nn.Module,
    *,
    format: WireFormat = _DEFAULT_FORMAT,
    dst: int | None = None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yields ``(name, tensor)`` for a sharded model's whole state dict, a few tensors at a time.

    A chosen weight comes as FP8 codes under its name, and then fp32 scales under
    ``name + "_scale_inv"``, as in Hugging Face's fine-grained FP8 checkpoints: a value is its code
    times its block's scale. The rest comes exact. Every rank must iterate to the end.

    1. Ranks that share a block agree on its maximum.
    2. Each rounds its shard, to the bits that it would have in the whole tensor.
    3. Codes and scales are gathered, while the next tensor is rounded.

    Args:
        model: sharded by FSDP2, tensor parallelism, both or neither. It needs no ``quantize_``.
        format: unrotated FP8, with nearest rounding.
        dst: the global rank that alone gets the tensors. The others then yield nothing.
        filter_fn: chooses the weights, as in ``quantize_``. Without it, convolutions come exact.

    Raises:
        TypeError: an argument has the wrong type, or a chosen weight is not fp32, bf16 or fp16.
        ValueError: the format is not plain FP8, ``dst`` holds no shard of some tensor, or the model
            is on the meta device.
    """
    _check_arguments(model, format, dst)
    state = model.state_dict(keep_vars=True)  # first, since it makes FSDP2 put its shards back
    chosen = _chosen(model, filter_fn)
    entries = [
        _entry(name, value, format if id(value) in chosen else None, dst)
        for name, value in state.items()
    ]
    for entry in entries:
        if entry.format and entry.name + _SCALE_SUFFIX in state:
            raise ValueError(f"the model already has a {entry.name + _SCALE_SUFFIX}")
    if not any(entry.format for entry in entries):
        warnings.warn(
            f"gather_weights found no weights to compress in this {type(model).__name__}; "
            "check the names or the filter_fn that choose them",
            stacklevel=2,
        )
    if odd := [
        e.name for e in entries if e.format and isinstance(e.value, DTensor) and not e.sharding
    ]:
        warnings.warn(
            f"{', '.join(odd)} will be gathered uncompressed and rounded afterwards, because their "
            "shards are interleaved or partial; shard them with Shard or Replicate",
            stacklevel=2,
        )
    return _stream(entries, dst)


def _check_arguments(model: object, format: object, dst: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(format, WireFormat):
        raise TypeError(
            f"format={format!r} is not a WireFormat; pass, for example, "
            "WireFormat(granularity=PerBlock([128, 128]))"
        )
    if not is_storable(format) or format.scale_dtype != torch.float32:
        raise ValueError(
            "gather_weights gives unrotated FP8 with nearest rounding and fp32 scales, "
            f"not {format}"
        )
    if dst is not None and type(dst) is not int:
        raise TypeError(f"dst={dst!r} must be a rank or None")
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if isinstance(dst, int) and not 0 <= dst < ranks:
        raise ValueError(f"dst={dst} is not one of the {ranks} ranks")


def _chosen(model: nn.Module, filter_fn: Callable[[nn.Module, str], bool] | None) -> set[int]:
    """By identity, since wrappers give a parameter one name in the model and another when saved."""
    if filter_fn is None:
        # Blocks would tile a convolution's few taps, whose scales then outweigh the saving.
        weights = [
            (module, name)
            for module, name in selection.default_weights(model)
            if parameter_rows(module, shape := module.get_parameter(name).shape) == shape
        ]
    else:
        weights = selection.filtered_weights(model, filter_fn)
    return {id(module.get_parameter(name)) for module, name in weights}


def _entry(name: str, value: Any, format: WireFormat | None, dst: int | None) -> _Entry:
    if format is not None:
        check_compressible(name, value)
    if isinstance(value, Tensor) and value.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values to gather")
    if not isinstance(value, DTensor):
        return _Entry(name, value, format, None)
    for rank in dist.get_rank(), dst:
        if rank is not None and _place_of(rank, value.device_mesh) is None:
            raise ValueError(
                f"rank {rank} holds no shard of {name}; under pipeline parallelism, gather each "
                "stage on its own ranks, and give it a dst among them"
            )
    return _Entry(name, value, format, sharding_of(value))


def _place_of(rank: int, mesh: DeviceMesh) -> list[int] | None:
    if rank == dist.get_rank():
        return None if (place := mesh.get_coordinate()) is None else list(place)
    return next(iter((mesh.mesh == rank).nonzero().tolist()), None)


def _stream(entries: list[_Entry], dst: int | None) -> Iterator[tuple[str, Tensor]]:
    """Each tensor is started before the one before it is awaited, so the link stays busy."""
    is_receiver = dst is None or not dist.is_initialized() or dst == dist.get_rank()
    started = deque[tuple[str, _Finish]]()
    for index, entry in enumerate(entries, 1):
        started.append((entry.name, _start(entry, dst, is_receiver)))
        while len(started) > (index < len(entries)):
            yield from _named(*started.popleft())


def _named(name: str, finish: _Finish) -> Iterator[tuple[str, Tensor]]:
    return zip((name, name + _SCALE_SUFFIX), finish(), strict=False)


def _nothing() -> list[Tensor]:
    return []


@torch.no_grad()
def _start(entry: _Entry, dst: int | None, is_receiver: bool) -> _Finish:
    _, value, format, sharding = entry
    if isinstance(value, DTensor):
        if sharding is not None:
            return _start_shard(value, sharding, format, dst)
        mesh = value.device_mesh
        value = value.redistribute(mesh, [Replicate()] * mesh.ndim).to_local()
    if not is_receiver:
        return _nothing
    results = [_values_of(value) if isinstance(value, Tensor) else value]
    if format is not None:
        block = block_of(format.granularity, value.ndim)
        results = [*Blocks.quantize(results[0], block, wire_dtype(format, value.device))[:2]]
    return lambda: results


def _values_of(tensor: Tensor) -> Tensor:
    tensor = _compat.awaited(tensor).detach()
    return tensor.dequantize() if isinstance(tensor, Float8CommTensor) else tensor


def _start_shard(
    x: DTensor, sharding: Sharding, format: WireFormat | None, dst: int | None
) -> _Finish:
    mesh, cuts = x.device_mesh, sharding.cuts
    place, goal = mesh.get_coordinate(), None if dst is None else _place_of(dst, mesh)
    assert place is not None
    replicas = set(range(mesh.ndim)) - {cut.mesh_dim for cut in cuts}
    if goal is not None and any(place[dim] != goal[dim] for dim in replicas):
        return _nothing  # dst's own replica has all that it needs
    groups = mesh.get_all_groups()
    # Under CPU offload, the shard is not where the groups can send it from.
    shard = _values_of(_compat.local_tensor(x).to(mesh.device_type)).reshape(sharding.shape)
    tensors, block = [shard], [1] * x.ndim
    if format is not None:
        block = [
            b or n or 1 for b, n in zip(block_of(format.granularity, x.ndim), x.shape, strict=True)
        ]
        dtype = wire_dtype(format, shard.device)
        tensors = [*round_shard(shard, sharding, x.shape, block, dtype, groups)]
    is_split = sharding.splits_blocks(block)

    def join(tensors: list[Tensor], index: int) -> _Finish:
        mesh_dim, dim, length, full = cuts[index]
        parts, size = [Part(tensors[0], full, length)], block[dim]
        if format is not None and not is_split[dim]:
            parts.append(Part(tensors[1], ceil_div(full, size), ceil_div(length, size)))
        root, kept = None if goal is None else goal[mesh_dim], tensors[len(parts) :]
        finish = start_joining(parts, dim, groups[mesh_dim], root, x.itemsize)
        return lambda: joined + kept if (joined := finish()) else []

    # Undo the cuts, last first. With a dst, a rank drops out once it has handed its shard on.
    for index in reversed(range(1, len(cuts))):
        if not (tensors := join(tensors, index)()):
            return _nothing
    return join(tensors, 0) if cuts else lambda: tensors
