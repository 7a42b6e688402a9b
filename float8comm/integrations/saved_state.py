"""Keeps a ``CommState`` with a trainer's checkpoints, and in step with its loss scaler."""

import warnings
from typing import Any

import fsspec
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from float8comm.checkpoint import CommState


def comm_state_of(model: nn.Module) -> CommState | None:
    """Returns the model's state, or ``None`` if its config remembers nothing between steps."""
    if not any(isinstance(m, FSDPModule | DistributedDataParallel) for m in model.modules()):
        return None
    state = CommState(model)
    return state if "counts" in state.state_dict() else None


def save(state: CommState | None, folder: str) -> None:
    """Saves the state. Each rank writes its own residuals, which together would not fit on one."""
    if state is not None:
        dcp.save({"float8comm": state}, checkpoint_id=folder)


def load(state: CommState | None, folder: str) -> None:
    if state is None:
        return
    files, path = fsspec.core.url_to_fs(folder)
    if files.exists(path):
        dcp.load({"float8comm": state}, checkpoint_id=folder)
    else:
        warnings.warn(
            f"{folder} does not exist, so scaling histories and residuals start afresh, and this "
            "run will differ a little from an unbroken one",
            stacklevel=2,
        )


def follow_scaler(state: CommState | None, scaler: Any) -> None:
    if state is not None and scaler is not None and scaler.is_enabled():
        state.set_loss_scale(scaler.get_scale())
