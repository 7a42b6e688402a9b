"""The operators that keep a ``Float8CommTensor`` in FP8: views, copies and joins."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from float8comm import _compat
from float8comm.codec.blocks import Blocks, concatenated, grid_shape
from float8comm.dispatch.table import dequantized, handles
from float8comm.format import HIGH_PRECISION_DTYPES
from float8comm.tensor import Float8CommTensor

# Views


def _view(
    x: Float8CommTensor,
    of_blocks: Callable[[Blocks], Blocks],
    of_plain: Callable[[Tensor], Tensor],
    *,
    cuts: int | None = None,
) -> Tensor:
    """A view of a collective's result does not wait for it: ``of_plain`` gives the shape."""
    with torch.inference_mode(x.is_inference()):
        if callable(x._state):
            like = of_plain(torch.empty_strided(x.shape, x.stride(), device="meta"))
            return Float8CommTensor(
                lambda: _detached_from(x._blocks, of_blocks(x._blocks)),
                x.dtype,
                _like=like,
                _device=x.device,
                _read_only=True,
            )
        return _wrap_view(x, of_blocks(x._blocks), cuts)


def _wrap_view(x: Float8CommTensor, view: Blocks, cuts: int | None) -> Tensor:
    whole_blocks = cuts is None or x._blocks.block[cuts] == 1
    shares_scales = _compat.shares_memory(x.scale, view.scale) and 0 not in view.scale.stride()
    return Float8CommTensor(
        _detached_from(x._blocks, view),
        x.dtype,
        _like=view.qdata,
        _read_only=x._read_only or not (whole_blocks and shares_scales),
        _matmul_mode=x._matmul_mode,
    )


def _detached_from(base: Blocks, view: Blocks) -> Blocks:
    """Codes and scales must follow a write to the base together, or not at all."""
    if _compat.shares_memory(base.scale, view.scale) == _compat.shares_memory(
        base.qdata, view.qdata
    ):
        return view
    return view.cloned()


@handles("aten::alias", "aten::detach")
def _alias(x: Float8CommTensor) -> Tensor:
    with torch.inference_mode(x.is_inference()):
        state = x._state if not callable(x._state) else lambda: x._blocks
        return Float8CommTensor(
            state, x.dtype, _like=x, _read_only=x._read_only, _matmul_mode=x._matmul_mode
        )


@handles("aten::view", "aten::_unsafe_view")
def _reshape(x: Float8CommTensor, shape: Sequence[int]) -> Tensor:
    shape = torch.empty(x.shape, device="meta").view(shape).shape
    return _view(x, lambda blocks: blocks.reshaped(shape), lambda plain: plain.view(shape))


