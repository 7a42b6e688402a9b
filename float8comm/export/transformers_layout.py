"""Lays a transformers model out as its own checkpoints are, whatever wraps or shards it."""

import copy
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import PerBlock
from transformers import FineGrainedFP8Config

from float8comm._compat.transformers import as_saved, loaded, saved_dtypes, skeleton_of
from float8comm.export.adapters import Weight, weights_of
from float8comm.export.catalog import Placement, trace
from float8comm.export.gather import gather_sources
from float8comm.export.shards import SCALE_SUFFIX, Source, default_matrices
from float8comm.format import HIGH_PRECISION_DTYPES, WireFormat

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
_RULE = (
    "transformers loads FP8 only into nn.Linear layers, and into experts that are saved one by "
    "one, with sizes that are multiples of"
)
_SMALL_BLOCKS = (
    "this model's widths need blocks of {size}, which vLLM loads only on a GPU and with "
    "VLLM_DISABLED_KERNELS=MarlinFp8LinearKernel,HummingFp8LinearKernel; pass block_size={size} "
    "to accept that"
)


class TransformersLayout:
    """The names, shapes and types of a model's checkpoint, which follow from its config alone.

    ``outer`` is the model as the user holds it, and ``model`` the transformers model inside.
    """

    def __init__(
        self, outer: nn.Module, model: Any, dtype: torch.dtype, is_fp8: bool, block_size: int | None
    ) -> None:
        if block_size is not None and not (type(block_size) is int and block_size in _BLOCK_SIZES):
            raise ValueError(f"block_size={block_size!r} must be one of {_BLOCK_SIZES}")
        self._outer, self._model = outer, model
        self._skeleton = skeleton_of(model, dtype)
        self._dtypes = saved_dtypes(self._skeleton, dtype)
        state = self._skeleton.state_dict()
        self._known, self._state = set(state), {n: t for n, t in state.items() if n in self._dtypes}
        self.tied_in_config = set(self._skeleton.all_tied_weights_keys)
        self._as_saved = partial(as_saved, self._skeleton)
        self._weights()  # what is wrong with the model comes before what follows from that
        self._placements, self._origins = trace(self._as_saved, self._state)
        self._formats, self._quantization = dict[str, WireFormat](), None
        if is_fp8:
            choice = _Fp8Choice(self._skeleton, self._placements, self._origins)
            rounded, self._quantization = choice.choose(block_size)
            block = PerBlock(list(self._quantization.weight_block_size))
            self._formats = dict.fromkeys(rounded, WireFormat(torch.float8_e4m3fn, block))

    def config(self) -> Any:
        """Returns the config to save beside the tensors."""
        config, tied = copy.deepcopy(self._skeleton.config), self.tied_in_config
        config.quantization_config = self._quantization
        if tied and tied <= self._weights().keys():  # as after an adapter on the head
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return config

    def describe(self) -> tuple[list[Source], dict[str, Placement]]:
        """Returns the model's tensors as they are sharded now, and where each goes."""
        sources = {
            name: weight.source(self._formats.get(name))._replace(dtype=self._dtypes[name])
            for name, weight in self._weights().items()
        }
        wanted = {
            name: inputs for name, inputs in self._origins.items() if inputs <= sources.keys()
        }
        placements, converted = {}, dict[frozenset[str], dict[str, Source]]()
        for name, inputs in wanted.items():
            if name in self._placements:
                placements[name] = self._placements[name]
                continue
            if inputs not in converted:
                converted[inputs] = self._converted_whole([sources[key] for key in sorted(inputs)])
            source = converted[inputs][name]
            sources[source.name] = source
            placements[name] = Placement.whole(source.name, source.shape)
        used = dict.fromkeys(tile.source for found in placements.values() for tile in found.tiles)
        return [sources[name] for name in used], placements

    def _converted_whole(self, inputs: list[Source]) -> dict[str, Source]:
        """Describes what a conversion makes that is no tiling, such as one that permutes rows."""
        unread: dict[str, Tensor] = {}

        def read(name: str) -> Tensor:
            if name not in unread:
                unread.update(self._as_saved(dict(gather_sources(inputs, None))))
            return unread.pop(name)

        like = inputs[0]
        shapes = self._as_saved({source.name: self._state[source.name] for source in inputs})
        return {
            name: Source(
                f"saved {name}", tuple(t.shape), like.dtype, partial(read, name), like.device
            )
            for name, t in shapes.items()
        }

    def _weights(self) -> dict[str, Weight]:
        """Returns the model's tensors, less those that the loader ties to another."""
        self._outer.state_dict(keep_vars=True)  # makes FSDP2 put its shards back
        found, kind = {w.name: w for w in weights_of(self._model)}, type(self._skeleton).__name__
        for name, weight in found.items():
            if isinstance(weight.tensor, nn.Parameter) and name not in self._known:
                raise ValueError(f"the model has {name}, which a {kind} with its config would lack")
        for name, like in self._state.items():
            if name not in found:
                raise ValueError(f"the model lacks {name}; a pipeline's stage cannot be exported")
            tensor = found[name].tensor
            if like.is_floating_point() and tensor.dtype not in HIGH_PRECISION_DTYPES:
                raise TypeError(f"{name} is {tensor.dtype}, and not fp32, bf16 or fp16")
            if tensor.shape != like.shape:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, but the model's config gives it "
                    f"{tuple(like.shape)}"
                )
        repeated = {
            name
            for name, first in self._skeleton.all_tied_weights_keys.items()
            if {name, first} <= self._state.keys()
            and found[name].tensor is found[first].tensor
            and not (found[name].adapters or found[first].adapters)
        }
        return {name: found[name] for name in self._state if name not in repeated}


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_swapped(path: str, module: nn.Module) -> bool:
    """Returns whether the loader that keeps FP8 replaces a module, unless it is told not to."""
    is_grouped = isinstance(module, nn.Linear) and "GroupedLinear" in type(module).__name__
    return type(module) is nn.Linear or is_grouped or path.endswith(".experts")


