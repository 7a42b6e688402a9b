"""Ends a step of the scaling policies whenever the model's optimiser steps."""

from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from float8comm.distributed.algorithms import gather_bytes
from float8comm.distributed.transport.launch import Call, launch
from float8comm.scaling.state import CompressionState

_updaters: WeakValueDictionary[int, "ScaleUpdater"] = (
    WeakValueDictionary()
)  # in order, on every rank
_numbers = count()


def follow_optimizer(
    compressions: Sequence[CompressionState], groups: Sequence[dist.ProcessGroup]
) -> None:
    """``groups`` together reach every rank that holds a part of the model."""
    compressions = [
        compression
        for compression in compressions
        if compression.scales or compression.is_stochastic
    ]
    if compressions:
        _watch_optimizers()
        _updaters[next(_numbers)] = updater = ScaleUpdater(compressions, groups)
        for compression in compressions:
            compression.updater = updater


class ScaleUpdater:
    def __init__(
        self, compressions: Sequence[CompressionState], groups: Sequence[dist.ProcessGroup]
    ) -> None:
        self._compressions, self._groups = compressions, groups

    def is_driven_by(self, stepped: set[int]) -> bool:
        owners = (param.owner for compression in self._compressions for param in compression.params)
        return any(id(getattr(module, name, None)) in stepped for module, name in owners)

    def step(self) -> None:
        own = {c: observed for c in self._compressions if (observed := c.end_step()) is not None}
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


@cache
def _watch_optimizers() -> None:
    # The optimiser is made after the model and is never shown to it, so only this hook can tell.
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if updaters := list(_updaters.values()):
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for updater in updaters:
            if updater.is_driven_by(stepped):
                updater.step()
