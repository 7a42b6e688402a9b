"""Notices that something other than an optimiser has changed the weights, as a load does.

``torch.distributed.checkpoint`` loads in place. It runs no hook and, under FSDP2, moves no version
counter, so only the values can tell. They are compared on the device, and the host does not wait.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from float8comm import _compat
from float8comm.format import HIGH_PRECISION_DTYPES


class LoadDetector:
    """Keeps the largest magnitude in this rank's shard of each parameter.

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
