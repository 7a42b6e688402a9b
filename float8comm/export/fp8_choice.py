"""Chooses the block size of a transformers checkpoint, and the weights that can be FP8 in it.

transformers has two loaders. One dequantizes, and takes a block's size from the shapes. The other
keeps FP8, in layers that it swaps in. A weight is rounded only if both would load it right.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import FineGrainedFP8Config

from float8comm._compat import transformers_loading
from float8comm.export.catalog import Placement
from float8comm.export.sources import SCALE_SUFFIX, default_matrices

_BLOCK_SIZES = 128, 64, 32  # Triton multiplies FP8 only in runs of at least 32
# The fastest kernels need blocks of 128, so a larger size is worth a few exact weights.
_SHARE_TO_KEEP_A_SIZE = 0.95
_SHARE_WITHOUT_WARNING = 0.9
# Inference engines join these siblings into one layer, which must have one precision.
_JOINED_LAYERS = re.compile(
    r"(?P<qkv>[qkv]_proj|query|key|value)|(?P<mlp>(gate|up)_proj|w[13])"
    r"|(?P<latent>q_a_proj|kv_a_proj_with_mqa)|(?P<inner>in_proj_(qkv|z))|(?P<gates>in_proj_[ab])"
)
_ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")


def choose_fp8(
    skeleton: Any, placements: Mapping[str, Placement], origins: Mapping[str, frozenset[str]]
) -> tuple[set[str], FineGrainedFP8Config]:
    """Returns the names of the model's weights to round, and the config that loads them.

    ``origins`` gives the model's tensors that each of the checkpoint's is made from.
    """
    choice = _Choice(skeleton, placements, origins)
    candidates = choice.without(choice.wanted, choice.not_dequantized())
    fitting = {size: choice.without(candidates, choice.cut_by(size)) for size in _BLOCK_SIZES}
    enough = _SHARE_TO_KEEP_A_SIZE * max(map(choice.numel, fitting.values()))
    size = next(size for size in _BLOCK_SIZES if choice.numel(fitting[size]) >= enough)
    rounded, missed = fitting[size], choice.in_lists_of_experts()
    while wrong := choice.not_kept(rounded, config := choice.config(rounded, size, missed)):
        if not wrong & rounded and wrong <= missed:
            raise ValueError(f"transformers would not load {min(wrong)} from an FP8 checkpoint")
        rounded, missed = choice.without(rounded, wrong), missed | (wrong - rounded)
    _report(choice, rounded, type(skeleton).__name__)
    return rounded, config


def _report(choice: "_Choice", rounded: set[str], model: str) -> None:
    rule = (
        "transformers loads FP8 only into nn.Linear layers, and into experts that are saved one by "
        f"one, with sizes that are multiples of {_BLOCK_SIZES[-1]}"
    )
    if not rounded:
        raise ValueError(f"no weight of this {model} can be saved as FP8: {rule}")
    if (share := choice.numel(rounded) / choice.numel(choice.wanted)) < _SHARE_WITHOUT_WARNING:
        largest = max(sorted(choice.wanted - rounded), key=lambda name: choice.numel([name]))
        warnings.warn(
            f"{1 - share:.0%} of a {model}'s large weights stay exact, such as {largest}: {rule}",
            stacklevel=5,
        )


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_swapped(path: str, module: nn.Module) -> bool:
    """Returns whether the loader that keeps FP8 replaces a module, unless it is told not to."""
    is_grouped = isinstance(module, nn.Linear) and "GroupedLinear" in type(module).__name__
    return type(module) is nn.Linear or is_grouped or path.endswith(".experts")


class _Choice:
    """The reasons for which one model's weights may have to stay exact."""

    def __init__(
        self,
        skeleton: Any,
        placements: Mapping[str, Placement],
        origins: Mapping[str, frozenset[str]],
    ) -> None:
        self._skeleton, self._placements, self._origins = skeleton, placements, origins
        self._state, self._modules = skeleton.state_dict(), dict(skeleton.named_modules())
        paths = {module: path for path, module in self._modules.items()}
        self.wanted = {f"{paths[module]}.{name}" for module, name in default_matrices(skeleton)}
        families = defaultdict[object, set[str]](set)
        for name in self.wanted:
            parent, _, layer = _module_of(name).rpartition(".")
            joined = _JOINED_LAYERS.fullmatch(layer)
            families[parent, joined.lastgroup if joined else layer].add(name)
        self._alike = [*families.values(), *set(origins.values())]

    def numel(self, names: Iterable[str]) -> int:
        return sum(self._state[name].numel() for name in names)

    def without(self, names: set[str], exact: set[str]) -> set[str]:
        """Removes the exact weights, and those that must have the same precision as one."""
        names = names - exact
        while mixed := [group for group in self._alike if group & names and not group <= names]:
            names = names.difference(*mixed)
        return names

    def not_dequantized(self) -> set[str]:
        """Returns the weights whose scales the dequantizing loader would not apply."""
        _, target = transformers_loading.loaded(
            self._skeleton, FineGrainedFP8Config(dequantize=True)
        )
        tied = self._skeleton.all_tied_weights_keys
        wrong = {*tied, *tied.values()}
        for name, sources in self._origins.items():
            if (found := target(name)) is None:
                raise ValueError(f"transformers would not load {min(sources)} from {name}")
            is_matrix = name in self._placements and len(self._placements[name].shape) == 2
            if not (is_matrix and name.endswith("weight") and target(name + SCALE_SUFFIX) == found):
                wrong |= sources
        modules = {name: self._modules[_module_of(name)] for name in self.wanted}
        return wrong | {
            name
            for name, module in modules.items()
            if not _is_swapped(_module_of(name), module) or getattr(module, "has_bias", False)
        }

    def in_lists_of_experts(self) -> set[str]:
        """Returns the weights of experts that are modules, which the loader would try to fuse."""
        return {name for name in self.wanted if ".experts." in _module_of(name)}

    def cut_by(self, size: int) -> set[str]:
        """Returns the weights whose tiles do not consist of whole blocks of this size."""
        return {
            tile.source
            for placement in self._placements.values()
            for tile in placement.tiles
            if math.gcd(*tile.box.starts[-2:], *tile.box.shape[-2:], *tile.at) % size
        }

    def config(self, rounded: set[str], size: int, missed: set[str]) -> FineGrainedFP8Config:
        """Lists the exact layers by their names in the checkpoint, as inference engines need.

        The loader renames those, and can miss a layer. The layers of ``missed`` are therefore also
        listed by their own names, as patterns that no renaming matches.
        """
        in_fp8 = set(map(_module_of, rounded))
        swapped = {path for path, module in self._modules.items() if _is_swapped(path, module)}
        exact = swapped.union(map(_module_of, self.wanted)) - in_fp8
        names = {
            _ONE_EXPERT.sub("", _module_of(name)) if path.endswith(".experts") else _module_of(name)
            for name, sources in self._origins.items()
            if (path := _module_of(min(sources))) in exact
        }
        holders = swapped & {name[:at] for name in missed for at, c in enumerate(name) if c == "."}
        names |= {re.sub(r"\b\w|\.", r"[\g<0>]", path) + "$" for path in holders - in_fp8}
        return FineGrainedFP8Config(
            weight_block_size=(size, size), modules_to_not_convert=sorted(names)
        )

    def not_kept(self, rounded: set[str], config: FineGrainedFP8Config) -> set[str]:
        """Returns the tensors for which the loader that keeps FP8 has no right place."""
        state, target = transformers_loading.loaded(self._skeleton, config)

        def fits(name: str) -> bool:
            if name not in state or state[name].shape != self._state[name].shape:
                return False
            return (state[name].dtype == torch.float8_e4m3fn) == (name in rounded)

        wrong = {name for name in self._state if not fits(name)}
        for name, sources in self._origins.items():
            if (
                sources <= rounded
                and target(name + SCALE_SUFFIX) != f"{target(name)}{SCALE_SUFFIX}"
            ):
                wrong |= sources
        return wrong
