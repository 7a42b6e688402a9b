"""Finds the codes and scales of values that were FP8 before they travelled as plain ones.

Rounding them again would do for a whole block, whose maximum has the largest code. A piece of a
block has another maximum, and would be rounded twice.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8comm import _compat, hardware
from float8comm.blocks.blocks import INFER_BLOCK_SIZE, Blocks
from float8comm.blocks.grids import block_amax
from float8comm.format import E8M0, HIGH_PRECISION_DTYPES

_SAMPLE = 16  # along each dimension


def rounded_once(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> Blocks:
    """Rounds the values of a write, and keeps those that were FP8 already.

    The search for those is slow, so a corner decides whether it is made.
    """
    is_readable = not (
        values.is_meta or _compat.is_being_traced(values) or hardware.is_capturing(values.device)
    )
    if is_readable and dtype != E8M0:
        values = values.detach()
        corner = values[tuple(slice(min(size or _SAMPLE, _SAMPLE)) for size in block)]
        found = recovered(corner, [INFER_BLOCK_SIZE] * values.ndim, dtype)
        if torch.equal(found.dequantize(values.dtype), corner):
            return recovered(values, block, dtype)
    return Blocks.quantize(values, block, dtype)


def recovered(values: Tensor, block: Sequence[int], dtype: torch.dtype) -> Blocks:
    """Encodes each block exactly where some scale allows that, and otherwise rounds as usual."""
    assert values.dtype in HIGH_PRECISION_DTYPES
    best = Blocks.quantize(values, block, dtype)
    # Under a scale that is a power of two, rounding again changes nothing.
    if not values.numel() or values.is_meta or dtype == E8M0:
        return best

    def misses(blocks: Blocks) -> Tensor:
        return block_amax((blocks.dequantize(values.dtype) != values).view(torch.uint8), block) > 0

    is_inexact = misses(best)
    for top in _top_codes(dtype):
        if not is_inexact.any():
            break
        guess = _with_top_code(values, best, top)
        is_found = is_inexact & ~misses(guess)
        codes = guess.qdata.view(torch.uint8), best.qdata.view(torch.uint8)
        best = best._replace(
            qdata=torch.where(_spread(is_found, best), *codes).view(dtype),
            scale=torch.where(is_found, guess.scale, best.scale),
        )
        is_inexact &= ~is_found
    return best


def _top_codes(dtype: torch.dtype) -> list[float]:
    """Returns the largest code with each mantissa.

    Any other is one of them times a power of two.
    """
    every = torch.arange(128, dtype=torch.uint8, device="cpu").view(dtype).float()
    return every[every.isfinite() & (every > torch.finfo(dtype).max / 2)].flip(0).tolist()


def _with_top_code(values: Tensor, like: Blocks, top: float) -> Blocks:
    """Encodes the blocks, supposing that each one's maximum has the code ``top``."""
    wide = torch.float64 if values.dtype == torch.float32 else torch.float32
    size = values.abs()
    amax = _spread(block_amax(size, like.block), like)
    qdata = (values.float() / amax * top).to(like.qdata.dtype)
    codes = qdata.float().abs_()

    def limit(toward: float) -> Tensor:
        """Returns the scale at which an element would round to its neighbour instead."""
        return (size.nextafter(size.new_tensor(toward)).to(wide) + size).div_(2 * codes)

    lowest = block_amax(limit(0).masked_fill_(codes == 0, 0), like.block)
    highest = 1 / block_amax(limit(torch.inf).reciprocal_(), like.block)
    return like._replace(qdata=qdata, scale=((lowest + highest) / 2).float())


def _spread(per_block: Tensor, like: Blocks) -> Tensor:
    return like._replace(scale=per_block).per_element().scale
