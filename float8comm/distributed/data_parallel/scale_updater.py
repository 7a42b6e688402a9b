"""Ends a step of the scaling policies whenever the model's optimiser steps."""

from collections.abc import Sequence
from itertools import count
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from float8comm import _compat, switch
from float8comm.distributed.algorithms import gather_bytes
from float8comm.distributed.transport.launch import Call, launch
from float8comm.scaling.state import CompressionState

_updaters: "WeakValueDictionary[int, ScaleUpdater]" = WeakValueDictionary()  # alike on every rank
_numbers = count()
_wrapped: WeakSet[Optimizer] = WeakSet()  # those inside an optimiser that is stepping


def follow_optimizer(
    compressions: Sequence[CompressionState], groups: Sequence[dist.ProcessGroup]
) -> None:
    """Ends these states' step whenever the model's optimiser steps.

    ``groups`` together reach every rank that holds a part of the model.
    """
    if compressions := [c for c in compressions if c.follows_steps]:
        updater = ScaleUpdater(compressions, groups)
        for compression in compressions:
            compression.updater = updater


class ScaleUpdater:
    def __init__(
        self, compressions: Sequence[CompressionState], groups: Sequence[dist.ProcessGroup]
    ) -> None:
        # Each of them holds this. A cycle would keep the optimiser hooks until the next collection.
        self._compressions, self._groups = [*map(ref, compressions)], groups
        self._hooks = _watch_optimizers()
        _updaters[next(_numbers)] = self

    @property
    def _live(self) -> list[CompressionState]:
        return [compression for weak in self._compressions if (compression := weak())]

    def is_driven_by(self, stepped: set[int]) -> bool:
        owners = (param.owner for compression in self._live for param in compression.params)
        return any(id(getattr(module, name, None)) in stepped for module, name in owners)

    def before_step(self) -> None:
        for compression in self._live:
            compression.before_step()

    @_compat.outside_modes()
    def step(self) -> None:
        for compression in self._live:
            if compression.scales:
                compression.scales.loads.accept()
        if switch.state.is_off:
            return
        own = {c: observed for c in self._live if (observed := c.end_step()) is not None}
        if not own:
            return
        every = torch.cat(list(own.values()), 1)[None]
        for group in self._groups:
            every = _gathered(every, group)
        for compression, observed in zip(
            own, every.split([len(c.params) for c in own], 2), strict=True
        ):
            assert compression.scales is not None
            compression.scales.advance(compression.steps, observed)


def _gathered(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    every = own.expand(group.size(), *own.shape).clone()

    def gather(call: Call) -> None:
        gather_bytes(call, every.flatten(1).view(torch.uint8))

    launch("scaling maxima", group, gather, [], [every])
    return every.flatten(0, 1)


@_compat.while_held
def _watch_optimizers() -> list[_compat.Undo]:
    """Hooks every optimiser, since one is made after its model and is never shown to it."""
    before = register_optimizer_step_pre_hook(_before_step)
    return [before.remove, register_optimizer_step_post_hook(_after_step).remove]


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    _wrapped.update(_inner_optimizers(optimizer))
    if not _compat.is_in_backward():  # where each parameter may have an optimiser
        for updater in _driven_by(optimizer):
            updater.before_step()


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    _wrapped.difference_update(_inner_optimizers(optimizer))
    for updater in _driven_by(optimizer):
        updater.step()


def _driven_by(optimizer: Optimizer) -> list[ScaleUpdater]:
    # Only the outermost counts: ZeRO's inner optimiser has other parameters on each rank.
    if optimizer in _wrapped:
        return []
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return [updater for updater in _updaters.values() if updater.is_driven_by(stepped)]


def _inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    return [inner for inner in vars(optimizer).values() if isinstance(inner, Optimizer)]
