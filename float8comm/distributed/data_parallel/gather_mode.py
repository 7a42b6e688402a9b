"""Keeps a parameter group's gathered weights in the form that their user expects.

FSDP2 holds weights between uses: the root's after a forward, and any that it has prefetched. So
neither ``disabled()`` nor a late ``quantize_`` can simply wait for the next all-gather.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8comm import _compat, switch
from float8comm.scaling.state import Owner


class GatherMode:
    """Runs before each use of the group's weights."""

    def __init__(self, group: _compat.ParameterGroup) -> None:
        self._group = group
        self.is_exact = False
        self._hooks: dict[Owner, _compat.Hooks] = {}
        self._rounded_by_hooks: set[Owner] = set()  # unlike stored weights, which are FP8 anyway
        self.passes: Any = None  # the OpenForwards of weight deltas, which round nothing
        self.on_wait: Callable[[Tensor], None] | None = None  # given the all-gather's output, once

    @staticmethod
    def of(group: _compat.ParameterGroup) -> "GatherMode":
        if group.observer is None:
            group.observer = GatherMode(group)
        return group.observer

    def before_unshard(self) -> None:
        group = self._group
        if self.passes:
            self.passes.before_unshard()
        if switch.state.is_entered_in_backward and group.is_in_forward:
            raise RuntimeError(
                "disabled() cannot surround a sharded module inside a reentrant checkpoint; "
                "enter it outside the checkpoint, or pass use_reentrant=False"
            )
        if (is_exact := switch.was_off_in_forward()) == self.is_exact:
            return
        if self.passes and not self._rounded_by_hooks:
            self.is_exact = is_exact
            return
        if group.is_in_backward or torch.is_grad_enabled():
            self._refuse_to_strand_gradients("disabled() cannot begin or end")
        group.drop_gathered_weights()
        self.is_exact = is_exact
        spared = self._rounded_by_hooks if is_exact else ()
        group.set_all_gather_hooks({o: h for o, h in self._hooks.items() if o not in spared})

    def check_can_change(self, rounded_by_hooks: set[Owner]) -> None:
        self._refuse_to_strand_gradients("the config cannot change", rounded_by_hooks)

    def reset(self, hooks: dict[Owner, _compat.Hooks], rounded_by_hooks: set[Owner]) -> None:
        self._group.drop_gathered_weights()
        self._group.forget_gathered_forms()
        self._group.set_all_gather_hooks(hooks)
        self._hooks, self._rounded_by_hooks = hooks, rounded_by_hooks
        self.is_exact, self.passes, self.on_wait = False, None, None

    def _refuse_to_strand_gradients(self, what: str, others: set[Owner] | None = None) -> None:
        owners = self._rounded_by_hooks | (others or set())
        if owners and self._group.has_unreduced_gradients(owners):
            raise RuntimeError(
                f"with fp8_matmul, {what} while gradients wait to be reduced; first finish a "
                "backward that reduces them"
            )
