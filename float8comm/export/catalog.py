"""Which part of which of a model's tensors goes where in the exported ones.

A checkpoint may split a model's tensor, as into one for each expert, or join several. Tiles say how
as data, so that each rank can place its own shard without gathering the rest.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from float8comm import _compat
from float8comm.codec.segment import ceil_div
from float8comm.export.shards import SCALE_SUFFIX, Box, Source


class Tile(NamedTuple):
    """A box of a source, and where it lies in an exported tensor."""

    source: str
    box: Box
    dims: tuple[int, ...]  # the source's dimension for each exported one; others have length 1
    at: tuple[int, ...]

    def target_of(self, part: Box) -> Box:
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

    @staticmethod
    def whole(source: str, shape: tuple[int, ...]) -> "Placement":
        tile = Tile(source, Box.whole(shape), tuple(range(len(shape))), (0,) * len(shape))
        return Placement(shape, (tile,))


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

    def check_range(self) -> None:
        """Raises if the cast would make a finite value infinite. bf16 has the range of fp32."""
        if self.dtype == self.values.dtype or not self.dtype.is_floating_point:
            return
        if torch.finfo(self.values.dtype).max > 2 * torch.finfo(self.dtype).max:
            largest = self.values.nan_to_num(0, 0, 0).abs_().amax()
            if largest.to(self.dtype).isinf():
                raise ValueError(
                    f"{self.name} has a value of size {largest:g}, which {self.dtype} cannot hold; "
                    "pass a dtype with a wider range"
                )


def is_filled(shape: Sequence[int], boxes: Sequence[Box]) -> bool:
    """Returns whether the boxes lie within a tensor, and leave none of it out."""
    if list(boxes) == [Box.whole(shape)]:
        return True
    if sum(math.prod(box.shape) for box in boxes) < math.prod(shape):
        return False
    # The boxes' edges cut the tensor into a grid, which has no more cells than it has elements.
    slices, edges = [box.slices for box in boxes], [{0, length} for length in shape]
    for own in slices:
        for found, length, side in zip(edges, shape, own, strict=True):
            if not 0 <= side.start < side.stop <= length:
                return False
            found |= {side.start, side.stop}
    cells = [{edge: index for index, edge in enumerate(sorted(found))} for found in edges]
    grid = np.zeros([len(found) - 1 for found in edges], bool)
    for own in slices:
        grid[tuple(slice(c[s.start], c[s.stop]) for c, s in zip(cells, own, strict=True))] = True
    return bool(grid.all())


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
            if (original := first.setdefault(output.tiles, output.name)) != output.name:
                self.same_as[output.name] = original
                continue
            for tile in output.tiles:
                self._uses[tile.source].append((output, tile))

    def pieces(self, source: str, box: Box, values: Tensor) -> Iterator[Piece]:
        """Cuts up the ``values`` that lie at ``box`` in a source."""
        for output, tile in self._uses[source]:
            if (part := tile.box.overlap(box)) is not None:
                found = tile.arranged(values[part.within(box).slices])
                yield Piece(output.name, tile.target_of(part), output.dtype, found)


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


Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def trace(
    convert: Convert, state: Mapping[str, Tensor]
) -> tuple[dict[str, Placement], dict[str, frozenset[str]]]:
    """Returns the placement of each result that is made of boxes, and every result's sources."""
    inputs = {name: torch.empty(value.shape, device="meta") for name, value in state.items()}
    with _Recorder(inputs) as recorder:
        results = convert(dict(inputs))
    placements = {}
    for name, result in results.items():
        if tiles := recorder.tiles_of(result):
            placements[name] = Placement(tuple(result.shape), tuple(tiles))
    return placements, {name: recorder.origins[result] for name, result in results.items()}


class _Recorder(TorchFunctionMode):
    """Keeps views as views, whose strides then tell their boxes, and notes concatenations."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self.origins = {tensor: frozenset([name]) for name, tensor in inputs.items()}
        self._inputs, self._joins = inputs, dict[Tensor, tuple[list[Tensor], int]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        result = func(*args, **(kwargs or {}))
        used = [self.origins.get(tensor, ()) for tensor in _compat.tensors_in(args)]
        for tensor in _compat.tensors_in(result):
            self.origins.setdefault(tensor, frozenset().union(*used))
        if func is torch.cat:
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            self._joins[result] = list(args[0]), dim
        return result

    def tiles_of(self, tensor: Tensor) -> list[Tile] | None:
        if tensor not in self._joins:
            name = min(self.origins[tensor])
            return (tile := _tile_of_view(tensor, name, self._inputs[name])) and [tile]
        (parts, dim), tiles, offset = self._joins[tensor], [], 0
        for part in parts:
            if (found := self.tiles_of(part)) is None:
                return None
            for tile in found:
                at = list(tile.at)
                at[dim] += offset
                tiles.append(tile._replace(at=tuple(at)))
            offset += part.size(dim)
        return tiles


def _tile_of_view(view: Tensor, name: str, base: Tensor) -> Tile | None:
    if view is base:
        return Placement.whole(name, tuple(base.shape)).tiles[0]
    if view.untyped_storage() is not base.untyped_storage():
        return None
    strides, offset = base.stride(), int(view.storage_offset())
    starts = [offset // stride % n for stride, n in zip(strides, base.shape, strict=True)]
    shape, dims = [1] * base.ndim, list[int]()
    for length, stride in zip(view.shape, view.stride(), strict=True):
        fitting = (
            dim
            for dim in range(base.ndim)
            if dim not in dims and strides[dim] == stride and starts[dim] + length <= base.size(dim)
        )
        if (dim := next(fitting, None)) is None:
            return None
        shape[dim] = length
        dims.append(dim)
    return Tile(name, Box(tuple(starts), tuple(shape)), tuple(dims), (0,) * view.ndim)
