"""One tensor's codes and scales. Their sizes follow from its shape and format alone."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torchao.quantization import PerBlock, PerGroup, PerRow

from float8comm.format import E2M1, E8M0, INT4, MICRO_GROUPS, TokenFormat, WireFormat, narrows
from float8comm.hardware import wire_dtype

ALIGNMENT = 16  # bytes: the widest load a GPU thread makes
# MXFP8 and NVFP4 are coded in tiles of this many elements, which a segment takes for its groups.
# A segment of tokens has rows instead, and smaller groups: MXFP8's own, or NVFP4's outer ones.
TILE = 2048
SCALES_IN_TILE = TILE // MICRO_GROUPS[E2M1]
_TOKEN_OUTER_GROUPS = 64, 256  # the least keeps fp32 scales aligned, and the most suits any width

UNBOUNDED = 1 << 60  # a group that takes all of a tensor, however long

_Size = TypeVar("_Size", int, np.ndarray)


def ceil_div(a: _Size, b: _Size | int) -> _Size:
    return (a + b - 1) // b


def code_bytes_of(dtype: torch.dtype, count: _Size) -> _Size:
    return ceil_div(count, 2) if dtype in (INT4, E2M1) else count * dtype.itemsize


def scale_bytes_of(dtype: torch.dtype, numel: _Size, group: _Size, groups: _Size) -> _Size:
    """Returns the bytes of the scales. A short group has all of its own; a short tile does not."""
    if dtype not in MICRO_GROUPS:
        return (0 if dtype == torch.bfloat16 else 4) * groups
    padding = (groups * group - numel) * (group < TILE)
    return ceil_div(numel + padding, MICRO_GROUPS[dtype]) + (4 * groups if dtype == E2M1 else 0)


class Segment(NamedTuple):
    """One tensor's share of a message. No scale group crosses a row, or so a segment."""

    dtype: torch.dtype  # as it travels
    numel: int
    row: int
    group: int  # elements to a scale; 0 if uncompressed. Narrowed to bf16, they have no scale.
    rotate: bool = False
    stochastic: bool = False
    key: int = 0  # which tensor it is: selects its noise, and its entry in a table of limits
    offset: int = 0  # of a piece in the tensor, so that its noise is not every other piece's
    height: int = 0  # if not 0, the groups in this many rows share each scale, as a block
    # The format's group, where the tensor is too short for it. That changes no byte, but a GPU
    # takes its kernel from this, so that a short batch compiles none of its own.
    full_group: int = 0

    @staticmethod
    def uncompressed(numel: int, dtype: torch.dtype) -> "Segment":
        return Segment(dtype, numel, numel, 0)

    @staticmethod
    def compressed(
        numel: int, row: int, group: int, dtype: torch.dtype, rotate: bool = False
    ) -> "Segment":
        if dtype in MICRO_GROUPS or dtype == torch.bfloat16:
            return Segment(dtype, numel, numel, TILE if dtype in MICRO_GROUPS else ALIGNMENT)
        fitted = _fitted(group, row, rotate)
        full_group = group if row == numel and fitted < group else 0
        # Where groups tile the rows exactly, rows make no difference.
        row = row if numel and row % fitted else numel
        return Segment(dtype, numel, row, fitted, rotate, full_group=full_group)

    @staticmethod
    def blocked(numel: int, row: int, block: Sequence[int], dtype: torch.dtype) -> "Segment":
        """Returns the segment of one matrix in blocks, whose rows have ``row`` elements."""
        height, width = block
        if height == 1:
            return Segment.compressed(numel, row, width, dtype)
        return Segment(dtype, numel, row, min(width, row), height=height)

    @staticmethod
    @lru_cache(maxsize=256)
    def of_token(
        width: int, format: WireFormat, dtype: torch.dtype, device: torch.device
    ) -> "Segment":
        """Returns the segment for one row of activations, uncompressed if that is no larger."""
        code_type, is_stochastic = wire_dtype(format, device), format.rounding == "stochastic"
        group = _fitted(getattr(format.granularity, "group_size", width), width, format.rotate)
        if code_type == E8M0:
            group = MICRO_GROUPS[E8M0]
        elif code_type == E2M1:
            group = int(np.clip(1 << (width - 1).bit_length(), *_TOKEN_OUTER_GROUPS))
        # A rotated group is padded, which may cost more than the scales of smaller ones would.
        groups = [group >> halvings for halvings in range(4 if format.rotate else 1)]
        choices = [Segment.uncompressed(width, dtype)]
        choices += [
            Segment(code_type, width, width, g, format.rotate, is_stochastic) for g in groups if g
        ]
        return min(choices, key=lambda token: token.code_bytes + token.scale_bytes)

    @staticmethod
    def of(
        shape: Sequence[int],
        format: WireFormat | None,
        dtype: torch.dtype,
        device: torch.device,
        *,
        groups_cross_rows: bool = True,
        key: int = 0,
    ) -> "Segment":
        """Returns the segment for a tensor of this shape, dtype and device."""
        numel = math.prod(shape)
        if not narrows(format, dtype):
            return Segment.uncompressed(numel, dtype)
        if isinstance(format, TokenFormat) and (width := format.width_of(shape)):
            token = Segment.of_token(width, format, dtype, device)
            return token._replace(row=numel if numel % width else width).resized(numel)
        if isinstance(format.granularity, PerBlock):
            block, last = format.granularity.block_size, shape[-1] if shape else 1
            height = block[0] if numel > last else 1
            return Segment.blocked(numel, last, (height, block[1]), wire_dtype(format, device))
        row, group = numel, UNBOUNDED
        if isinstance(format.granularity, PerGroup):
            group = format.granularity.group_size
            if shape and not groups_cross_rows:
                row = shape[-1]
                if format.rotate and group > 64 and row % group == group // 2:
                    group //= 2  # whose scales cost less than padding the last group would
                group = _fitted(group, row, format.rotate)
        elif isinstance(format.granularity, PerRow) and len(shape) > 1:
            group = shape[-1]
        dtype = wire_dtype(format, device)
        segment = Segment.compressed(numel, row, group, dtype, format.rotate)
        return Segment(*segment[:5], format.rounding == "stochastic", key, 0, 0, segment.full_group)

    @property
    def on_wire(self) -> tuple[object, ...]:
        """The fields that decide its bytes, which ranks must agree on."""
        return self[:-1]

    @property
    def has_scales(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def saturates(self) -> bool:
        """Whether decoding turns a value beyond the dtype's range into its largest number."""
        return self.rotate or self.dtype == E8M0

    @property
    def scale_count(self) -> int:
        if not self.has_scales or not self.numel:
            return 0
        return ceil_div(self.numel // self.row, self.height or 1) * ceil_div(self.row, self.group)

    @property
    def scale_bytes(self) -> int:
        return scale_bytes_of(self.dtype, self.numel, self.group, self.scale_count)

    @property
    def row_bytes(self) -> int:
        """The bytes of one row's codes.

        Each group's codes start on a byte. A rotated group has all its codes, even if short.
        """
        if not self.group:
            return self.row * self.dtype.itemsize
        whole, rest = divmod(self.row, self.group)
        if self.rotate and rest:
            whole, rest = whole + 1, 0
        return whole * code_bytes_of(self.dtype, self.group) + code_bytes_of(self.dtype, rest)

    @property
    def code_bytes(self) -> int:
        return self.numel and self.numel // self.row * self.row_bytes

    @property
    def nbytes(self) -> int:
        return aligned(self.code_bytes) + aligned(self.scale_bytes)

    @property
    def split_multiple(self) -> int:
        """The segment can be cut at multiples of this without changing any scale."""
        if self.height:
            return self.height * self.row
        return self.row if self.row < self.numel else self.group or 1

    @property
    def share_multiple(self) -> int:
        """The multiple in which ranks take shares of the segment. A share starts its own tiles."""
        if not self.group:
            return ALIGNMENT
        return 128 if self.dtype in MICRO_GROUPS and self.group == TILE else self.split_multiple

    def resized(self, numel: int, start: int = 0) -> "Segment":
        """Returns a piece that starts at a multiple of ``split_multiple``."""
        if not self.group:
            return Segment.uncompressed(numel, self.dtype)
        if self.height:
            return self._replace(numel=numel)
        if self.dtype in MICRO_GROUPS:  # whose groups keep their size, however short the piece
            row = min(self.row, numel) if self.row % self.group else numel
            return self._replace(numel=numel, row=row)
        piece = Segment.compressed(numel, min(self.row, numel), self.group, self.dtype, self.rotate)
        full_group = self.full_group or piece.full_group
        offset = self.offset + start if self.stochastic else 0
        return Segment(*piece[:5], self.stochastic, self.key, offset, 0, full_group)

    def with_groups_up_to(self, limit: int) -> "Segment":
        return self._replace(group=min(self.group, limit), full_group=min(self.full_group, limit))

    def cut(self, limit: int) -> Iterator["Segment"]:
        """Pieces of at most ``limit`` elements, or of one ``split_multiple`` if that is more."""
        step = max(limit // self.split_multiple, 1) * self.split_multiple
        for start in range(0, self.numel, step):
            yield self.resized(min(step, self.numel - start), start)


def _fitted(group: int, row: int, rotate: bool) -> int:
    return max(min(group, 1 << (row - 1).bit_length() if rotate else row), 1)


def aligned(nbytes: _Size) -> _Size:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT
