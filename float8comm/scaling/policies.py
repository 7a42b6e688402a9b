"""Rules that choose a tensor's scale from past steps.

A policy turns one step's observations into ``limit``, the magnitude that maps to the largest code
in the next. Its state is a table with a row for each tensor.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

State = dict[str, Tensor]

_WIDEST_RANGE = 32  # powers of two, in e5m2


@dataclass(frozen=True, kw_only=True)
class DelayedScaling:
    """One scale for each tensor, from the maxima of past optimiser steps, as in Transformer Engine.

    The first step scales by its own values. Later, finite values beyond the scale saturate.

    Args:
        history_len: how many steps' maxima are kept.
        margin: leaves room for values ``2**margin`` times the maximum.
        algo: ``"max"`` of the history, or its ``"most_recent"`` entry.

    Raises:
        ValueError: an option is out of range.
    """

    history_len: int = 1024
    margin: int = 0
    algo: str = "max"

    def __post_init__(self) -> None:
        _check_integer("history_len", self.history_len, 1)
        _check_integer("margin", self.margin, 0)
        if self.margin > _WIDEST_RANGE:
            raise ValueError(
                f"margin={self.margin} would round every value to zero; it is an exponent of two, "
                "such as 1"
            )
        if self.algo not in ("max", "most_recent"):
            raise ValueError(f"unknown algo {self.algo!r}; use 'max' or 'most_recent'")

    def _initial(self, ranks: Tensor) -> State:
        return {"history": ranks.new_zeros((len(ranks), self.history_len))}

    def _advance(self, state: State, step: int, amax: Tensor, share: Tensor, ranks: Tensor) -> None:
        history = state["history"]
        longer = torch.cat([amax[:, None], history[:, :-1]], 1)
        state["history"] = torch.where(amax[:, None] > 0, longer, history)

    def _limit(self, state: State, ranks: Tensor) -> Tensor:
        history = state["history"]
        return (history.amax(1) if self.algo == "max" else history[:, 0]) * 2.0**self.margin


@dataclass(frozen=True, kw_only=True)
class AutoScaling:
    """MS-AMP's recipe for gradients: the terms and their sum share one scale on all ranks.

    The scale is that of the last step's maximum, times a ``pre_scale`` for each tensor that makes
    room for the sum. It starts at ``1 / sqrt(ranks)`` and stays between ``1 / ranks`` and 1.

    Args:
        interval: ``pre_scale`` changes every this many optimiser steps.
        ratio: it halves if more than this share of the summed elements saturated.
        window: otherwise it grows by ``2**(1 / window)``.

    Raises:
        ValueError: an option is out of range.
    """

    interval: int = 10
    ratio: float = 1e-3
    window: int = 100

    def __post_init__(self) -> None:
        _check_integer("interval", self.interval, 1)
        _check_integer("window", self.window, 1)
        if not isinstance(self.ratio, int | float) or not 0 <= self.ratio <= 1:
            raise ValueError(f"ratio={self.ratio!r} must be between 0 and 1, such as 1e-3")

    def _initial(self, ranks: Tensor) -> State:
        return {"history": ranks.new_zeros((len(ranks), 1)), "pre_scale": ranks.rsqrt()}

    def _advance(self, state: State, step: int, amax: Tensor, share: Tensor, ranks: Tensor) -> None:
        state["history"] = torch.where(amax[:, None] > 0, amax[:, None], state["history"])
        if step % self.interval == 0:
            change = torch.where(share > self.ratio, 0.5, 2 ** (1 / self.window))
            state["pre_scale"] = (state["pre_scale"] * change).clamp(max=1).maximum(1 / ranks)

    def _limit(self, state: State, ranks: Tensor) -> Tensor:
        return state["history"][:, 0] / state["pre_scale"]


Policy = DelayedScaling | AutoScaling


def _check_integer(name: str, value: object, lowest: int) -> None:
    if type(value) is not int or value < lowest:
        raise ValueError(f"{name}={value!r} must be an integer of at least {lowest}")
