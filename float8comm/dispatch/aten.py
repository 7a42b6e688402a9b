"""The operators that keep a ``Float8CommTensor`` in FP8 and are not views: copies and joins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from float8comm import _compat
from float8comm._compat.callers import is_making_shards, is_sharding_a_parameter
from float8comm.blocks import deferred
from float8comm.blocks.blocks import Blocks, concatenated, grid_shape
from float8comm.blocks.recovery import rounded_once
from float8comm.dispatch.views import unsqueeze
from float8comm.dispatch_table import dequantized, handles
from float8comm.format import HIGH_PRECISION_DTYPES
from float8comm.tensor import Float8CommTensor

# Copies


@handles("aten::clone")
def _clone(x: Float8CommTensor, memory_format: Any = torch.preserve_format) -> Tensor:
    blocks = x._blocks
    qdata = blocks.qdata.clone(memory_format=memory_format or torch.preserve_format)
    scale = blocks.scale.clone(memory_format=torch.contiguous_format)
    return Float8CommTensor(blocks._replace(qdata=qdata, scale=scale), x.dtype)


@handles("aten::_to_copy")
def _to_copy(x: Float8CommTensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if (dtype or x.dtype) not in HIGH_PRECISION_DTYPES:
        return NotImplemented
    blocks = x._blocks
    qdata = _compat.to_copy(blocks.qdata, **options)
    scale = _compat.to_copy(blocks.scale, **options | {"memory_format": torch.contiguous_format})
    blocks = blocks._replace(qdata=qdata, scale=scale)
    return Float8CommTensor(blocks, dtype or x.dtype, _matmul_mode=x._matmul_mode)


@handles("aten::_pin_memory")
def _pin_memory(x: Float8CommTensor, device: Any = None) -> Tensor:
    blocks = x._unshared_blocks()
    pinned = blocks._replace(qdata=blocks.qdata.pin_memory(), scale=blocks.scale.pin_memory())
    return Float8CommTensor(pinned, x.dtype)


@handles("aten::is_pinned")
def _is_pinned(x: Float8CommTensor, device: Any = None) -> bool:
    return x._blocks.qdata.is_pinned()


@handles("aten::record_stream")
def _record_stream(x: Float8CommTensor, stream: torch.Stream) -> None:
    state = x.wait()._state
    blocks = deferred.current(state.base if isinstance(state, deferred.Replayed) else state)
    blocks.qdata.record_stream(stream)
    blocks.scale.record_stream(stream)


# Shards. These give the subclass to PyTorch's own sharding, and plain tensors to everyone else,
# whose later writes must not be rounded.


@handles("aten::new_zeros", "aten::new_empty")
def _new_shard(x: Float8CommTensor, shape: Sequence[int], **options: Any) -> Tensor:
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    if dtype not in HIGH_PRECISION_DTYPES or len(shape) != x.ndim or not is_making_shards():
        return torch.ops.aten.zeros(shape, **options | {"dtype": dtype, "device": device})
    like = x._blocks
    block = like.extents()
    if is_sharding_a_parameter():  # whose shards may end at any row
        block = (1, *block[1:])
    qdata = like.qdata.new_zeros(shape, device=device)
    scale = like.scale.new_ones(grid_shape(shape, block), device=device)
    return Float8CommTensor(Blocks(qdata, scale, block, like.block_size_may_differ), dtype)


@handles("aten::empty_like")
def _empty_like(x: Float8CommTensor, memory_format: Any = None, **options: Any) -> Tensor:
    if is_making_shards():
        return _new_shard(x, x.shape, **options)
    options["dtype"] = options.get("dtype") or x.dtype
    return torch.ops.aten.empty_like(x._blocks.qdata, memory_format=memory_format, **options)


@handles("aten::div.Tensor", "aten::div.Scalar")
def _div(x: Tensor, divisor: Any) -> Tensor:
    # DTensor divides by the number of ranks to turn Replicate into Partial.
    if not isinstance(x, Float8CommTensor) or type(divisor) is not int or not is_making_shards():
        return NotImplemented
    if divisor == 1:
        return _clone(x)
    # MXFP8's scales become fp32, which can hold the quotient.
    quotient = x._blocks._replace(qdata=x.qdata.clone(), scale=x.scale.float() / divisor)
    return Float8CommTensor(quotient, x.dtype)


# Writes


@handles("aten::copy_")
def _copy(to: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(to, Float8CommTensor):
        return NotImplemented
    check_writable(to)
    target, block = to._blocks, to._blocks.extents()
    new = None
    if isinstance(source, Float8CommTensor):
        given = source._blocks.as_variant(target.wire_dtype)
        if source.shape == to.shape and given.wire_dtype == target.wire_dtype:
            new = given.refined_to(block)
        if new is None or not new.has_grid_of(target):
            new, source = None, dequantized(source)
    if new is None:
        if source.dtype not in HIGH_PRECISION_DTYPES:
            source = source.float()
        new = rounded_once(source.to(to.device).expand(to.shape), block, target.wire_dtype)
    target.qdata.copy_(new.qdata, non_blocking)
    target.scale.copy_(new.scale, non_blocking)
    return to


@handles("aten::fill_.Scalar", "aten::fill_.Tensor")
def _fill(x: Tensor, value: Any) -> Tensor:
    if not isinstance(x, Float8CommTensor):
        return NotImplemented
    return _copy(x, torch.empty((), dtype=x.dtype, device=x.device).fill_(value))


@handles("aten::set_.source_Tensor")
def _set(x: Tensor, source: Tensor) -> Tensor:
    raise NotImplementedError(
        "set_ cannot make a tensor share memory with a Float8CommTensor, or the reverse; use copy_"
    )


@handles("aten::zero_")
def _zero(x: Float8CommTensor) -> Tensor:
    check_writable(x)
    x.qdata.zero_()
    x.scale.fill_(1.0)
    return x


def check_writable(x: Float8CommTensor) -> None:
    if x.wait()._read_only:
        raise RuntimeError(
            "this view of a Float8CommTensor does not hold its scales alone, so it cannot be "
            "written to; write to the whole tensor, or to whole rows or blocks, or clone the view. "
            "To load a checkpoint that was sharded another way, call dequantize_(model) first"
        )


# Joins


@handles("aten::cat")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    if not _are_alike(tensors) or not tensors[0].ndim:
        return NotImplemented
    pieces = [tensor._blocks for tensor in tensors]
    return Float8CommTensor(concatenated(pieces, dim % tensors[0].ndim), tensors[0].dtype)


@handles("aten::stack")
def _stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    return (
        _cat([unsqueeze(t, dim) for t in tensors], dim) if _are_alike(tensors) else NotImplemented
    )


def _are_alike(tensors: Sequence[Any]) -> bool:
    return all(isinstance(tensor, Float8CommTensor) for tensor in tensors) and (
        len({(tensor.dtype, tensor._blocks.wire_dtype, tensor.ndim) for tensor in tensors}) == 1
    )


@handles("aten::constant_pad_nd")
def _pad(x: Float8CommTensor, padding: Sequence[int], value: float = 0) -> Tensor:
    if value != 0 or any(n != 0 for n in padding[::2]) or any(n < 0 for n in padding[1::2]):
        return NotImplemented
    blocks = x._blocks
    for dim, extra in zip(reversed(range(x.ndim)), padding[1::2], strict=False):
        blocks = blocks.padded(dim, x.size(dim) + extra)
    return Float8CommTensor(blocks.cloned() if blocks is x._blocks else blocks, x.dtype)


@handles("aten::index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not isinstance(x, Float8CommTensor) or not x.ndim:
        return NotImplemented
    blocks = x._blocks
    if blocks.is_whole(dim):
        blocks = blocks._replace(scale=blocks.scale.clone(memory_format=torch.contiguous_format))
    else:
        scale = blocks.scale.index_select(dim, index // blocks.extent(dim))
        block = tuple(1 if d == dim % x.ndim else size for d, size in enumerate(blocks.block))
        blocks = blocks._replace(scale=scale, block=block)
    codes = blocks.qdata.view(torch.uint8).index_select(dim, index)
    return Float8CommTensor(blocks._replace(qdata=codes.view(blocks.qdata.dtype)), x.dtype)
