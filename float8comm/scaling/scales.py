"""The scales of a list of tensors under their policies. Nothing here reads from the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8comm import _compat
from float8comm.codec.rounding import AmaxState
from float8comm.scaling.loads import LoadDetector
from float8comm.scaling.policies import AutoScaling, Policy, State


class PolicyScales:
    def __init__(
        self,
        policies: Sequence[Policy | None],
        ranks: Sequence[int],
        numels: Sequence[int],
        device: torch.device,
        loads: LoadDetector,
    ) -> None:
        """Takes each tensor's policy, the ranks that reduce it, and its number of elements."""
        self._policies, count = policies, len(policies)
        self._ranks = torch.tensor(ranks, dtype=torch.float32, device=device)
        self._summed_here = (torch.tensor(numels, device=device) / self._ranks).clamp(min=1)
        self._rows: dict[Policy, list[int]] = {}
        self._row_of: dict[int, int] = {}
        for index, policy in enumerate(policies):
            if policy:
                self._row_of[index] = len(rows := self._rows.setdefault(policy, []))
                rows.append(index)
        self._indices = {p: torch.tensor(rows, device=device) for p, rows in self._rows.items()}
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
