"""Matrix products with a weight that ``fp8_matmul`` has kept in FP8."""

from typing import Any

from torch import Tensor

from float8comm import matmul
from float8comm.dispatch.table import handles


@handles("aten::mm")
def _mm(x: Tensor, weight: Any) -> Tensor:
    return matmul.multiply(x, weight) if matmul.can_multiply(x, weight) else NotImplemented


@handles("aten::addmm")
def _addmm(bias: Tensor, x: Tensor, weight: Any, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta != 1 or alpha != 1 or not matmul.can_multiply(x, weight):
        return NotImplemented
    return matmul.multiply(x, weight) + bias
