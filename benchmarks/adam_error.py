"""How rounded gradients change what Adam or Muon would do to a model's weights.

Adam divides each element by its own size, so a format must keep small elements accurate. Signal to
noise does not show that. Muon lifts a matrix's weak directions to the size of its strong ones, and
with them whatever noise is there.
"""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from float8comm import WireFormat, codec
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment

STEPS = 8


class _ProductsInFp32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.matmul, torch.addmm):
            return func(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


class Muon(torch.optim.Muon):
    """PyTorch's, but it makes each bf16 product in fp32 and then rounds it, as a GPU does.

    Most CPUs take tens of times as long in bf16.
    """

    def step(self) -> None:
        with _ProductsInFp32():
            super().step()


OPTIMIZERS = {"Adam": partial(torch.optim.Adam, betas=(0.9, 0.95)), "Muon": Muon}


def gradients_of(losses: Iterable[Tensor], matrices: list[Tensor]) -> list[Tensor]:
    """Returns, for each matrix, its gradient at each step. The weights stay as they are."""
    steps = [torch.autograd.grad(loss, matrices) for loss in losses]
    return [torch.stack(found) for found in zip(*steps, strict=True)]


def update_error(optimizer: str, gradients: list[Tensor]) -> Callable[[WireFormat | None], float]:
    """Returns a function from a format to the relative error in how the weights would move.

    The error is a mean over the matrices.
    """

    def movement(steps: Tensor) -> Tensor:
        weights = torch.zeros_like(steps[0])
        stepper = OPTIMIZERS[optimizer]([weights], 1.0, weight_decay=0)
        for weights.grad in steps:
            stepper.step()
        return weights

    def error(format: WireFormat | None) -> float:
        return statistics.mean(
            ((movement(_rounded(steps, format)) - exact).norm() / exact.norm()).item()
            for steps, exact in zip(gradients, expected, strict=True)
        )

    expected = [movement(steps) for steps in gradients]
    return error


def _rounded(steps: Tensor, format: WireFormat | None) -> Tensor:
    exact = steps.flatten(1)
    layout = Layout.packed([Segment.of(steps.shape[1:], format, exact.dtype, exact.device)])
    codec.decode(layout, codec.encode(layout, exact), rounded := torch.empty_like(exact))
    return rounded.view_as(steps)
