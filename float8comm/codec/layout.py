"""Where segments lie in a message and among the values: all that a kernel needs to know.

Making a layout is the slow part of a call, so plans keep theirs, and the rest are cached.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from float8comm.codec.segment import Segment, aligned, ceil_div, code_bytes_of, scale_bytes_of
from float8comm.format import HIGH_PRECISION_DTYPES, MICRO_GROUPS, WIRE_DTYPES

TYPES = (*HIGH_PRECISION_DTYPES, *WIRE_DTYPES, *MICRO_GROUPS)
TYPE_IDS = {dtype: index for index, dtype in enumerate(TYPES)}

SKIP = -1  # among a layout's rows: a part whose message is neither read nor written
_MOST_PADDING = 1.015


class Slot(NamedTuple):
    segment: Segment
    start: int  # first element, in a row of the values
    codes_at: int  # byte offsets
    scales_at: int
    # In a partitioned tensor, the piece that is cut into such segments: its start and its size.
    source: int = 0
    extent: int = 0


# A row of the table that the kernels read. Only a GPU's need the last column.
_COLUMNS = "type", *Segment._fields[1:-1], "row_bytes", *Slot._fields[1:], "full_group"
SLOT = np.dtype([(name, np.int64) for name in _COLUMNS])


class Layout:
    """The slots of a message, or of a tensor's separate codes and scales.

    Attributes:
        numel: elements in a row of the values.
        density: elements for each byte of a message.
        rows: for each message, its row of the values. ``None`` pairs them in order.
        partitioned_numel: if not 0, the values are one flat tensor of this size. Row ``r`` is then
            the ``r``-th run of each slot's piece, with zeros where the piece has run out.
        has_fixed_rows: whether parts are rows whose length no batch changes, so a tile may fit one.
    """

    has_fixed_rows = False

    def __init__(
        self,
        table: np.ndarray,
        numel: int,
        nbytes: int,
        rows: Sequence[int] | None = None,
        partitioned_numel: int = 0,
    ) -> None:
        self.table, self.numel, self.nbytes = table, numel, nbytes
        self.density = numel / nbytes if nbytes else 0.0
        self.rows, self.partitioned_numel = rows, partitioned_numel
        self.parts, self.last_row = (0, -1) if rows is None else (len(rows), max(rows))
        self.table_bytes = table.view(np.int64).reshape(-1, len(_COLUMNS))[:, :-1].tobytes()
        self.rows_array = np.array(rows or (), np.int64)
        self.rows_bytes = self.rows_array.tobytes()
        self.launches: dict[Any, Any] = {}  # the Triton kernels keep theirs here

    def __repr__(self) -> str:
        return f"Layout({self.slots}, rows={self.rows})"

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(map(_slot, self.table.tolist()))

    @cached_property
    def last_key(self) -> int:
        return int(self.table["key"].max(initial=-1))

    def over(self, rows: Sequence[int]) -> "Layout":
        """Returns the same messages, for these rows of the values."""
        return Layout(self.table, self.numel, self.nbytes, rows, self.partitioned_numel)

    @staticmethod
    def packed(segments: Iterable[Segment]) -> "Layout":
        """Lays out segments that follow one another, both in the message and among the values."""
        return _packed(tuple(segments))

    @staticmethod
    def partitioned(shares: Sequence[Segment], extents: Sequence[int], ranks: int) -> "Layout":
        """Lays out consecutive pieces of ``extents`` elements, each cut into ``ranks`` shares."""
        dense = Layout.packed(shares)
        table = dense.table.copy()
        table["extent"], table["source"] = extents, np.cumsum(extents) - extents
        return Layout(table, dense.numel, dense.nbytes, range(ranks), sum(extents))

    @staticmethod
    @lru_cache(maxsize=256)
    def unpacked(segment: Segment) -> "Layout":
        return Layout(_table([Slot(segment, 0, 0, 0)]), segment.numel, segment.numel)

    @staticmethod
    def of_row(segment: Segment, *, has_fixed_length: bool = False) -> "Layout":
        """Lays out many short messages, each one row's codes and scales, with almost no padding."""
        scales_at = ceil_div(segment.code_bytes, 4) * 4
        nbytes = scales_at + ceil_div(segment.scale_bytes, 4) * 4
        if aligned(nbytes) <= _MOST_PADDING * nbytes:  # a GPU stores aligned rows faster
            nbytes = aligned(nbytes)
        layout = Layout(_table([Slot(segment, 0, 0, scales_at)]), segment.numel, nbytes)
        layout.has_fixed_rows = has_fixed_length
        return layout

    @staticmethod
    def of_runs(
        like: Segment,
        dtype: torch.dtype,
        starts: np.ndarray,
        numels: np.ndarray,
        widths: np.ndarray,
        groups: np.ndarray,
        full_groups: np.ndarray,
        numel: int,
    ) -> tuple["Layout", np.ndarray]:
        """Lays out a segment for each run of the values, in the type and rounding of ``like``.

        A run whose group is 0 stays uncompressed, in ``dtype``. One whose width is not 0 has rows
        of that width, which no group crosses. Also returns the bytes of each.
        """
        is_coded, divisors = groups > 0, np.maximum(groups, 1)
        row = np.where(widths % divisors > 0, widths, numels)
        rows, per_row = numels // np.maximum(row, 1), ceil_div(row, divisors)
        whole, rest = (per_row, 0 * row) if like.rotate else np.divmod(row, divisors)
        row_bytes = whole * code_bytes_of(like.dtype, groups) + code_bytes_of(like.dtype, rest)
        row_bytes = np.where(is_coded, row_bytes, row * dtype.itemsize)
        code_bytes = rows * row_bytes
        scale_bytes = scale_bytes_of(like.dtype, numels, groups, rows * per_row) * is_coded
        sizes = aligned(code_bytes) + aligned(scale_bytes)
        table = np.zeros(len(numels), SLOT)
        table["type"] = np.where(is_coded, TYPE_IDS[like.dtype], TYPE_IDS[dtype])
        table["rotate"], table["stochastic"] = is_coded * like.rotate, is_coded * like.stochastic
        table["offset"], table["full_group"] = starts, is_coded * full_groups
        table["numel"], table["row"] = numels, row
        table["group"], table["row_bytes"], table["start"] = groups, row_bytes, starts
        table["codes_at"] = sizes.cumsum() - sizes
        table["scales_at"] = table["codes_at"] + aligned(code_bytes)
        return Layout(table[numels > 0], numel, int(sizes.sum())), sizes


@lru_cache(maxsize=256)
def _packed(segments: tuple[Segment, ...]) -> Layout:
    *starts, numel = accumulate((segment.numel for segment in segments), initial=0)
    *offsets, nbytes = accumulate((segment.nbytes for segment in segments), initial=0)
    slots = [
        Slot(segment, start, at, at + aligned(segment.code_bytes))
        for segment, start, at in zip(segments, starts, offsets, strict=True)
    ]
    return Layout(_table(slots), numel, nbytes)


def _table(slots: Sequence[Slot]) -> np.ndarray:
    rows = [
        (TYPE_IDS[segment.dtype], *segment[1:-1], segment.row_bytes, *offsets, segment.full_group)
        for segment, *offsets in slots
        if segment.numel
    ]
    return np.array(rows, SLOT)


def _slot(row: Sequence[Any]) -> Slot:
    fields: list[Any] = [TYPES[row[0]], *row[1:4], *map(bool, row[4:6]), *row[6:9], row[-1]]
    return Slot(Segment(*fields), *row[10:-1])
