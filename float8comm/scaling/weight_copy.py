"""The weights as last gathered, and what every rank can know has not changed since."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from float8comm import _compat
from float8comm.codec.segment import Segment


class Changes:
    """Of a group's parameters. It goes only by what the same program shows on every rank."""

    def __init__(self) -> None:
        self._versions: list[int] = []
        self.moving: tuple[bool, ...] = ()  # all but those that have stayed frozen and unwritten

    def restart(self, parameters: Sequence[Tensor]) -> None:
        self._versions = [*map(_compat.version_of, parameters)]
        self.moving = tuple([parameter.requires_grad for parameter in parameters])

    def look(self, parameters: Sequence[Tensor]) -> bool:
        """Returns whether any was written in a way that autograd counts. Some writes are not."""
        before, self._versions = self._versions, [*map(_compat.version_of, parameters)]
        if not all(self.moving):
            facts = zip(self.moving, parameters, before, self._versions, strict=True)
            self.moving = tuple(
                [was or p.requires_grad or old != new for was, p, old, new in facts]
            )
        return before != self._versions


class WeightCopy:
    """This rank's share of its node's copy: a row for each rank on its rails."""

    def __init__(self) -> None:
        self.rows: Tensor | None = None
        self.geometry: object = None  # that the rows were laid out for
        self._finite_for: tuple[bool, ...] | None = None

    def reset(self, geometry: object, like: Tensor, count: int) -> Tensor:
        """Before an exact gather."""
        if self.rows is None or geometry is not self.geometry:
            with _compat.plain_modes():
                self.rows, self.geometry = like.new_zeros((count, like.size(1))), geometry
        self._finite_for = None
        return self.rows

    def make_finite(self, segments: Sequence[Segment], sent: tuple[bool, ...]) -> None:
        """An exact gather copies a NaN too, and no difference could take it out again."""
        if self.rows is not None and sent != self._finite_for:
            self._finite_for = sent
            added_to = [flag and bool(s.group) for s, flag in zip(segments, sent, strict=True)]
            for span in _spans(segments, added_to):
                self.rows[:, span].nan_to_num_(0, 0, 0)

    def check_unchanged(
        self, segments: Sequence[Segment], sent: tuple[bool, ...], own: Tensor, row: int
    ) -> None:
        """Of the frozen weights in this rank's shard. The host does not wait for the answer."""
        assert self.rows is not None
        bits = torch.int16 if own.itemsize == 2 else torch.int32
        now, then = own.view(bits), self.rows[row].view(bits)
        spans = _spans(segments, [not flag for flag in sent])
        _compat.assert_on_device(
            torch.stack([now[span].eq(then[span]).all() for span in spans]).all(),
            "a frozen weight was changed behind autograd's back, and weight_deltas gathers frozen "
            "weights only once; call CommState(model).resync() after such a write",
        )


def _spans(segments: Sequence[Segment], chosen: Sequence[bool]) -> list[slice]:
    spans, start = [], 0
    for is_chosen, run in groupby(zip(chosen, segments, strict=True), key=lambda pair: pair[0]):
        span = slice(start, start := start + sum(segment.numel for _, segment in run))
        spans += [span] * is_chosen
    return spans
