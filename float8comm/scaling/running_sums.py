"""Tells how much of an earlier reduction a DDP gradient still holds.

[Note: DDP reduces a running sum]
Outside ``no_sync``, DDP reduces all of ``.grad`` after every micro-batch, so the sum so far is
rounded again each time, and the errors would pile up. Each rank therefore keeps what the last
rounding took, and adds it back before the next. The result then has one reduction's error.

The loop may meanwhile have zeroed or clipped the gradient, even through ``.data``, so that residual
is scaled by the share of the gradient's norm that is left. It enters the reduction as part of this
rank's own term. Ranks thus need not agree on it, and a wrong share costs only one rounding.
Subtracting the old sum would instead make replicas drift apart whenever one rank alone changed it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import finalize, ref

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from float8comm import _compat


class RunningSums:
    """Follows the gradients of one DDP's parameters, by key."""

    def __init__(self, params: Sequence[Any], device: torch.device) -> None:
        self._params, self._device = params, device
        self._last: dict[int, tuple[ref[Any], int]] = {}  # a gradient's memory, and a version
        self._measured, self._hooked = set[int](), set[int]()
        self._norms: Tensor | None = None  # just after the last reduction, and the least since

    def is_adding(self, keys: Sequence[int]) -> bool:
        """Notes a reduction, and returns whether one of its gradients may hold an earlier one."""
        found = False
        for key in keys:
            parameter, last = self._params[key].parameter(), self._last.pop(key, None)
            if parameter.grad is not None:
                memory, version = parameter.grad.untyped_storage(), _compat.version_of(parameter)
                found = found or (last is not None and last[0]() is memory and last[1] == version)
                self._last[key] = ref(memory), version
        return found

    def watch(self, keys: Sequence[int]) -> None:
        """Arranges to look at these gradients just before each backward adds to them."""
        if self._norms is None:
            self._norms = torch.zeros((2, len(self._params)), device=self._device)
        for key in set(keys) - self._hooked:
            hook = unserializable_hook(partial(_before_adding, ref(self), key))
            finalize(self, self._params[key].parameter().register_hook(hook).remove)
            self._hooked.add(key)

    def measure(self, keys: Sequence[int], results: Sequence[Tensor]) -> None:
        assert self._norms is not None
        for key, result in zip(keys, results, strict=True):
            self._norms[:, key] = _norm(result)
        self._measured.update(keys)

    def look_at(self, key: int) -> None:
        if (gradient := self._params[key].parameter().grad) is None:
            self._last.pop(key, None)
            self._measured.discard(key)
        elif key in self._measured and self._norms is not None:
            self._norms[1, key].clamp_(max=_norm(gradient))

    def share_left(self, key: int, term: Tensor) -> Tensor | None:
        """Returns the factor for a residual. ``term`` is all zeros on a rank that has joined."""
        if key not in self._measured or self._norms is None:
            return None
        reduced, least = self._norms[:, key]
        return (least / reduced).nan_to_num(0) * term.any()

    def end_step(self) -> None:
        self._last.clear()
        self._measured.clear()


def _before_adding(owner: "ref[RunningSums]", key: int, _: Tensor) -> None:
    if (running_sums := owner()) is not None:
        running_sums.look_at(key)


def _norm(tensor: Tensor) -> Tensor:
    """Returns the sum of magnitudes, which overflows and underflows later than that of squares."""
    return torch.linalg.vector_norm(tensor.detach(), 1, dtype=torch.float32)
