"""Works out the blocks of codes and scales that were made elsewhere."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8comm.blocks.blocks import INFER_BLOCK_SIZE, Blocks, grid_shape
from float8comm.codec.segment import ceil_div
from float8comm.format import E8M0, FP8_DTYPES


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
    if scale.numel() == 1 and scale.ndim != qdata.ndim:
        scale = scale.view([1] * qdata.ndim)
        if block_size is None:  # one scale for the tensor, even if that has one row
            return Blocks(
                qdata, scale, (INFER_BLOCK_SIZE,) * qdata.ndim, block_size_may_differ=True
            )
    if scale.ndim != qdata.ndim:
        raise ValueError(f"{pair} do not fit together: they need the same number of dimensions")
    # The blocks go by this rank's shapes, and another rank's may read differently.
    if block_size is None:
        block = _inferred(qdata.shape, scale.shape, pair)
        return Blocks(qdata, scale, block, block_size_may_differ=True)
    if not isinstance(block_size, Sequence) or any(type(b) is not int or b < 1 for b in block_size):
        raise ValueError(f"block_size={block_size!r} must be a sequence of positive integers")
    block = (*[1] * (qdata.ndim - len(block_size)), *block_size)
    if not fits(qdata.shape, scale.shape, block):
        raise ValueError(f"{pair} do not fit together in blocks of {tuple(block_size)}")
    if block and block[-1] == qdata.size(-1) and all(size == 1 for size in block[:-1]):
        block = (*block[:-1], INFER_BLOCK_SIZE)  # as PerRow has it
    return Blocks(qdata, scale, block, block_size_may_differ=True)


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
