"""Divides a layout into launches: one for each kind of segment, however many parts there are."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from float8comm.codec.layout import TYPES, Layout
from float8comm.codec.microscaling import LARGEST_AMAX, LARGEST_ZERO, SMALLEST_OUTER
from float8comm.codec.segment import SCALES_IN_TILE, TILE, ceil_div, code_bytes_of
from float8comm.codec.triton.tiles import table_columns
from float8comm.format import E2M1, E8M0, HIGH_PRECISION_DTYPES, MICRO_GROUPS, largest_code

_RUN = 16  # elements that lie together in a thread
_SMALLEST_TILE = 1024  # a run for each of the 64 lanes of an AMD wavefront
_WIDEST_TILE = 16384  # a row that is longer is read twice

_MANTISSA_AND_BIAS = {
    torch.float8_e4m3fn: (3, 7),
    torch.float8_e5m2: (2, 15),
    torch.float8_e4m3fnuz: (3, 8),
    torch.float8_e5m2fnuz: (2, 16),
}
_FAMILIES = {E8M0: "MXFP8", E2M1: "NVFP4"}
_MICRO_GROUPS = np.array([MICRO_GROUPS.get(dtype, 0) for dtype in TYPES])


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Variant(NamedTuple):
    """All that the kernel is compiled for. Nothing here may follow from the size of a batch."""

    backend: str  # "cuda", "hip" or "interpreter"
    code_bits: int
    mantissa: int  # of its FP8 numbers
    bias: int  # 0 for an integer type
    top: float  # the largest code
    native: bool = False  # whether the hardware converts its FP8 numbers
    has_fp8: bool = False  # whether the GPU is of a generation that has FP8
    family: str = "scaled"  # or "MXFP8", "NVFP4" or "exact"
    has_rows: bool = False  # whether a row may end in a short group
    exact: str = ""  # the type of a segment with no scales
    saturates: bool = False  # whether that is bf16, in which no finite value may become Inf
    reads: str = ""  # "values", "message" or "terms"
    writes: str = ""  # "values", "sums", "message" or "maxima"
    value_type: str = ""  # whether the values are read or written
    sum_type: str = ""
    largest_value: float = 0.0
    rotation: int = -1  # log2 of the format's rotated group
    stochastic: bool = False
    groups: int = 0
    width: int = 0
    wide: bool = False  # whether a group spans tiles, so that an earlier launch finds its maximum
    height: int = 0  # if not 0, a tile is one block of this many rows
    span: int = 0  # no element lies so far from the start of its tile
    terms_at_once: int = 1
    # Constants of the formats. As globals, Triton would check them for a change at every launch.
    largest_amax: float = LARGEST_AMAX
    largest_zero: float = LARGEST_ZERO
    smallest_outer: float = SMALLEST_OUTER
    scales_in_tile: int = SCALES_IN_TILE

    @staticmethod
    def of_codes(dtype: torch.dtype, backend: str) -> "Variant":
        mantissa, bias = _MANTISSA_AND_BIAS.get(fp8_type(dtype), (0, 0))
        return Variant(backend, code_bytes_of(dtype, 8), mantissa, bias, largest_code(dtype))

    @property
    def warps(self) -> int:
        # Two runs for each of 32 threads spread the cost of finding a tile. A sum has enough to do.
        runs = 32 if self.reads == "terms" and self.backend != "hip" else 64
        return min(self.groups * self.width // (_RUN * runs), 16)

    @property
    def options(self) -> dict[str, Any]:
        # Given no limit, the assembler picks a low one and sums spill.
        return compiler_options(self.warps, 128 if self.reads == "terms" else None)


def compiler_options(warps: int, registers: int | None = None) -> dict[str, Any]:
    """Returns the options of a launch. Only NVIDIA's assembler takes a limit on registers."""
    # A fused multiply-add would round sums differently from the reference. Packing overflows.
    options = {"num_warps": warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    return options | {"maxnreg": registers} if registers and not torch.version.hip else options


def fp8_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the type that a segment's FP8 numbers have, if any. NVFP4's are its inner scales."""
    return torch.float8_e4m3fn if dtype in MICRO_GROUPS else dtype


class Kind(NamedTuple):
    """What the segments of one launch have in common."""

    type_id: int
    compressed: bool
    has_rows: bool
    rotation: int
    stochastic: bool
    width: int
    wide: bool
    height: int
    tile: int

    @property
    def dtype(self) -> torch.dtype:
        return TYPES[self.type_id]

    @property
    def groups(self) -> int:
        fewest = 1 << (self.height - 1).bit_length() if self.height else 1
        return max((_SMALLEST_TILE if self.height else self.tile) // self.width, fewest)

    def variant(self, backend: str) -> Variant:
        """Returns a variant with the fields that do not depend on the operation."""
        if self.dtype.itemsize == 1:
            variant = Variant.of_codes(self.dtype, backend)
            variant = variant._replace(family=_FAMILIES.get(self.dtype, "scaled"))
        else:
            variant = Variant(backend, 8 * self.dtype.itemsize, 0, 0, 0.0)
            name, saturates = type_name(self.dtype), bool(self.compressed)
            variant = variant._replace(family="exact", exact=name, saturates=saturates)
        return variant._replace(
            has_rows=bool(self.has_rows),
            rotation=self.rotation,
            stochastic=bool(self.stochastic),
            groups=self.groups,
            width=self.width,
            wide=bool(self.wide),
            height=self.height,
            span=1 << 30 if self.height else self.groups * self.width,
            # Rotation is bound by instructions, and the widest tile has no registers to spare.
            terms_at_once=2 if self.rotation >= 0 or self.width == _WIDEST_TILE else 4,
        )


class Launch(NamedTuple):
    kind: Kind
    entries: np.ndarray  # the kernel's table: a row for each segment
    tiles: int
    groups: int


def launches(layout: Layout, encodes: bool) -> list[Launch]:
    """Plans the launches of a layout.

    It works on whole columns, since an all-to-all has a segment for every rank.
    """
    table = layout.table
    compressed, rotate = table["group"] > 0, table["rotate"] > 0
    has_scales = table["type"] >= len(HIGH_PRECISION_DTYPES)
    group = np.where(has_scales, table["group"], TILE)
    micro = _MICRO_GROUPS[table["type"]] * (group == TILE)  # a segment of tokens keeps its groups
    group = np.where(micro, micro, group)
    full_group = np.where(micro, micro, np.maximum(group, table["full_group"]))
    log_width = np.ceil(np.log2(full_group)).astype(np.int64)
    width = np.maximum(1 << log_width, _RUN)
    wide = ~rotate & (width > (_WIDEST_TILE if encodes else TILE))
    has_short_rows = layout.has_fixed_rows and layout.numel <= _SMALLEST_TILE
    columns = (
        table["type"],
        compressed,
        has_scales & (micro == 0),
        np.where(rotate, log_width, -1),
        table["stochastic"] * encodes,
        np.where(wide, TILE, width),
        wide,
        table["height"],
        np.full(len(table), _SMALLEST_TILE if has_short_rows else TILE),
    )
    kinds, which = np.unique(np.stack(columns, 1), axis=0, return_inverse=True)
    return [
        _launch(Kind(*kind), table[which.ravel() == index], group[which.ravel() == index])
        for index, kind in enumerate(kinds.tolist())
    ]


def _launch(kind: Kind, slots: np.ndarray, group: np.ndarray) -> Launch:
    rows, per_row = slots["numel"] // slots["row"], ceil_div(slots["row"], group)
    tiles = groups = ceil_div(rows, kind.height or 1) * per_row
    if not kind.height:
        tiles = groups * ceil_div(group, kind.width) if kind.wide else ceil_div(groups, kind.groups)
    columns = {
        "first_tile": tiles.cumsum() - tiles,
        "group": group,
        "per_row": per_row,
        "shortfall": (per_row * group - slots["row"]) * (rows > 1),
        "shortfall_bytes": per_row * code_bytes_of(kind.dtype, group) - slots["row_bytes"],
        "first_maximum": groups.cumsum() - groups,
    }
    entries = [columns[name] if name in columns else slots[name] for name in table_columns()]
    return Launch(kind, np.stack(entries, 1), int(tiles.sum()), int(groups.sum()))


_captured: set["Tables"] = set()  # a CUDA graph keeps their addresses for good


class Tables:
    """Arrays that go to a device in one upload, without making the host wait."""

    def __init__(self, arrays: list[np.ndarray], device: torch.device) -> None:
        self._whole = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
        self._streams: set[int] = set()
        if device.type != "cpu":
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("run this call once, with these shapes, before capturing it")
            self._whole = self._whole.pin_memory().to(device, non_blocking=True)
            stream = torch.cuda.current_stream(device)
            self._uploaded = stream.record_event()
            self._streams.add(stream.cuda_stream)
        self.tensors: tuple[Tensor, ...] = self._whole.split([array.size for array in arrays])

    def use_on(self, current_stream: int) -> None:
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        elif current_stream not in self._streams:
            stream = torch.cuda.current_stream(self._whole.device)
            stream.wait_event(self._uploaded)
            self._whole.record_stream(stream)
            self._streams.add(current_stream)
