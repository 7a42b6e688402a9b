"""Divides a layout into launches: one for each kind of segment, however many parts there are."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8comm.codec.layout import ALIGNMENT, Layout, Slot, ceil_div
from float8comm.format import INT4, largest_code

_TILE = 2048  # elements: 16 for each thread of 4 warps, or 16 bytes of codes
_WIDEST_TILE = 16384  # a row that is longer is read twice

_MANTISSA_AND_BIAS = {
    torch.float8_e4m3fn: (3, 7),
    torch.float8_e5m2: (2, 15),
    torch.float8_e4m3fnuz: (3, 8),
    torch.float8_e5m2fnuz: (2, 16),
}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Kind(NamedTuple):
    """What the kernel is compiled for."""

    dtype: torch.dtype
    compressed: bool
    rotation: int
    stochastic: bool
    width: int
    wide: bool
    ragged: bool
    unit: int

    @staticmethod
    def of(slot: Slot, encodes: bool) -> "Kind":
        segment = slot.segment
        group = segment.group or segment.numel
        width = max(1 << (group - 1).bit_length(), 2)
        wide = not segment.rotate and width > (_WIDEST_TILE if encodes else _TILE)
        wide = wide or not segment.group
        aligned = all(n % ALIGNMENT == 0 for n in (segment.row, group, slot.start, slot.codes_at))
        return Kind(
            segment.dtype,
            compressed=segment.group > 0,
            rotation=group.bit_length() - 1 if segment.rotate else -1,
            stochastic=segment.stochastic and encodes,
            width=_TILE if wide else width,
            wide=wide,
            ragged=segment.row < segment.numel,
            unit=ALIGNMENT if aligned else 1,
        )

    @property
    def groups(self) -> int:
        return max(_TILE // self.width, 1)

    @property
    def constants(self) -> dict[str, Any]:
        mantissa, bias = _MANTISSA_AND_BIAS.get(self.dtype, (0, 0))
        return {
            "PLAIN": "" if self.compressed else type_name(self.dtype),
            "MANTISSA": mantissa,
            "BIAS": bias,
            "TOP": largest_code(self.dtype) if self.compressed else 0.0,
            "PER_BYTE": 2 if self.dtype == INT4 else 1,
            "ROTATION": self.rotation,
            "STOCHASTIC": self.stochastic,
            "GROUPS": self.groups,
            "WIDTH": self.width,
            "WIDE": self.wide,
            "RAGGED": self.ragged,
            "UNIT": self.unit,
            "num_warps": min(max(self.width // 512, 4), 16),
        }


class Entry(NamedTuple):
    """A row of the kernel's table. Sizes marked ``u`` count the kind's units."""

    first_tile: int
    numel: int
    key: int
    row: int  # u
    group: int  # u
    start: int  # u
    codes_at: int  # u
    scales_at: int
    row_bytes: int  # u, or half of that for int4
    first_group: int
    offset: int


class Launch(NamedTuple):
    kind: Kind
    constants: dict[str, Any]
    entries: tuple[Entry, ...]
    tiles: int
    groups: int


@lru_cache(maxsize=1024)
def launches(layout: Layout, encodes: bool) -> list[Launch]:
    by_kind: dict[Kind, list[Slot]] = {}
    for slot in layout.slots:
        by_kind.setdefault(Kind.of(slot, encodes), []).append(slot)
    return [_launch(kind, slots) for kind, slots in by_kind.items()]


def _launch(kind: Kind, slots: list[Slot]) -> Launch:
    entries, tiles, groups = [], 0, 0
    for segment, start, codes_at, scales_at in slots:
        group, count = segment.group or segment.numel, segment.scale_count or 1
        in_units = (n // kind.unit for n in (segment.row, group, start, codes_at))
        row_bytes = segment.row_bytes // ceil_div(kind.unit, kind.constants["PER_BYTE"])
        fields = tiles, segment.numel, segment.key, *in_units, scales_at, row_bytes, groups
        entries.append(Entry._make((*fields, segment.offset)))
        tiles += count * ceil_div(group, kind.width) if kind.wide else ceil_div(count, kind.groups)
        groups += count
    return Launch(kind, kind.constants, tuple(entries), tiles, groups)


class _Table:
    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self.uploaded: Any = None  # an event
        self.streams: set[Any] = set()


_captured: set[_Table] = set()  # a CUDA graph keeps their addresses for good


@lru_cache(maxsize=1024)
def _table_for(entries: tuple[Entry, ...], device: torch.device) -> _Table:
    return _Table()


def table_on(device: torch.device, entries: tuple[Entry, ...]) -> Tensor:
    """The table, ready for the current stream, without making the host wait."""
    if device.type == "cpu":
        return torch.tensor(entries)
    table = _table_for(entries, device)
    if torch.cuda.is_current_stream_capturing():
        if table.tensor is None:
            raise RuntimeError("run this call once, with these shapes, before capturing it")
        _captured.add(table)
        return table.tensor
    stream = torch.cuda.current_stream(device)
    if table.tensor is None:
        table.tensor = (
            torch.tensor(entries, device="cpu").pin_memory().to(device, non_blocking=True)
        )
        table.uploaded = stream.record_event()
    elif stream not in table.streams:
        stream.wait_event(table.uploaded)
        table.tensor.record_stream(stream)
    table.streams.add(stream)
    return table.tensor
