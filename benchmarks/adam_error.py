"""How rounded gradients change what Adam would do to a model's weights.

Adam divides each element by its own size, so a format must keep small elements accurate. Signal to
noise does not show that.
"""

import statistics
from collections.abc import Iterable

import torch
from torch import Tensor

from float8comm import WireFormat, codec
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment

STEPS = 8


def gradients_of(losses: Iterable[Tensor], matrices: list[Tensor]) -> list[Tensor]:
    """Returns, for each matrix, its gradient at each step, flat. The weights stay as they are."""
    steps = [torch.autograd.grad(loss, matrices) for loss in losses]
    return [torch.stack(found).flatten(1) for found in zip(*steps, strict=True)]


def adam_error(gradients: list[Tensor], format: WireFormat | None) -> float:
    """Returns the relative error in how Adam would move the weights, as a mean over matrices."""

    def error(exact: Tensor) -> float:
        layout = Layout.packed([Segment.of(exact.shape[1:], format, exact.dtype, exact.device)])
        codec.decode(layout, codec.encode(layout, exact), rounded := torch.empty_like(exact))
        expected = _movement(exact)
        return ((_movement(rounded) - expected).norm() / expected.norm()).item()

    return statistics.mean(map(error, gradients))


def _movement(gradients: Tensor) -> Tensor:
    weights = torch.zeros_like(gradients[0])
    optimizer = torch.optim.Adam([weights], 1.0, betas=(0.9, 0.95))
    for weights.grad in gradients:
        optimizer.step()
    return weights
