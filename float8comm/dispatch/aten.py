"""The operators that work on a ``Float8CommTensor``'s codes, and are not views or collectives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from float8comm import _compat, hardware
from float8comm._compat.callers import Caller, is_called_by
from float8comm.blocks import INFER_BLOCK_SIZE, Blocks, concatenated, deferred, grids
from float8comm.dispatch.views import unsqueeze
from float8comm.format import HIGH_PRECISION_DTYPES
from float8comm.tensor import Float8CommTensor, MatmulMode, dequantized, handles

# Copies


@handles("aten::clone")
def _clone(x: Float8CommTensor, memory_format: Any = None) -> Tensor:
    return Float8CommTensor(x._blocks.cloned(memory_format or torch.preserve_format), x.dtype)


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
    return Float8CommTensor(blocks.mapped(Tensor.pin_memory, blocks.block), x.dtype)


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
    can_be_shard = dtype in HIGH_PRECISION_DTYPES and len(shape) == x.ndim
    if not (can_be_shard and is_called_by(Caller.SHARD_MAKER)):
        return torch.ops.aten.zeros(shape, **options | {"dtype": dtype, "device": device})
    like = x._blocks
    block = like.extents()
    if is_called_by(Caller.FULLY_SHARD):  # whose shards may end at any row
        block = (1, *block[1:])
    qdata = like.qdata.new_zeros(shape, device=device)
    scale = like.scale.new_ones(grids.grid_shape(shape, block), device=device)
    return Float8CommTensor(Blocks(qdata, scale, block, like.block_size_may_differ), dtype)


@handles("aten::empty_like")
def _empty_like(x: Float8CommTensor, memory_format: Any = None, **options: Any) -> Tensor:
    if is_called_by(Caller.SHARD_MAKER):
        return _new_shard(x, x.shape, **options)
    options["dtype"] = options.get("dtype") or x.dtype
    return torch.ops.aten.empty_like(x._blocks.qdata, memory_format=memory_format, **options)


@handles("aten::div.Tensor", "aten::div.Scalar")
def _div(x: Float8CommTensor, divisor: Any) -> Tensor:
    # DTensor divides by the number of ranks to turn Replicate into Partial.
    if type(divisor) is not int or not is_called_by(Caller.SHARD_MAKER):
        return NotImplemented
    if divisor == 1:
        return _clone(x)
    # MXFP8's scales become fp32, which can hold the quotient.
    quotient = x._blocks._replace(qdata=x.qdata.clone(), scale=x.scale.float() / divisor)
    return Float8CommTensor(quotient, x.dtype)


# Writes


@handles("aten::copy_")
def _copy(to: Float8CommTensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    check_writable(to)
    target, new = to._blocks, None
    if isinstance(source, Float8CommTensor):
        new = source._blocks.as_variant(target.wire_dtype).fitted_to(target)
    if new is None:
        values = dequantized(source) if source.dtype in HIGH_PRECISION_DTYPES else source.float()
        values = values.to(to.device).expand(to.shape)
        new = Blocks.quantize(values, target.extents(), target.wire_dtype, grids.round_once)
    target.qdata.copy_(new.qdata, non_blocking)
    target.scale.copy_(new.scale, non_blocking)
    return to


@handles("aten::fill_.Scalar", "aten::fill_.Tensor")
def _fill(x: Float8CommTensor, value: Any) -> Tensor:
    return _copy(x, torch.empty((), dtype=x.dtype, device=x.device).fill_(value))


@handles("aten::set_.source_Tensor", operand=1)
def _set(x: Tensor, source: Float8CommTensor) -> Tensor:
    raise NotImplementedError("set_ cannot share the memory of a Float8CommTensor; use copy_")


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
    if not _are_alike(tensors):
        return NotImplemented
    return _cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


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
def _index_select(x: Float8CommTensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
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


# Matrix products with a weight that fp8_matmul has kept in FP8


@handles("aten::mm", operand=1)
def _mm(x: Tensor, weight: Float8CommTensor) -> Tensor:
    return _multiply(x, weight) if _can_multiply(x, weight) else NotImplemented


@handles("aten::addmm", operand=2)
def _addmm(bias: Tensor, x: Tensor, weight: Any, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta != 1 or alpha != 1 or not _can_multiply(x, weight):
        return NotImplemented
    return _multiply(x, weight) + bias


def _multiply(x: Tensor, weight: Float8CommTensor) -> Tensor:
    """Returns ``x @ weight``, with ``x`` rounded by rows and the weight's codes as they are."""
    codes, scale, dtype = weight.qdata, weight.scale, weight.dtype
    if scale.size(0) > 1:
        # These scales run along the sum, as in backward, so they go into the other operand.
        x, scale = x * scale.t(), scale.new_ones((1, 1))
    left = Blocks.quantize(x, (1, INFER_BLOCK_SIZE), codes.dtype)
    scale = scale.expand(1, codes.size(1)).contiguous()
    if weight._matmul_mode == MatmulMode.EMULATED:
        return ((left.qdata.float() @ codes.float()) * left.scale * scale).to(dtype)
    by_columns = codes.view(torch.uint8).t().contiguous().t().view(codes.dtype)
    return _compat.scaled_mm(left.qdata, by_columns, left.scale, scale).to(dtype)


def _can_multiply(x: Tensor, weight: Float8CommTensor) -> bool:
    return (
        weight._matmul_mode != MatmulMode.DEQUANTIZED
        and not isinstance(x, Float8CommTensor)
        and x.dtype == weight.dtype
        and x.size(0) > 0
        and hardware.can_multiply(weight.shape)
        and weight.scale.shape in ((1, 1), (1, weight.size(1)), (weight.size(0), 1))
    )
