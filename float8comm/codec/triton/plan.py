"""Divides a layout into launches: one for each kind of segment, however many parts there are."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from float8comm.codec.layout import TYPES, Layout
from float8comm.codec.segment import ALIGNMENT, TILE, ceil_div, codes_in_byte
from float8comm.format import E2M1, E8M0, INT4, MICRO_GROUPS, largest_code

_WARP = 512  # elements: 16 for each thread, or 16 bytes of codes
_TILE = TILE  # four warps, which share NVFP4's fp32 scale
_WIDEST_TILE = 16384  # a row that is longer is read twice

_MANTISSA_AND_BIAS = {
    torch.float8_e4m3fn: (3, 7),
    torch.float8_e5m2: (2, 15),
    torch.float8_e4m3fnuz: (3, 8),
    torch.float8_e5m2fnuz: (2, 16),
    E8M0: (3, 7),
    E2M1: (1, 1),
}
_MICRO_GROUPS = np.array([MICRO_GROUPS.get(dtype, 0) for dtype in TYPES])


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Kind(NamedTuple):
    """What the kernel is compiled for."""

    type_id: int
    compressed: bool
    rotation: int
    stochastic: bool
    width: int
    wide: bool
    ragged: bool
    unit: int
    height: int
    tile: int

    @property
    def dtype(self) -> torch.dtype:
        return TYPES[self.type_id]

    @property
    def groups(self) -> int:
        return (
            1 << (self.height - 1).bit_length() if self.height else max(self.tile // self.width, 1)
        )

    @property
    def constants(self) -> dict[str, Any]:
        mantissa, bias = _MANTISSA_AND_BIAS.get(self.dtype, (0, 0))
        return {
            "EXACT_TYPE": "" if self.compressed else type_name(self.dtype),
            "MANTISSA": mantissa,
            "BIAS": bias,
            "TOP": largest_code(self.dtype) if self.compressed else 0.0,
            "PER_BYTE": codes_in_byte(self.dtype),
            "MICRO": {E8M0: "MXFP8", E2M1: "NVFP4"}.get(self.dtype, ""),
            "ROTATION": self.rotation,
            "STOCHASTIC": bool(self.stochastic),
            "GROUPS": self.groups,
            "WIDTH": self.width,
            "WIDE": bool(self.wide),
            "RAGGED": bool(self.ragged),
            "UNIT": self.unit,
            "HEIGHT": self.height,
        }

    def can_realign(self, values: torch.dtype, to_decode: bool) -> bool:
        """Returns whether misaligned values can still have wide accesses.

        Decoding shifts the message instead, so it needs a code for each value, in order.
        """
        has_simple_codes = self.rotation < 0 and self.dtype not in (INT4, *MICRO_GROUPS)
        is_direct = has_simple_codes and (self.compressed or self.dtype == values)
        return self.unit == ALIGNMENT and (is_direct or not to_decode)

    @property
    def warps(self) -> int:
        return min(max(self.groups * self.width, self.tile) // _WARP, 16)


class Launch(NamedTuple):
    kind: Kind
    entries: np.ndarray  # the kernel's table: a row for each segment, as `transcode` reads it
    tiles: int
    groups: int
    start_multiple: int  # divides where each segment starts in a row
    source_multiple: int  # likewise in a partitioned tensor, for every part


def launches(layout: Layout, encodes: bool) -> list[Launch]:
    """Plans the launches of a layout.

    It works on whole columns, since an all-to-all has a segment for every rank.
    """
    table = layout.table
    compressed, rotate = table["group"] > 0, table["rotate"] > 0
    group = np.where(compressed, table["group"], table["numel"])
    group = np.where(micro := _MICRO_GROUPS[table["type"]], micro, group)
    log_width = np.ceil(np.log2(group)).astype(np.int64)
    width = np.maximum(1 << log_width, 2)
    wide = ~compressed | (~rotate & (width > (_WIDEST_TILE if encodes else _TILE)))
    is_aligned = (table["row"] | group | table["extent"] | table["codes_at"]) % ALIGNMENT == 0
    columns = (
        table["type"],
        compressed,
        np.where(rotate, log_width, -1),
        table["stochastic"] * encodes,
        np.where(wide, _TILE, width),
        wide,
        table["row"] < table["numel"],
        np.where(is_aligned, ALIGNMENT, 1),
        table["height"],
        np.full(len(table), _tile(layout)),
    )
    kinds, which = np.unique(np.stack(columns, 1), axis=0, return_inverse=True)
    return [
        _launch(Kind(*kind), table[which.ravel() == index], group[which.ravel() == index])
        for index, kind in enumerate(kinds.tolist())
    ]


def _tile(layout: Layout) -> int:
    fitting = max(1 << (layout.numel - 1).bit_length(), _WARP)
    return min(fitting, _TILE) if layout.has_many_parts else _TILE


def _launch(kind: Kind, slots: np.ndarray, group: np.ndarray) -> Launch:
    rows = ceil_div(slots["numel"] // slots["row"], kind.height or 1)
    tiles = groups = rows * ceil_div(slots["row"], group)
    if not kind.height:
        tiles = groups * ceil_div(group, kind.width) if kind.wide else ceil_div(groups, kind.groups)
    row_bytes = slots["row_bytes"] // ceil_div(kind.unit, kind.constants["PER_BYTE"])
    # Sizes that count units let the compiler see that they are multiples of one.
    in_units = (slots["row"], group, slots["extent"], slots["codes_at"])
    columns = (
        *(tiles.cumsum() - tiles, slots["numel"], slots["key"]),
        *(size // kind.unit for size in in_units),
        *(slots["scales_at"], row_bytes, groups.cumsum() - groups, slots["offset"]),
        *(slots["start"], slots["source"]),
    )
    multiples = _power_of_two_in(slots["start"]), _power_of_two_in(slots["source"] | slots["numel"])
    return Launch(kind, np.stack(columns, 1), int(tiles.sum()), int(groups.sum()), *multiples)


def _power_of_two_in(sizes: np.ndarray) -> int:
    bits = int(np.bitwise_or.reduce(sizes)) | ALIGNMENT
    return bits & -bits


_captured: set["Tables"] = set()  # a CUDA graph keeps their addresses for good


class Tables:
    """Arrays that go to a device in one upload, without making the host wait."""

    def __init__(self, arrays: list[np.ndarray], device: torch.device) -> None:
        # Even lengths keep each one aligned, so that all share one compiled kernel.
        padded = [np.append(array, [0] * (array.size % 2)).astype(np.int64) for array in arrays]
        self._whole = torch.from_numpy(np.concatenate(padded))
        self._streams: set[int] = set()
        if device.type != "cpu":
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("run this call once, with these shapes, before capturing it")
            self._whole = self._whole.pin_memory().to(device, non_blocking=True)
            stream = torch.cuda.current_stream(device)
            self._uploaded = stream.record_event()
            self._streams.add(stream.cuda_stream)
        self.tensors: tuple[Tensor, ...] = self._whole.split([len(array) for array in padded])

    def use_on(self, current_stream: int) -> None:
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        elif current_stream not in self._streams:
            stream = torch.cuda.current_stream(self._whole.device)
            stream.wait_event(self._uploaded)
            self._whole.record_stream(stream)
            self._streams.add(current_stream)
