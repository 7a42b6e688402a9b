"""Matrix products with a weight that ``fp8_matmul`` has kept in FP8."""

from typing import Any

from torch import Tensor

from float8comm.dispatch.table import handles
from float8comm.distributed.data_parallel import fp8_weights


@handles("aten::mm")
def _mm(x: Tensor, weight: Any) -> Tensor:
    return (
        fp8_weights.multiply(x, weight) if fp8_weights.can_multiply(x, weight) else NotImplemented
    )


@handles("aten::addmm")
def _addmm(bias: Tensor, x: Tensor, weight: Any, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta != 1 or alpha != 1 or not fp8_weights.can_multiply(x, weight):
        return NotImplemented
    return fp8_weights.multiply(x, weight) + bias
