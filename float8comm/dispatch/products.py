"""Matrix products with a weight that ``fp8_matmul`` has kept in FP8."""

from typing import Any

import torch
from torch import Tensor

from float8comm import _compat, hardware
from float8comm.blocks.blocks import INFER_BLOCK_SIZE, Blocks
from float8comm.dispatch_table import handles
from float8comm.tensor import Float8CommTensor, MatmulMode


@handles("aten::mm")
def _mm(x: Tensor, weight: Any) -> Tensor:
    return _multiply(x, weight) if _can_multiply(x, weight) else NotImplemented


@handles("aten::addmm")
def _addmm(bias: Tensor, x: Tensor, weight: Any, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta != 1 or alpha != 1 or not _can_multiply(x, weight):
        return NotImplemented
    return _multiply(x, weight) + bias


def _multiply(x: Tensor, weight: Float8CommTensor) -> Tensor:
    """Returns ``x @ weight``, with ``x`` rounded by rows and the weight's codes as they are."""
    codes, scale = weight.qdata, weight.scale
    dtype = x.dtype
    if scale.size(0) > 1:
        # These scales run along the sum, as in backward, so they go into the other operand.
        x, scale = x * scale.t(), scale.new_ones((1, 1))
    left = Blocks.quantize(x, (1, INFER_BLOCK_SIZE), codes.dtype)
    scale = scale.expand(1, codes.size(1)).contiguous()
    if weight._matmul_mode == MatmulMode.EMULATED:
        return ((left.qdata.float() @ codes.float()) * left.scale * scale).to(dtype)
    by_columns = codes.view(torch.uint8).t().contiguous().t().view(codes.dtype)
    return _compat.scaled_mm(left.qdata, by_columns, left.scale, scale).to(dtype)


def _can_multiply(x: Tensor, weight: Tensor) -> bool:
    return (
        isinstance(weight, Float8CommTensor)
        and weight._matmul_mode != MatmulMode.DEQUANTIZED
        and not isinstance(x, Float8CommTensor)
        and x.dtype == weight.dtype
        and x.size(0) > 0
        and hardware.can_multiply(weight.shape)
        and weight.scale.shape in ((1, 1), (1, weight.size(1)), (weight.size(0), 1))
    )
