"""What one rounding costs a tensor, for ``track(error=True)``."""

import torch
from torch import Tensor

from float8comm import codec
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import AmaxState, Rounding
from float8comm.codec.segment import Segment


def rounding_error(segment: Segment, parts: Tensor, rounding: Rounding) -> Tensor:
    """Returns signal and noise energy, and counts of all, saturated and underflowed elements."""
    limits = rounding.limits
    if limits is not None:  # this trial must leave no trace in the real ones
        limits = AmaxState(limits.limit, limits.amax.clone(), torch.zeros_like(limits.saturated))
    layout, decoded = Layout.packed([segment]), parts.new_empty(parts.shape, dtype=torch.float32)
    codec.decode(
        layout, codec.encode(layout, parts, rounding=Rounding(rounding.seed, limits)), decoded
    )
    finite = decoded.isfinite()
    exact, decoded = (torch.where(finite, x, 0).double() for x in (parts, decoded))
    sums = [
        exact.square().sum(),
        (decoded - exact).square().sum(),
        finite.sum(),
        exact.new_zeros(()) if limits is None else limits.saturated.sum(),
        ((decoded == 0) & (exact != 0)).sum(),
    ]
    return torch.stack([value.double() for value in sums])
