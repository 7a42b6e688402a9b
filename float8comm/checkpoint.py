"""Takes scaling state and residuals through ``torch.distributed.checkpoint``."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from float8comm import module_formats
from float8comm.distributed.data_parallel import ddp, fsdp
from float8comm.distributed.data_parallel.gradients import check_is_wrapped
from float8comm.distributed.data_parallel.weight_deltas import DeltaAllGather
from float8comm.format import check_model
from float8comm.scaling.state import CompressionState

_VERSION = 2  # format 1 is the same, but has no residuals that lie beside a node's sums
# The checkpointer refuses a key that was not saved, so a world that may grow saves empty ones.
_RANK_KEYS = 256
_COUNTS = {"steps", "passes", "loss_scale"}


class CommState:
    """A checkpoint ``Stateful`` for what compression remembers, which the model's own state lacks.

    That is the scaling policies' histories, error feedback's residuals, and how far stochastic
    rounding has got. Save it between steps::

        dcp.save({"model": model.state_dict(), "comm": CommState(model)}, checkpoint_id=path)

    Args:
        model: already wrapped by ``fully_shard`` or DDP.

    Raises:
        ValueError: the model is under neither.
    """

    def __init__(self, model: nn.Module) -> None:
        check_model(model)
        self._model = model
        self._compressions()  # so that a wrong model raises here

    def _compressions(self) -> list[CompressionState]:
        """Looks them up each time, since a later ``quantize_`` replaces them."""
        check_is_wrapped(self._model, "CommState")
        return fsdp.compression_states(self._model) + ddp.compression_states(self._model)

    def step(self) -> None:
        """Ends a scaling step where no ``torch.optim.Optimizer`` does. Call it on every rank."""
        for updater in dict.fromkeys(c.updater for c in self._compressions() if c.updater):
            updater.step()

    def resync(self) -> None:
        """Frees the copies that ``weight_deltas`` keeps, so that the next gather is whole.

        No write to the weights needs it. Call it on every rank, to lend their memory to other work.
        """
        for group in fsdp.groups_under(self._model):
            if isinstance(comm := group.all_gather, DeltaAllGather):
                comm.free_copy()

    def set_loss_scale(self, scale: float) -> None:
        """Rescales gradient histories and residuals. Call it with the scale of each next step.

        Args:
            scale: the loss scaler's.

        Raises:
            ValueError: it is not positive and finite.
        """
        if not 0 < scale < math.inf:
            raise ValueError(f"the loss scale must be positive and finite, got {scale}")
        for compression in self._compressions():
            if compression.name != "weights":
                compression.set_loss_scale(float(scale))

    def state_dict(self) -> dict[str, Any]:
        """Returns the state.

        ``["scaling"][traffic][parameter]["saturated"]`` counts saturated elements so far.
        """
        state: dict[str, Any] = {"version": _VERSION, "world_size": dist.get_world_size()}
        residuals = []
        for compression, names in self._named_states():
            compression.end_pass()
            if compression.scales:
                compression.scales.restart_loaded()
            counts = {"steps": compression.steps, "passes": compression.passes}
            counts["loss_scale"] = compression.loss_scale  # type: ignore[assignment]
            # Under the first parameter's name, which no other pipeline stage has.
            state.setdefault("counts", {}).setdefault(compression.name, {})[names[0]] = counts
            for key, name in enumerate(names):
                if compression.scales and (own := compression.scales.state_of(key)):
                    scaling = state.setdefault("scaling", {}).setdefault(compression.name, {})
                    scaling[name] = {field: value.clone() for field, value in own.items()}
            if compression.feedback:
                residuals.append((compression.name, names[0], compression.feedback.saved(names)))
        if residuals:
            rank, world = dist.get_rank(), dist.get_world_size()
            state["residuals"] = {f"rank{r}": () for r in range(rank, _RANK_KEYS, world)}
            state["residuals"][f"rank{rank}"] = tuple(residuals)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what ``state_dict`` gave. On another mesh, residuals start from zero.

        Args:
            state: of this or any earlier release.

        Raises:
            ValueError: it is no such state, or is from a later release or another config.
        """
        for field in "version", "world_size":
            if not isinstance(state, dict) or type(state.get(field)) is not int:
                raise ValueError(
                    f"this {type(state).__name__} is not a CommState's state, since it has no "
                    f"{field!r}; pass what CommState.state_dict() returned"
                )
        if state["version"] not in range(1, _VERSION + 1):
            raise ValueError(
                f"this CommState was saved in format {state['version']}, and this float8comm "
                f"reads formats up to {_VERSION}; upgrade float8comm"
            )
        self._check_fits(state)
        residuals = self._own_residuals(state)
        for compression, names in self._named_states():
            compression.end_pass()
            counts = state["counts"][compression.name][names[0]]
            compression.steps, compression.passes = counts["steps"], counts["passes"]
            compression.loss_scale = counts["loss_scale"]
            if compression.scales:
                for key, name in enumerate(names):
                    for field, value in compression.scales.state_of(key).items():
                        value.copy_(state["scaling"][compression.name][name][field])
                compression.scales.start_step()
                compression.scales.loads.is_watching = False  # its weights may load before or after
            if compression.feedback:
                compression.feedback.load(residuals.get((compression.name, names[0]), ()), names)

    def _check_fits(self, state: dict[str, Any]) -> None:
        for compression, names in self._named_states():
            saved = state.get("scaling", {}).get(compression.name, {})
            counts = state.get("counts", {}).get(compression.name, {}).get(names[0])
            if counts is not None and (missing := _COUNTS - counts.keys()):
                raise ValueError(f"this is not a CommState's state: it has no {min(missing)!r}")
            for key, name in enumerate(names):
                own = compression.scales.state_of(key) if compression.scales else {}
                found = {field: value.shape for field, value in saved.get(name, {}).items()}
                if counts is None or any(found.get(f) != value.shape for f, value in own.items()):
                    raise ValueError(
                        f"the saved CommState does not fit {name}'s {compression.name} traffic; "
                        "load it with the config that saved it, or start without it"
                    )

    def _own_residuals(self, state: dict[str, Any]) -> dict[tuple[str, str], Any]:
        if not any(compression.feedback for compression in self._compressions()):
            return {}
        saved, key = state.get("residuals", {}), f"rank{dist.get_rank()}"
        if saved and key not in saved and state["world_size"] == dist.get_world_size():
            warnings.warn(
                f"error feedback's residuals start from zero on rank {dist.get_rank()}: this state "
                "was saved by another rank alone, as by Accelerate's register_for_checkpointing; "
                "save and load CommState with torch.distributed.checkpoint on every rank",
                stacklevel=3,
            )
            return {}
        own = saved.get(key) or ()
        found = {(name, first): saved for name, first, saved in own}
        fit = (
            c.feedback.fits(found.get((c.name, names[0]), ()), names, c.name == "shard")
            for c, names in self._named_states()
            if c.feedback
        )
        if state["world_size"] != dist.get_world_size() or not own or not all(fit):
            warnings.warn(
                f"error feedback's residuals start from zero: they belong to each of "
                f"{state['world_size']} ranks on the mesh that saved them, and this is rank "
                f"{dist.get_rank()} of {dist.get_world_size()} on another",
                stacklevel=3,
            )
            return {}
        return found

    def _named_states(self) -> Iterator[tuple[CompressionState, list[str]]]:
        paths = dict(module_formats.prefixes(self._model))
        for compression in self._compressions():
            if compression.scales or compression.feedback or compression.is_stochastic:
                owners = [param.owner for param in compression.params]
                if any(module not in paths for module, _ in owners):
                    raise ValueError("pass CommState the whole model, not one of its modules")
                yield compression, [paths[module] + name for module, name in owners]