@handles("aten::unsqueeze")
def _unsqueeze(x: Float8CommTensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return _view(x, lambda blocks: blocks.unsqueezed(dim), lambda plain: plain.unsqueeze(dim))


@handles("aten::squeeze", "aten::squeeze.dim", "aten::squeeze.dims")
def _squeeze(x: Float8CommTensor, dims: int | Sequence[int] | None = None) -> Tensor:
    if not x.ndim:
        return _alias(x)
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = [dim % x.ndim for dim in dims if x.size(dim) == 1]
    return _view(x, lambda blocks: blocks.squeezed(dropped), lambda plain: plain.squeeze(dropped))


@handles("aten::permute")
def _permute(x: Float8CommTensor, dims: list[int]) -> Tensor:
    return _view(x, lambda blocks: blocks.permuted(dims), lambda plain: plain.permute(dims))


@handles("aten::transpose.int")
def _transpose(x: Float8CommTensor, a: int, b: int) -> Tensor:
    dims = list(range(x.ndim))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return _permute(x, dims)


@handles("aten::t")
def _t(x: Float8CommTensor) -> Tensor:
    return _transpose(x, 0, -1) if x.ndim <= 2 else NotImplemented


@handles("aten::slice.Tensor")
def _slice(
    x: Float8CommTensor,
    dim: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> Tensor:
    size, dim = x.size(dim), dim % x.ndim
    first = _clamped(0 if start is None else start, size)
    last = max(_clamped(size if stop is None else stop, size), first)
    if step == 1 and first == 0 and last == size:
        return _alias(x)
    return _view(
        x,
        lambda blocks: blocks.sliced(dim, first, last, step),
        lambda plain: torch.ops.aten.slice(plain, dim, first, last, step),
        cuts=dim,
    )


def _clamped(index: int, size: int) -> int:
    return max(index + size, 0) if index < 0 else min(index, size)


@handles("aten::select.int")
def _select(x: Float8CommTensor, dim: int, index: int) -> Tensor:
    if not -x.size(dim) <= index < x.size(dim):
        raise IndexError(f"index {index} is out of range for dimension {dim} of {tuple(x.shape)}")
    dim, index = dim % x.ndim, index % x.size(dim)
    return _view(
        x,
        lambda blocks: blocks.selected(dim, index),
        lambda plain: plain.select(dim, index),
        cuts=dim,
    )


@handles("aten::unbind.int")
def _unbind(x: Float8CommTensor, dim: int = 0) -> list[Tensor]:
    return [_select(x, dim, index) for index in range(x.size(dim))]


@handles("aten::split.Tensor")
def _split(x: Float8CommTensor, size: int, dim: int = 0) -> list[Tensor]:
    sizes = [piece.size(dim) for piece in x.qdata.split(size, dim)]
    return _split_with_sizes(x, sizes, dim)


@handles("aten::split_with_sizes")
def _split_with_sizes(x: Float8CommTensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    dim %= x.ndim
    with torch.inference_mode(x.is_inference()):
        cuts = dim if len(sizes) > 1 else None
        return [_wrap_view(x, piece, cuts) for piece in x._blocks.split(dim, sizes)]


@handles("aten::as_strided")
def _as_strided(
    x: Float8CommTensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    if offset in (None, x.storage_offset()):
        if tuple(size) == x.shape and tuple(stride) == x.stride():
            return _alias(x)
        is_reshape = tuple(stride) == torch.empty(size, device="meta").stride()
        if is_reshape and x.is_contiguous() and math.prod(size) == x.numel():
            return _reshape(x, size)
    return NotImplemented


# Copies


@handles("aten::clone")
def _clone(x: Float8CommTensor, memory_format: Any = torch.preserve_format) -> Tensor:
    qdata = x.qdata.clone(memory_format=memory_format or torch.preserve_format)
    scale = x.scale.clone(memory_format=torch.contiguous_format)
    return Float8CommTensor(x._blocks._replace(qdata=qdata, scale=scale), x.dtype)


@handles("aten::_to_copy")
def _to_copy(x: Float8CommTensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if (dtype or x.dtype) not in HIGH_PRECISION_DTYPES:
        return NotImplemented
    qdata = _compat.to_copy(x.qdata, **options)
    scale = _compat.to_copy(x.scale, **options | {"memory_format": torch.contiguous_format})
    blocks = x._blocks._replace(qdata=qdata, scale=scale)
    return Float8CommTensor(blocks, dtype or x.dtype, _matmul_mode=x._matmul_mode)


@handles("aten::_pin_memory")
def _pin_memory(x: Float8CommTensor, device: Any = None) -> Tensor:
    pinned = x._blocks._replace(qdata=x.qdata.pin_memory(), scale=x.scale.contiguous().pin_memory())
    return Float8CommTensor(pinned, x.dtype)


@handles("aten::is_pinned")
def _is_pinned(x: Float8CommTensor, device: Any = None) -> bool:
    return x.qdata.is_pinned()


@handles("aten::record_stream")
def _record_stream(x: Float8CommTensor, stream: torch.Stream) -> None:
    x.qdata.record_stream(stream)
    x.scale.record_stream(stream)


def _zeros(
    x: Float8CommTensor, shape: Sequence[int], block: tuple[int, ...], options: dict[str, Any]
) -> Tensor:
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    if dtype not in HIGH_PRECISION_DTYPES:
        return torch.zeros(shape, dtype=dtype, device=device)
    qdata = x.qdata.new_zeros(shape, device=device)
    scale = x.scale.new_ones(grid_shape(shape, block), device=device)
    return Float8CommTensor(Blocks(qdata, scale, block, x._blocks.block_size_may_differ), dtype)


@handles("aten::empty_like")
def _empty_like(x: Float8CommTensor, **options: Any) -> Tensor:
    return _zeros(x, x.shape, x._blocks.extents(), options)


@handles("aten::new_zeros")
def _new_zeros(x: Float8CommTensor, shape: Sequence[int], **options: Any) -> Tensor:
    if len(shape) != x.ndim or not shape:
        return NotImplemented
    block = x._blocks.extents()
    # FSDP2 copies a shard into the first rows of this, so rows must not share a scale. DTensor
    # makes empty shards with it, which must be blocked like the others.
    return _zeros(x, shape, (1, *block[1:]) if math.prod(shape) else block, options)


@handles("aten::copy_")
def _copy(to: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(to, Float8CommTensor):
        return NotImplemented
    check_writable(to)
    target, block = to._blocks, to._blocks.extents()
    new = None
    if isinstance(source, Float8CommTensor):
        if source.shape == to.shape and source.qdata.dtype == target.qdata.dtype:
            new = source._blocks.refined_to(block)
        if new is None or not new.has_grid_of(target):
            new, source = None, dequantized(source)
    if new is None:
        if source.dtype not in HIGH_PRECISION_DTYPES:
            source = source.float()
        new = Blocks.quantize(source.to(to.device).expand(to.shape), block, target.qdata.dtype)
    target.qdata.copy_(new.qdata, non_blocking)
    target.scale.copy_(new.scale, non_blocking)
    return to


@handles("aten::zero_")
def _zero(x: Float8CommTensor) -> Tensor:
    check_writable(x)
    x.qdata.zero_()
    x.scale.fill_(1.0)
    return x


def check_writable(x: Float8CommTensor) -> None:
    if x._read_only:
        raise RuntimeError(
            "this view of a Float8CommTensor does not hold its scales alone, so it cannot be "
            "written to; write to the whole tensor or to whole rows, or clone the view"
        )


@handles("aten::div.Tensor", "aten::div.Scalar")
def _div(x: Tensor, divisor: Any) -> Tensor:
    # DTensor divides by the number of ranks to turn Replicate into Partial.
    if not isinstance(x, Float8CommTensor) or type(divisor) is not int or divisor < 1:
        return NotImplemented
    quotient = x._blocks._replace(qdata=x.qdata.clone(), scale=x.scale / divisor)
    return Float8CommTensor(quotient, x.dtype)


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
        _cat([_unsqueeze(t, dim) for t in tensors], dim) if _are_alike(tensors) else NotImplemented
    )


def _are_alike(tensors: Sequence[Any]) -> bool:
    return all(isinstance(tensor, Float8CommTensor) for tensor in tensors) and (
        len({(tensor.dtype, tensor.qdata.dtype, tensor.ndim) for tensor in tensors}) == 1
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
    if not blocks.is_whole(dim):
        blocks = blocks.refined(dim % x.ndim, 1)
        blocks = blocks._replace(scale=blocks.scale.index_select(dim, index))
    codes = blocks.qdata.view(torch.uint8).index_select(dim, index)
    return Float8CommTensor(blocks._replace(qdata=codes.view(x.qdata.dtype)), x.dtype)
