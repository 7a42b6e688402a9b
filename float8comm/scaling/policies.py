"""Scaling policies, which choose a tensor's scale from past steps.

A policy turns one step's observations into ``limit``, the magnitude that maps to the largest code
in the next. Its state is a table with a row for each tensor. Nothing here reads from the device.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from float8comm import _compat
from float8comm.codec.rounding import AmaxState
from float8comm.format import HIGH_PRECISION_DTYPES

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


class LoadDetector:
    """Notices that something other than an optimiser has changed the weights, as a load does.

    ``torch.distributed.checkpoint`` loads in place. It runs no hook and, under FSDP2, moves no
    version counter, so only the values can tell. This keeps the largest magnitude in each shard.

    Args:
        parameters: by key, a function that returns each.
        device: where the results are wanted.
        sample: looks at only so many of each shard's first elements.
    """

    def __init__(
        self,
        parameters: Mapping[int, Callable[[], Tensor]],
        device: torch.device,
        sample: int | None,
    ) -> None:
        self._getters = {key: get for key, get in parameters.items() if _can_read(get())}
        self._keys = torch.tensor(list(self._getters), dtype=torch.int64, device=device)
        self._maxima, self._sample = torch.zeros(len(self._getters), device=device), sample
        self.is_watching = False  # until then, any weights count as those that were expected

    def start_watching(self) -> None:
        if not self.is_watching:
            self.is_watching = True
            self.accept()

    @_compat.outside_modes()
    def accept(self) -> None:
        """Takes the weights as they are now for those to expect."""
        if self.is_watching and self._getters:
            shards = [self._part_of(get()) for get in self._getters.values()]
            self._maxima.copy_(torch.stack(_compat.foreach_amax(shards)))
            self._maxima.nan_to_num_(-1.0)  # which equals itself

    def mark_changed(self, changed: Tensor) -> None:
        """Sets the flag of each key whose weight is not as expected, and accepts it."""
        expected = self._maxima.clone()
        self.accept()
        changed[self._keys] = self._maxima != expected

    def _part_of(self, parameter: Tensor) -> Tensor:
        shard = _compat.local_tensor(parameter)
        return shard.view(-1)[: self._sample] if self._sample and shard.is_contiguous() else shard


def _can_read(parameter: Tensor) -> bool:
    shard = _compat.local_tensor(parameter)
    is_plain = shard.dtype in HIGH_PRECISION_DTYPES and not _compat.has_own_dispatch(shard)
    return is_plain and shard.numel() > 0


class PolicyScales:
    """The scales of a list of tensors. Each has a policy, ranks that reduce it, and a size."""

    def __init__(
        self,
        policies: Sequence[Policy | None],
        ranks: Sequence[int],
        numels: Sequence[int],
        device: torch.device,
        loads: LoadDetector,
    ) -> None:
        self._policies, count = policies, len(policies)
        self._ranks = torch.tensor(ranks, dtype=torch.float32, device=device)
        self._summed_here = (torch.tensor(numels, device=device) / self._ranks).clamp(min=1)
        rows_of: dict[Policy, list[int]] = {}
        self._row_of: dict[int, int] = {}
        for index, policy in enumerate(policies):
            if policy:
                self._row_of[index] = len(rows := rows_of.setdefault(policy, []))
                rows.append(index)
        self._indices = {p: torch.tensor(rows, device=device) for p, rows in rows_of.items()}
        self._states = {p: p._initial(self._ranks[rows]) for p, rows in self._indices.items()}
        self._saturated = torch.zeros(count, dtype=torch.int64, device=device)
        self.terms = _no_limits(count, device)
        has_sums = any(isinstance(policy, AutoScaling) for policy in policies)
        self.sums = _no_limits(count, device) if has_sums else None
        self.loads = loads
        self._restarted = torch.zeros(count, dtype=torch.bool, device=device)  # in this step

    def observations(self, passes: int) -> Tensor:
        """Returns this rank's rows: maxima, saturated terms, share of saturated sums, and loads."""
        sums = torch.zeros_like(self._saturated) if self.sums is None else self.sums.saturated
        share = sums / (self._summed_here * max(passes, 1))
        return torch.stack([self.terms.amax, self.terms.saturated, share, self._restarted])

    def advance(self, step: int, observations: Tensor) -> None:
        """Ends a step, given every rank's observations."""
        amax, share = observations[:, 0].amax(0), observations[:, 2].mean(0)
        self._saturated += observations[:, 1].long().sum(0)
        self._restart(observations[:, 3].any(0))  # a load may leave some ranks' shards as they were
        for policy, rows in self._indices.items():
            policy._advance(self._states[policy], step, amax[rows], share[rows], self._ranks[rows])
        self.start_step()

    @_compat.outside_modes()
    def restart_loaded(self) -> None:
        """Starts afresh the scales of the tensors whose weights have been loaded."""
        if not self.loads.is_watching:
            return
        self.loads.mark_changed(is_loaded := torch.zeros_like(self._restarted))
        self._restarted |= is_loaded
        self.terms.amax.masked_fill_(is_loaded, 0)
        self._restart(is_loaded)
        self._set_limits()

    def _restart(self, chosen: Tensor) -> None:
        for policy, rows in self._indices.items():
            for name, initial in policy._initial(self._ranks[rows]).items():
                table = self._states[policy][name]
                is_chosen = chosen[rows].view(-1, *[1] * (table.ndim - 1))
                torch.where(is_chosen, initial, table, out=table)

    def rescale(self, factor: float | Tensor) -> None:
        for state in self._states.values():
            state["history"] = state["history"] * factor
        self.start_step()

    def start_step(self) -> None:
        for limits in filter(None, (self.terms, self.sums)):
            limits.amax.zero_()
            limits.saturated.zero_()
        self._restarted.zero_()
        self._set_limits()

    def _set_limits(self) -> None:
        for policy, rows in self._indices.items():
            limit = policy._limit(self._states[policy], self._ranks[rows])
            self.terms.limit[rows] = limit = limit.clamp(max=torch.finfo(torch.float32).max)
            if self.sums is not None and isinstance(policy, AutoScaling):
                self.sums.limit[rows] = limit

    def state_of(self, index: int) -> State:
        """Views of one tensor's state. Call ``start_step`` after writing to them."""
        if (policy := self._policies[index]) is None:
            return {}
        row = self._row_of[index]
        own = {name: table[row] for name, table in self._states[policy].items()}
        return own | {"saturated": self._saturated[index]}


def _no_limits(count: int, device: torch.device) -> AmaxState:
    dtypes = torch.float32, torch.float32, torch.int64
    return AmaxState(*(torch.zeros(count, dtype=dtype, device=device) for dtype in dtypes))
