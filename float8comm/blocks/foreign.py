"""Checks codes and scales that were made elsewhere, and converts to and from torchao's tensors.

``MXTensor`` is a prototype of torchao's, so only a conversion imports it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchao.quantization import Float8Tensor
from torchao.quantization.quantize_.common import KernelPreference

from float8comm.blocks import INFER_BLOCK_SIZE, Blocks, grid_shape
from float8comm.codec.segment import ceil_div
from float8comm.format import E8M0, FP8_DTYPES, MICRO_GROUPS

_MX_GROUP = MICRO_GROUPS[E8M0]


def blocks_from(qdata: Tensor, scale: Tensor, block_size: Sequence[int] | None) -> Blocks:
    scale_dtypes = (torch.float32, E8M0) if qdata.dtype == torch.float8_e4m3fn else (torch.float32,)
    for name, tensor, dtypes in ("qdata", qdata, FP8_DTYPES), ("scale", scale, scale_dtypes):
        if tensor.dtype not in dtypes or tensor.layout != torch.strided:
            raise TypeError(
                f"{name} must be dense and {' or '.join(map(str, dtypes))}, "
                f"got {tensor.layout} and {tensor.dtype}"
            )
    if qdata.device != scale.device:
        raise ValueError(f"qdata is on {qdata.device}, but scale is on {scale.device}")
    scale = scale.view(torch.uint8) if scale.dtype == E8M0 else scale
    pair = f"qdata of shape {tuple(qdata.shape)} and scale of shape {tuple(scale.shape)}"
    is_per_tensor = scale.numel() == 1 and scale.ndim != qdata.ndim  # even if that has one row
    scale = scale.view([1] * qdata.ndim) if is_per_tensor else scale
    if scale.ndim != qdata.ndim:
        raise ValueError(f"{pair} do not fit together: they need the same number of dimensions")
    if block_size is not None:
        block = _checked(qdata.shape, scale.shape, block_size, pair)
    elif is_per_tensor:
        block = (INFER_BLOCK_SIZE,) * qdata.ndim
    else:
        block = _inferred(qdata.shape, scale.shape, pair)
    # The blocks go by this rank's shapes, and another rank's may read differently.
    return Blocks(qdata, scale, block, block_size_may_differ=True)


def _checked(shape: Sequence[int], grid: Sequence[int], sizes: Any, pair: str) -> tuple[int, ...]:
    if not isinstance(sizes, Sequence) or any(type(b) is not int or b < 1 for b in sizes):
        raise ValueError(f"block_size={sizes!r} must be a sequence of positive integers")
    block = (*[1] * (len(shape) - len(sizes)), *sizes)
    if not fits(shape, grid, block):
        raise ValueError(f"{pair} do not fit together in blocks of {tuple(sizes)}")
    is_per_row = block and block[-1] == shape[-1] and all(size == 1 for size in block[:-1])
    return (*block[:-1], INFER_BLOCK_SIZE) if is_per_row else block


def fits(shape: Sequence[int], grid: Sequence[int], block: Sequence[int]) -> bool:
    return len(block) == len(shape) and list(grid) == grid_shape(shape, block)


def _inferred(shape: Sequence[int], grid: Sequence[int], pair: str) -> tuple[int, ...]:
    block = []
    for dim, (size, count) in enumerate(zip(shape, grid, strict=True)):
        if count == size and (size != 1 or dim < len(shape) - 1):
            block.append(1)
        elif count == 1:
            block.append(INFER_BLOCK_SIZE)
        else:
            block.append(_only_likely_size(size, count, f"{pair}, along dimension {dim},"))
    return tuple(block)


def _only_likely_size(size: int, count: int, pair: str) -> int:
    """Infers a block's size from the shapes.

    Equal blocks are assumed, unless a power of two with a short last block fits as well.
    """
    sizes = range(ceil_div(size, count), ceil_div(size, count - 1)) if count else range(0)
    if not sizes:
        raise ValueError(f"{pair} do not fit together: no block size gives that many scales")
    is_even = size % count == 0 and 1 << sizes[0].bit_length() not in sizes
    if len(sizes) > 1 and not is_even:
        raise ValueError(f"{pair} fit blocks of {sizes[0]} to {sizes[-1]}; pass block_size")
    return sizes[0]


def block_size_of(t: Float8Tensor) -> Sequence[int] | None:
    """Returns the ``block_size`` for ``blocks_from``, where the shapes might leave it in doubt."""
    shape, grid = t.qdata.shape, t.scale.shape
    pairs = list(zip(shape, grid, strict=False))
    if len(grid) != len(shape) or not any(1 < count < size for size, count in pairs):
        return None
    # Some of torchao's views leave block_size behind. It then goes by the shapes.
    even = [size // count for size, count in pairs]
    return t.block_size if fits(shape, grid, t.block_size or ()) else even


def blocks_of_mx(t: Any) -> Blocks:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.utils import from_blocked

    if not isinstance(t, MXTensor):
        raise TypeError(f"t must be torchao's Float8Tensor or MXTensor, got {type(t).__name__}")
    if t.elem_dtype != torch.float8_e4m3fn or t.block_size != _MX_GROUP:
        raise ValueError(
            f"this MXTensor has {t.elem_dtype} in blocks of {t.block_size}, and only MXFP8 fits a "
            f"Float8CommTensor: torch.float8_e4m3fn in blocks of {_MX_GROUP}"
        )
    # torchao marks a transposed matrix only by the strides of its codes, and a column has none.
    is_transposed = t.ndim > 1 and not t.qdata.is_contiguous() and t.qdata.stride(-2) == 1
    is_transposed |= t.ndim > 1 and t.size(-1) == 1
    qdata, scale = (t.qdata.mT, t.scale.mT) if is_transposed else (t.qdata, t.scale)
    grid = (*qdata.shape[:-1], qdata.size(-1) // _MX_GROUP)
    block = (*[1] * (t.ndim - 1), _MX_GROUP)
    if t.is_swizzled_scales:
        scale = from_blocked(scale, math.prod(grid[:-1]), grid[-1])
    if scale.numel() != math.prod(grid) or not fits(qdata.shape, grid, block):
        raise ValueError(
            f"the MXTensor's codes of shape {tuple(t.qdata.shape)} and scales of shape "
            f"{tuple(t.scale.shape)} do not fit together"
        )
    scale = scale.detach().view(torch.uint8).reshape(grid)
    blocks = Blocks(qdata.detach(), scale, block, block_size_may_differ=True)
    return blocks.permuted([*range(t.ndim - 2), -1, -2]) if is_transposed else blocks


def torchao_tensor(blocks: Blocks, dtype: torch.dtype) -> Any:
    qdata, scale, shape = blocks.qdata, blocks.scale, tuple(blocks.qdata.shape)
    block = [min(b or size, size) or 1 for b, size in zip(blocks.extents(), shape, strict=True)]
    is_even = all(size % b == 0 for b, size in zip(block, shape, strict=True))
    if blocks.wire_dtype != E8M0:
        if not is_even:
            raise ValueError(
                f"torchao needs equal blocks, and {tuple(block)} does not divide the shape "
                f"{shape}; pad the tensor, or use qdata and scale"
            )
        return Float8Tensor(qdata, scale, block_size=block, dtype=dtype)
    if blocks.extents() == (_MX_GROUP, 1):
        return torchao_tensor(blocks.permuted([1, 0]), dtype).t()
    if not is_even or 0 in shape or block != [*[1] * (qdata.ndim - 1), _MX_GROUP]:
        raise ValueError(
            f"torchao needs whole blocks of {_MX_GROUP} along the last dimension, and this tensor "
            f"of shape {shape} has blocks of {tuple(block)}; use qdata and scale"
        )
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    codes, scale = qdata.contiguous(), scale.contiguous().view(E8M0)
    kernels = KernelPreference.EMULATED
    return MXTensor(codes, scale, codes.dtype, _MX_GROUP, dtype, kernels, None, False)
