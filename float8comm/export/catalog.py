"""Which part of which of a model's tensors goes where in the exported ones.

A checkpoint may split a model's tensor, as into one for each expert, or join several. Tiles say how
as data, so that each rank can place its own shard without gathering the rest.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from float8comm.codec.segment import ceil_div
from float8comm.export.sharding import Box
from float8comm.export.sources import SCALE_SUFFIX, Source


class Tile(NamedTuple):
    """A box of a source, and its place in an exported tensor."""

    source: str
    box: Box
    dims: tuple[int, ...]  # the source's dimension for each exported one; others have length 1
    at: tuple[int, ...]

    @staticmethod
    def whole(source: str, shape: Sequence[int]) -> "Tile":
        return Tile(source, Box.whole(shape), tuple(range(len(shape))), (0,) * len(shape))

    def place_of(self, part: Box) -> Box:
        """Returns where a part of its box lies in the exported tensor."""
        starts, shape = part.within(self.box)
        moved = tuple(at + starts[dim] for at, dim in zip(self.at, self.dims, strict=True))
        return Box(moved, tuple(shape[dim] for dim in self.dims))

    def arranged(self, values: Tensor) -> Tensor:
        """Returns a view of a part of its box, with the exported tensor's dimensions."""
        dropped = [dim for dim in range(values.ndim) if dim not in self.dims]
        return values.permute([*dropped, *self.dims])[(0,) * len(dropped)]

    def of_scales(self, block: Sequence[int]) -> "Tile":
        at = tuple(start // block[dim] for start, dim in zip(self.at, self.dims, strict=True))
        return Tile(self.source + SCALE_SUFFIX, self.box.in_blocks(block), self.dims, at)


class Placement(NamedTuple):
    """An exported tensor's shape, and the tiles that fill it."""

    shape: tuple[int, ...]
    tiles: tuple[Tile, ...]


class Output(NamedTuple):
    """An exported tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    tiles: tuple[Tile, ...]


class Piece(NamedTuple):
    """The part of an exported tensor that one shard holds."""

    name: str
    box: Box
    dtype: torch.dtype  # to which the values have yet to be cast
    values: Tensor


class Catalog:
    """The exported tensors, in ``groups`` of an exact one alone, or of a weight and its scales."""

    def __init__(self, sources: Iterable[Source], placements: Mapping[str, Placement]) -> None:
        named = {source.name: source for source in sources}
        self.groups = [
            _outputs(name, shape, tiles, named[tiles[0].source])
            for name, (shape, tiles) in placements.items()
        ]
        # An output that equals an earlier one, as tied weights do, gets no pieces of its own.
        self.same_as = dict[str, str]()
        self._uses, first = defaultdict[str, list[tuple[Output, Tile]]](list), dict[object, str]()
        for output in (output for group in self.groups for output in group):
            if (twin := first.setdefault(output.tiles, output.name)) != output.name:
                self.same_as[output.name] = twin
                continue
            for tile in output.tiles:
                self._uses[tile.source].append((output, tile))

    def pieces(self, source: str, box: Box, values: Tensor) -> Iterator[Piece]:
        """Cuts up the ``values`` that lie at ``box`` in a source."""
        for output, tile in self._uses[source]:
            if (part := tile.box.overlap(box)) is not None:
                found = tile.arranged(values[part.within(box).slices])
                yield Piece(output.name, tile.place_of(part), output.dtype, found)


def _outputs(
    name: str, shape: tuple[int, ...], tiles: tuple[Tile, ...], like: Source
) -> tuple[Output, ...]:
    if like.format is None:
        return (Output(name, shape, like.dtype, tiles),)
    block = like.block
    grid = tuple(ceil_div(n, block[dim]) for n, dim in zip(shape, tiles[0].dims, strict=True))
    scale_tiles = tuple(tile.of_scales(block) for tile in tiles)
    return (
        Output(name, shape, like.code_dtype, tiles),
        Output(name + SCALE_SUFFIX, grid, torch.float32, scale_tiles),
    )
