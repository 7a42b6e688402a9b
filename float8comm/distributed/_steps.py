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

from float8comm.distributed._link import Link
from float8comm.distributed._work import launch
from float8comm.scaling.channel import Channel

_clocks: WeakValueDictionary[int, "_Clock"] = WeakValueDictionary()  # in order, on every rank
_numbers = count()


def follow_optimizer(channels: Sequence[Channel], groups: Sequence[dist.ProcessGroup]) -> None:
    """``groups`` together reach every rank that holds a part of the model."""
    channels = [channel for channel in channels if channel.scales or channel.is_stochastic]
    if channels:
        _watch_optimizers()
        _clocks[next(_numbers)] = clock = _Clock(channels, groups)
        for channel in channels:
            channel.clock = clock


class _Clock:
    def __init__(self, channels: Sequence[Channel], groups: Sequence[dist.ProcessGroup]) -> None:
        self._channels, self._groups = channels, groups

    def is_driven_by(self, stepped: set[int]) -> bool:
        owners = (member.owner for channel in self._channels for member in channel.members)
        return any(id(getattr(module, name, None)) in stepped for module, name in owners)

    def tick(self) -> None:
        own = {c: observed for c in self._channels if (observed := c.end_step()) is not None}
        if not own:
            return
        every = torch.cat(list(own.values()), 1)[None]
        for group in self._groups:
            every = _gathered(every, group)
        for channel, observed in zip(
            own, every.split([len(c.members) for c in own], 2), strict=True
        ):
            assert channel.scales is not None
            channel.scales.advance(channel.steps, observed)


def _gathered(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    every = own.expand(group.size(), *own.shape).clone()

    def gather(link: Link) -> None:
        link.run([link.gather(every.flatten(1).view(torch.uint8), 1.0)])

    launch("scaling maxima", group, gather, [], [every])
    return every.flatten(0, 1)


@cache
def _watch_optimizers() -> None:
    # The optimiser is made after the model and is never shown to it, so only this hook can tell.
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if clocks := list(_clocks.values()):
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for clock in clocks:
            if clock.is_driven_by(stepped):
                clock.tick()