class _Fp8Choice:
    """Finds which of a model's weights both of transformers' loaders would load right as FP8.

    ``origins`` gives the model's tensors that each of the checkpoint's is made from.
    """

    def __init__(
        self, skeleton: Any, placements: dict[str, Placement], origins: dict[str, frozenset[str]]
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

    def choose(self, block_size: int | None) -> tuple[set[str], FineGrainedFP8Config]:
        """Returns the names of the model's weights to round, and the config that loads them."""
        candidates = self.without(self.wanted, self.not_dequantized())
        sizes = [block_size] if block_size else _BLOCK_SIZES
        fitting = {size: self.without(candidates, self.cut_by(size)) for size in sizes}
        enough = _SHARE_TO_KEEP_A_SIZE * max(map(self.numel, fitting.values()))
        size = next(size for size in sizes if self.numel(fitting[size]) >= enough)
        # The loader would try to fuse experts that are modules.
        missed = {name for name in self.wanted if ".experts." in _module_of(name)}
        rounded = fitting[size]
        while wrong := self.not_kept(rounded, config := self.config(rounded, size, missed)):
            if not wrong & rounded and wrong <= missed:
                raise ValueError(f"transformers would not load {min(wrong)} from an FP8 checkpoint")
            rounded, missed = self.without(rounded, wrong), missed | (wrong - rounded)
        self.report(rounded, size if rounded else min(sizes))
        if block_size is None and size != _BLOCK_SIZES[0]:
            warnings.warn(_SMALL_BLOCKS.format(size=size), stacklevel=4)
        return rounded, config

    def report(self, rounded: set[str], size: int) -> None:
        kind = type(self._skeleton).__name__
        if not rounded:
            raise ValueError(f"no weight of this {kind} can be saved as FP8: {_RULE} {size}")
        if (share := self.numel(rounded) / self.numel(self.wanted)) < _SHARE_WITHOUT_WARNING:
            largest = max(sorted(self.wanted - rounded), key=lambda name: self.numel([name]))
            warnings.warn(
                f"{1 - share:.0%} of a {kind}'s large weights stay exact, such as {largest}: "
                f"{_RULE} {size}",
                stacklevel=5,
            )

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
        _, target = loaded(self._skeleton, FineGrainedFP8Config(dequantize=True))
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
        # An engine builds its own layers, so what is a router here may be a linear layer there.
        matrices = {n for n, t in self._state.items() if n.endswith(".weight") and t.dim() == 2}
        exact = swapped.union(map(_module_of, self.wanted | matrices)) - in_fp8
        names = {
            _ONE_EXPERT.sub("", _module_of(name)) if path.endswith(".experts") else _module_of(name)
            for name, sources in self._origins.items()
            if (path := _module_of(min(sources))) in exact
        }
        parents = swapped & {name[:at] for name in missed for at, c in enumerate(name) if c == "."}
        names |= {re.sub(r"\b\w|\.", r"[\g<0>]", path) + "$" for path in parents - in_fp8}
        return FineGrainedFP8Config(
            weight_block_size=(size, size), modules_to_not_convert=sorted(names)
        )

    def not_kept(self, rounded: set[str], config: FineGrainedFP8Config) -> set[str]:
        """Returns the tensors for which the loader that keeps FP8 has no right place."""
        state, target = loaded(self._skeleton, config)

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
