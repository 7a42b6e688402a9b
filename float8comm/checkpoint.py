"""Takes scaling state and residuals through ``torch.distributed.checkpoint``."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import marks
from float8comm.distributed import _ddp, _fsdp_setup
from float8comm.scaling.channel import Channel

_VERSION = 1
# The checkpointer refuses a key that was not saved, so a world that may grow saves empty ones.
_RANK_KEYS = 256


class CommState:
    """A checkpoint ``Stateful`` for what compression remembers, which the model's own state lacks.

    That is the scaling policies' histories, error feedback's residuals, and how far stochastic
    rounding has got. Save it between steps::

        dcp.save({"model": model.state_dict(), "comm": CommState(model)}, checkpoint_id=path)

    Args:
        model: already wrapped by ``fully_shard`` or DDP.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        self._model = model
        self._channels = _channels_of(model)

    def set_loss_scale(self, scale: float) -> None:
        """Rescales gradient histories and residuals. Call it with the scale of each next step."""
        if not 0 < scale < math.inf:
            raise ValueError(f"the loss scale must be positive and finite, got {scale}")
        for channel in self._channels:
            if channel.name != "weights":
                channel.set_loss_scale(float(scale))

    def state_dict(self) -> dict[str, Any]:
        """``["scaling"][traffic][parameter]["saturated"]`` counts saturated elements so far."""
        state: dict[str, Any] = {"version": _VERSION, "world_size": dist.get_world_size()}
        residuals = []
        for channel, names in self._named_channels():
            channel.end_pass()
            counts = {"steps": channel.steps, "passes": channel.passes}
            counts["loss_scale"] = channel.loss_scale  # type: ignore[assignment]
            # Under the first parameter's name, which no other pipeline stage has.
            state.setdefault("counts", {}).setdefault(channel.name, {})[names[0]] = counts
            for key, name in enumerate(names):
                if channel.scales and (own := channel.scales.state_of(key)):
                    scaling = state.setdefault("scaling", {}).setdefault(channel.name, {})
                    scaling[name] = {field: value.clone() for field, value in own.items()}
            if channel.feedback:
                residuals.append((channel.name, names[0], channel.feedback.saved(names)))
        if residuals:
            rank, world = dist.get_rank(), dist.get_world_size()
            state["residuals"] = {f"rank{r}": () for r in range(rank, _RANK_KEYS, world)}
            state["residuals"][f"rank{rank}"] = tuple(residuals)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _VERSION:
            raise ValueError(
                f"this CommState was saved in format {state.get('version')!r}, and this float8comm "
                f"reads format {_VERSION}; upgrade float8comm"
            )
        self._check_fits(state)
        residuals = self._own_residuals(state)
        for channel, names in self._named_channels():
            channel.end_pass()
            counts = state["counts"][channel.name][names[0]]
            channel.steps, channel.passes = counts["steps"], counts["passes"]
            channel.loss_scale = counts["loss_scale"]
            if channel.scales:
                for key, name in enumerate(names):
                    for field, value in channel.scales.state_of(key).items():
                        value.copy_(state["scaling"][channel.name][name][field])
                channel.scales.start_step()
            if channel.feedback:
                channel.feedback.load(residuals.get((channel.name, names[0]), ()), names)

    def _check_fits(self, state: dict[str, Any]) -> None:
        for channel, names in self._named_channels():
            saved = state.get("scaling", {}).get(channel.name, {})
            for key, name in enumerate(names):
                own = channel.scales.state_of(key) if channel.scales else {}
                is_counted = key or name in state.get("counts", {}).get(channel.name, {})
                found = {field: value.shape for field, value in saved.get(name, {}).items()}
                if not is_counted or any(found.get(f) != value.shape for f, value in own.items()):
                    raise ValueError(
                        f"the saved CommState does not fit {name}'s {channel.name} traffic; "
                        "load it with the config that saved it, or start without it"
                    )

    def _own_residuals(self, state: dict[str, Any]) -> dict[tuple[str, str], Any]:
        if not any(channel.feedback for channel in self._channels):
            return {}
        own = state.get("residuals", {}).get(f"rank{dist.get_rank()}")
        if state["world_size"] != dist.get_world_size() or not own:
            warnings.warn(
                f"error feedback's residuals start from zero: they belong to each of "
                f"{state['world_size']} ranks, and this is rank {dist.get_rank()} of "
                f"{dist.get_world_size()}",
                stacklevel=3,
            )
            return {}
        return {(name, first): saved for name, first, saved in own}

    def _named_channels(self) -> Iterator[tuple[Channel, list[str]]]:
        paths = dict(marks.prefixes(self._model))
        for channel in self._channels:
            if channel.scales or channel.feedback or channel.is_stochastic:
                owners = [member.owner for member in channel.members]
                if any(module not in paths for module, _ in owners):
                    raise ValueError("pass CommState the whole model, not one of its modules")
                yield channel, [paths[module] + name for module, name in owners]


def _channels_of(model: nn.Module) -> list[Channel]:
    replicas = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if not replicas and not _fsdp_setup.groups_under(model):
        raise ValueError(
            f"this {type(model).__name__} is not data parallel; "
            "pass CommState the model after fully_shard or DistributedDataParallel"
        )
    # Before the first forward, as when resuming, the marks have not been acted on yet.
    for mark in marks.marks_under(model):
        _fsdp_setup.take_up(mark)
    for ddp in replicas:
        _ddp.take_up(ddp)
    return _fsdp_setup.channels_of(model) + [c for ddp in replicas for c in _ddp.channels_of(ddp)]
