"""Gradient accumulation in FP8."""

import torch
from torch import Tensor

from float8comm import codec
from float8comm.codec.rounding import LIMITED_GROUP, AmaxState, Rounding
from float8comm.codec.segment import Segment
from float8comm.format import check_compressible
from float8comm.tensor import Float8CommTensor


@torch.no_grad()
def add_to_fp8(total: Float8CommTensor, grad: Tensor, *, pre_scale: float = 1.0) -> None:
    """Adds ``grad`` to a per-tensor ``total`` in place, as MS-AMP does.

    The sum is made in fp32, and rescaled so that its maximum is ``pre_scale`` times the largest
    code. That leaves room to add ``1 / pre_scale`` such tensors under the same scale.

    Args:
        total: made with ``PerTensor()``.
        grad: of the same shape.
        pre_scale: above 0 and at most 1.

    Raises:
        TypeError: ``total`` has several scales, or ``grad`` is not fp32, bf16 or fp16.
        ValueError: the shapes differ, or ``pre_scale`` is out of range.
    """
    is_fp8 = isinstance(total, Float8CommTensor) and total.scale.dtype == torch.float32
    if not is_fp8 or total.scale.numel() != 1 or total._read_only:
        raise TypeError(
            "total must be a whole Float8CommTensor with one scale; "
            "make it with from_hp(x, WireFormat(granularity=PerTensor()))"
        )
    check_compressible("grad", grad)
    if grad.shape != total.shape:
        raise ValueError(f"grad has shape {tuple(grad.shape)}, but total {tuple(total.shape)}")
    if not 0 < pre_scale <= 1:
        raise ValueError(f"pre_scale={pre_scale!r} must be above 0 and at most 1")
    if not (numel := total.numel()):
        return
    exact = total.dequantize(torch.float32).add_(grad)
    amax = exact.abs().amax().view(1)
    limit = (amax / pre_scale).clamp(max=torch.finfo(torch.float32).max)
    limits = AmaxState(limit, amax, amax.new_zeros(1, dtype=torch.int64))
    segment = Segment.compressed(numel, numel, LIMITED_GROUP, total.qdata.dtype)
    codes, scales = codec.quantize(segment, exact, Rounding(limits=limits))
    total.qdata.copy_(codes)
    total.scale.copy_(scales.amax())  # they are all equal, or one is NaN
