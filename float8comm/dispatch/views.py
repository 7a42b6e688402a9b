"""Views of a ``Float8CommTensor``. Each sees writes to its base, and takes or refuses its own."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from float8comm._compat.callers import Caller, is_called_by
from float8comm.blocks import Blocks, deferred
from float8comm.tensor import Float8CommTensor, handles


def _view(
    x: Float8CommTensor,
    apply: Callable[[Blocks], Blocks],
    has_whole_blocks: Callable[[Blocks], bool] = lambda _: True,
    view: Blocks | None = None,
) -> Float8CommTensor:
    """Makes a view, without waiting for a collective. ``view`` is ``apply``'s result, if known."""
    step = deferred.Step(apply, has_whole_blocks)
    with torch.inference_mode(x.is_inference()):
        if deferred.is_pending(x._state):
            meta = torch.empty_strided(x.shape, x.stride(), device="meta")
            view = apply(Blocks(meta, meta, (1,) * x.ndim))  # any blocks give the view's shape
            state, read_only = deferred.replayed(x._state, step), False
        else:
            view = view or apply(x._blocks)
            state, read_only = deferred.view_of(x._state, step, view)
        return Float8CommTensor(
            state,
            x.dtype,
            _like=view.qdata,
            _device=x.device,
            _read_only=x._read_only or read_only,
            _matmul_mode=x._matmul_mode,
        )


@handles("aten::alias", "aten::detach", "aten::lift_fresh")
def _alias(x: Float8CommTensor) -> Tensor:
    with torch.inference_mode(x.is_inference()):
        return Float8CommTensor(
            x._state, x.dtype, _like=x, _read_only=x._read_only, _matmul_mode=x._matmul_mode
        )


@handles("aten::view.dtype")
def _reinterpret(x: Float8CommTensor, dtype: torch.dtype) -> Tensor:
    return _alias(x) if dtype == x.dtype else NotImplemented


@handles("aten::view", "aten::_unsafe_view", "aten::_reshape_alias")
def _reshape(x: Float8CommTensor, shape: Sequence[int], *_: Any) -> Tensor:
    shape = torch.empty(x.shape, device="meta").view(shape).shape
    return _view(x, lambda blocks: blocks.reshaped(shape))


@handles("aten::unsqueeze")
def unsqueeze(x: Float8CommTensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return _view(x, lambda blocks: blocks.unsqueezed(dim))


@handles("aten::squeeze", "aten::squeeze.dim", "aten::squeeze.dims")
def _squeeze(x: Float8CommTensor, dims: int | Sequence[int] | None = None) -> Tensor:
    if not x.ndim:
        return _alias(x)
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = [dim % x.ndim for dim in dims if x.size(dim) == 1]
    return _view(x, lambda blocks: blocks.squeezed(dropped))


@handles("aten::permute")
def _permute(x: Float8CommTensor, dims: list[int]) -> Float8CommTensor:
    return _view(x, lambda blocks: blocks.permuted(dims))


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
    # Only some ranks have padding to drop, and their shards must be as writable as the others.
    is_by_rows = isinstance(x._state, Blocks) and x._state.block[dim] == 1
    is_whole_shard = first == 0 and not is_by_rows and is_called_by(Caller.PADDING_DROPPER)
    return _view(
        x,
        lambda blocks: blocks.sliced(dim, first, last, step),
        lambda blocks: is_whole_shard or blocks.is_cut_between_blocks(dim, first, last, step),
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
        lambda blocks: blocks.is_cut_between_blocks(dim, index, index + 1),
    )


@handles("aten::unbind.int")
def _unbind(x: Float8CommTensor, dim: int = 0) -> list[Tensor]:
    return [_select(x, dim, index) for index in range(x.size(dim))]


@handles("aten::split.Tensor", "aten::unsafe_split.Tensor")
def _split(x: Float8CommTensor, size: int, dim: int = 0) -> list[Tensor]:
    sizes = [piece.size(dim) for piece in x._blocks.qdata.split(size, dim)]
    return _split_with_sizes(x, sizes, dim)


@handles("aten::split_with_sizes", "aten::unsafe_split_with_sizes")
def _split_with_sizes(x: Float8CommTensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    dim, blocks = dim % x.ndim, x._blocks
    if len(sizes) == 1 and sizes[0] == x.size(dim):
        return [_alias(x)]
    with torch.inference_mode(x.is_inference()):
        pieces = blocks.split(dim, sizes)
    views: list[Tensor] = []
    for piece, size, stop in zip(pieces, sizes, accumulate(sizes), strict=True):
        cut: dict[str, Any] = {"dim": dim, "start": stop - size, "stop": stop}
        apply = partial(Blocks.sliced, **cut, size=piece.block[dim])
        views.append(_view(x, apply, partial(Blocks.is_cut_between_blocks, **cut), piece))
    return views


@handles("aten::expand")
def _expand(x: Float8CommTensor, shape: Sequence[int], implicit: bool = False) -> Tensor:
    shape = torch.empty(x.shape, device="meta").expand(shape).shape
    if shape == x.shape:
        return _alias(x)
    return _view(x, lambda blocks: blocks.expanded(shape), lambda _: False)


def _scattered(x: Float8CommTensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    return _view(x, lambda blocks: blocks.rearranged(view), lambda _: False)


@handles("aten::diagonal")
def _diagonal(x: Float8CommTensor, *args: int) -> Tensor:
    return _scattered(x, lambda plain: plain.diagonal(*args))


@handles("aten::unfold")
def _unfold(x: Float8CommTensor, *args: int) -> Tensor:
    return _scattered(x, lambda plain: plain.unfold(*args))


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
    start = 0 if offset is None else offset - int(x.storage_offset())
    last = start + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
    in_memory = _permute(x, order)
    if start < 0 or (last >= x.numel() and 0 not in size) or not in_memory.is_contiguous():
        return NotImplemented  # it may reach elements whose scales x does not have

    def view(plain: Tensor) -> Tensor:
        memory = plain.contiguous()
        return memory.as_strided(size, stride, memory.storage_offset() + start)

    return _scattered(in_memory, view)
