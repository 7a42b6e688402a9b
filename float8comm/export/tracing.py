"""Finds the tiles of a function that rearranges a state dict, by running it on meta tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from float8comm.export.catalog import Placement, Tile
from float8comm.export.sharding import Box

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
        used = [self.origins.get(tensor, ()) for arg in args for tensor in _tensors_in(arg)]
        for tensor in _tensors_in(result):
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


def _tensors_in(value: object) -> list[Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, Tensor)]


def _tile_of_view(view: Tensor, name: str, base: Tensor) -> Tile | None:
    if view is base:
        return Tile.whole(name, base.shape)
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
