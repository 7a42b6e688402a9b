"""Shares the segments of an all-reduce evenly among the ranks."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from float8comm import _compat
from float8comm.codec.layout import ALIGNMENT, Layout, Segment, ceil_div


def dealable(segment: Segment, ranks: int, limit: int) -> Iterator[Segment]:
    """Cuts a segment into pieces of about ``limit`` elements that need little padding."""
    round_of_grains = segment.split_multiple * ranks
    even = segment.numel // round_of_grains * round_of_grains
    yield from segment.resized(even).cut(max(limit // round_of_grains, 1) * round_of_grains)
    if even < segment.numel:
        # Fewer grains than ranks are left. Pad short ones; deal a long one, such as a row, alone.
        rest = segment.resized(segment.numel - even, even)
        yield from (
            rest.cut(1) if segment.split_multiple > max(2 * ALIGNMENT * ranks, 128) else [rest]
        )


def _share(segment: Segment, ranks: int) -> Segment:
    if segment.numel <= segment.split_multiple:
        return segment.resized(ceil_div(segment.numel, ranks))
    grains = ceil_div(segment.numel, segment.split_multiple * ranks)
    return segment.resized(min(grains * segment.split_multiple, segment.numel))


class Dealt:
    """``values`` as one part for each rank, which holds an equal share of every segment."""

    def __init__(self, values: Tensor, segments: Sequence[Segment], ranks: int) -> None:
        self.layout = Layout.packed([_share(segment, ranks) for segment in segments])
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        if len(segments) == 1 and self.layout.numel * ranks == values.numel():
            self.parts = values.view(ranks, -1)
            return
        self.parts = values.new_empty((ranks, self.layout.numel))
        pieces = values.split([segment.numel for segment in segments])
        for piece, slot in zip(pieces, self.layout.slots, strict=True):
            share = slot.segment.numel
            shares = self.parts.narrow(1, slot.start, share)
            full, rest = divmod(piece.numel(), share)
            self._originals.append(piece[: full * share].view(full, share))
            self._copies.append(shares[:full])
            if full < ranks:
                shares[full:].zero_()
                self._originals.append(piece[full * share :])
                self._copies.append(shares[full, :rest])
        _compat.foreach_copy(self._copies, self._originals)

    def write_back(self) -> None:
        _compat.foreach_copy(self._originals, self._copies)
