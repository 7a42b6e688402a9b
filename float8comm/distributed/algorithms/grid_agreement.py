"""How ranks come to one block size for a ``Float8CommTensor``'s collective.

A slice can leave one rank with smaller blocks than the others, and they cannot tell. So:

1. A new call gathers every rank's block size, and all refine theirs to one that they can share.
2. Once that has come out the same twice running, the call assumes it, and each message starts with
   its sender's true block size.
3. If those show that the assumption was wrong, every rank sees it, and all make the call again.
   From then on that call asks first, so that no more bytes are wasted.

Calls are told apart only by what all ranks have in common, so they all take the same path.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import hardware
from float8comm.codec.blocks import Blocks, grid_shape
from float8comm.distributed.algorithms.gather import gather_bytes
from float8comm.distributed.transport.launch import Call
from float8comm.distributed.transport.state import state_of
from float8comm.distributed.transport.store import agree_via_store

Extents = tuple[int, ...]

_CALLS_KEPT = 512


@dataclass
class _History:
    last: Extents | None = None
    is_assumed: bool = False
    was_wrong: bool = False


class WrongAssumption(Exception):
    """Raised on every rank, at the same step."""


def is_needed(blocks: Blocks) -> bool:
    return bool(blocks.block) and (blocks.block_size_may_differ or max(blocks.block) > 1)


class GridAgreement:
    """The block size that ranks share in one call.

    With a ``root``, its block size is the one that counts.
    """

    def __init__(
        self, call: Call, group: dist.ProcessGroup, key: Hashable, blocks: Blocks, root: int | None
    ) -> None:
        self._call, self._root = call, root
        self._own, self._device = blocks.extents(), blocks.qdata.device
        histories = state_of(group).grid_histories
        self._history = history = histories[key] = histories.pop(key, _History())
        if len(histories) > _CALLS_KEPT:
            del histories[next(iter(histories))]
        self.seen = {self._own}
        self.is_confirmed = True
        if call.size == 1 or dist.get_backend(group) == "fake":
            self.extents = self._own
        elif hardware.is_capturing(self._device):  # the host cannot read what a graph will send
            self.extents = self._decide(np.array(agree_via_store(group, "grid", self._own, list)))
        elif history.is_assumed and history.last is not None:
            self.extents, self.is_confirmed = history.last, False
        else:
            self.extents = self._read(self.gather_headers())
            history.is_assumed = history.last == self.extents and not history.was_wrong
            history.last = self.extents

    def fitted(self, blocks: Blocks) -> Blocks:
        """Returns the blocks on the shared grid.

        If they cannot be put on it, their scales will not be used.
        """
        refined = blocks.refined_to(self.extents)
        if refined.extents() == self.extents:
            return refined
        scale = blocks.scale.new_ones(grid_shape(blocks.qdata.shape, self.extents))
        return blocks._replace(scale=scale, block=self.extents)

    def header(self) -> Tensor:
        """Returns this rank's header.

        It is a multiple of 16 bytes, which keeps what follows aligned.
        """
        sizes = [*self._own, *[0] * (len(self._own) % 2)]
        return torch.tensor(sizes, dtype=torch.int64, device=self._device).view(torch.uint8)

    def gather_headers(self) -> Tensor:
        headers = self.header().repeat(self._call.size, 1)
        gather_bytes(self._call, headers)
        return headers

    def confirm(self, headers: Tensor) -> None:
        """Checks the assumed block size against the headers.

        ``headers`` has a row for each rank, or only the root's.
        """
        assumed, self.extents, self.is_confirmed = self.extents, self._read(headers), True
        if self.extents != assumed:
            self._history.is_assumed, self._history.was_wrong = False, True
            raise WrongAssumption

    def _read(self, headers: Tensor) -> Extents:
        table = np.ascontiguousarray(headers.cpu().numpy()).view(np.int64)
        return self._decide(table[:, : len(self._own)])

    def _decide(self, table: np.ndarray) -> Extents:
        if (table != self._own).any():
            self.seen |= set(map(tuple, table.tolist()))
        if self._root is not None and len(table) > 1:
            return tuple(table[self._root].tolist())
        return tuple(np.gcd.reduce(table).tolist())
