"""Error feedback: what rounding dropped from a gradient is added to the next one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from float8comm import _compat, codec
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment


class ErrorFeedback:
    """This rank's residuals, by key. Gradients come as (parts, elements) views."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._residuals: dict[int, Tensor] = {}
        # A backward pass with a NaN or Inf is thrown away, so its residuals must be too.
        self._is_finite = torch.ones((), dtype=torch.bool, device=device)
        self._keep = torch.ones((), dtype=torch.float32, device=device)

    def add_to(self, gradients: dict[int, Tensor]) -> None:
        for key, gradient in gradients.items():
            if (residual := self._residuals.pop(key, None)) is None:
                continue
            if residual.is_cuda and not _compat.has_own_dispatch(residual):
                # One that came from a checkpoint was allocated on another stream.
                residual.record_stream(torch.cuda.current_stream(residual.device))
            if residual.dtype == torch.uint8:
                message, residual = residual, gradient.new_empty(gradient.shape)
                codec.decode(_in_8_bits(gradient), message, residual)
            gradient.addcmul_(residual, self._keep)

    def store(self, key: int, residual: Tensor, dtype: torch.dtype | bool) -> None:
        residual = residual.nan_to_num(0, 0, 0)
        in_8_bits = dtype == torch.int8
        self._residuals[key] = (
            codec.encode(_in_8_bits(residual), residual) if in_8_bits else residual
        )

    def watch(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor.numel():
                self._is_finite &= torch.stack(tensor.aminmax()).isfinite().all()

    def end_pass(self, unused: Sequence[int]) -> None:
        """``unused`` had no gradient in this pass. Their residuals would grow stale."""
        for key in unused:
            self._residuals.pop(key, None)
        self._keep.copy_(self._is_finite)
        self._is_finite.fill_(True)

    def rescale(self, factor: float | Tensor) -> None:
        self._keep *= factor

    def saved(self, names: Sequence[str]) -> tuple[Any, ...]:
        """A tuple, which a distributed checkpoint stores whole."""
        residuals = [(names[key], r.to("cpu", copy=True)) for key, r in self._residuals.items()]
        return self._keep.item(), *residuals

    def load(self, saved: tuple[Any, ...], names: Sequence[str]) -> None:
        keep, *residuals = saved or (1.0,)
        keys = {name: key for key, name in enumerate(names)}
        self._residuals = {keys[name]: r.to(self._device) for name, r in residuals if name in keys}
        self._keep.fill_(keep)
        self._is_finite.fill_(True)


def _in_8_bits(parts: Tensor) -> Layout:
    return Layout.packed([Segment.compressed(parts.size(1), parts.size(1), 128, torch.int8)])
