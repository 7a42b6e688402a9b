"""What every integration does around a trainer's steps, logs and checkpoints."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from float8comm.checkpoint import CommState
from float8comm.tracking import track


class StepTracker:
    """Counts the bytes of a trainer's steps, and keeps the ``CommState`` that links them."""

    def __init__(self) -> None:
        self.model: nn.Module | None = None
        self.state: CommState | None = None  # none if the config remembers nothing
        self._bytes = Counter[str]()

    def bind(self, model: nn.Module) -> None:
        """Takes the model as the trainer has wrapped it."""
        self.model, self.state = model, None
        if any(isinstance(m, FSDPModule | DistributedDataParallel) for m in model.modules()):
            state = CommState(model)
            self.state = state if "counts" in state.state_dict() else None

    @contextmanager
    def step(self, scaler: Any = None) -> Iterator[None]:
        if self.state is not None and scaler is not None and scaler.is_enabled():
            self.state.set_loss_scale(scaler.get_scale())
        with track() as traffic:
            yield
        self._bytes.update(
            sent=traffic.bytes_sent,
            uncompressed=traffic.bytes_uncompressed,
            between_nodes=traffic.bytes_between_nodes,
            between_nodes_uncompressed=traffic.bytes_between_nodes_uncompressed,
        )

    def take_logs(self) -> dict[str, float]:
        """Returns the entry for the steps since the last call, or none if they sent nothing.

        If any bytes left the node, it is the share of those, since they are the slow ones.
        """
        counts, self._bytes = self._bytes, Counter()
        sent, uncompressed = counts["between_nodes"], counts["between_nodes_uncompressed"]
        if not uncompressed:
            sent, uncompressed = counts["sent"], counts["uncompressed"]
        return {"float8comm/bytes_share": sent / uncompressed} if uncompressed else {}

    def save(self, folder: str) -> None:
        """Each rank writes its own residuals, which together would not fit on one."""
        if self.state is not None:
            dcp.save({"float8comm": self.state}, checkpoint_id=folder)

    def load(self, folder: str) -> None:
        if self.state is None:
            return
        files, path = fsspec.core.url_to_fs(folder)
        if files.exists(path):
            dcp.load({"float8comm": self.state}, checkpoint_id=folder)
        else:
            warnings.warn(
                f"{folder} does not exist, so scaling histories and residuals start afresh, and "
                "this run will differ a little from an unbroken one",
                stacklevel=2,
            )
