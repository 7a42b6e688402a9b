"""MXFP8's codes and scales, to and from torchao's ``MXTensor``."""

import math
from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.utils import from_blocked
from torchao.quantization.quantize_.common import KernelPreference

from float8comm.blocks.blocks import Blocks
from float8comm.blocks.foreign import fits
from float8comm.format import E8M0, MICRO_GROUPS

_GROUP = MICRO_GROUPS[E8M0]


def blocks_of(t: Any) -> Blocks:
    if not isinstance(t, MXTensor):
        raise TypeError(f"t must be torchao's Float8Tensor or MXTensor, got {type(t).__name__}")
    if t.elem_dtype != torch.float8_e4m3fn or t.block_size != _GROUP:
        raise ValueError(
            f"this MXTensor has {t.elem_dtype} in blocks of {t.block_size}, and only MXFP8 fits a "
            f"Float8CommTensor: torch.float8_e4m3fn in blocks of {_GROUP}"
        )
    # torchao marks a transposed matrix only by the strides of its codes, and a column has none.
    is_transposed = t.ndim > 1 and not t.qdata.is_contiguous() and t.qdata.stride(-2) == 1
    is_transposed |= t.ndim > 1 and t.size(-1) == 1
    qdata, scale = (t.qdata.mT, t.scale.mT) if is_transposed else (t.qdata, t.scale)
    grid, block = (*qdata.shape[:-1], qdata.size(-1) // _GROUP), (*[1] * (t.ndim - 1), _GROUP)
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


def mx_tensor_of(blocks: Blocks, dtype: torch.dtype) -> MXTensor:
    qdata, scale, *_ = blocks
    if qdata.ndim == 2 and blocks.extents() == (_GROUP, 1):
        return mx_tensor_of(blocks.permuted([1, 0]), dtype).t()
    sizes = [min(e or n, n) for e, n in zip(blocks.extents(), qdata.shape, strict=True)]
    if sizes != [*[1] * (qdata.ndim - 1), _GROUP] or qdata.size(-1) % _GROUP:
        raise ValueError(
            f"torchao needs whole blocks of {_GROUP} along the last dimension, and this tensor of "
            f"shape {tuple(qdata.shape)} has blocks of {tuple(sizes)}; use qdata and scale"
        )
    codes, scale = qdata.contiguous(), scale.contiguous().view(E8M0)
    return MXTensor(
        codes, scale, codes.dtype, _GROUP, dtype, KernelPreference.EMULATED, None, False
    )
