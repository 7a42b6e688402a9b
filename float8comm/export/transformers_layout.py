"""Lays a transformers model out as its own checkpoints are, whatever wraps or shards it."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import PerBlock

from float8comm._compat import transformers_loading
from float8comm.export.adapters import Weight, weights_of
from float8comm.export.catalog import Placement, Tile
from float8comm.export.fp8_choice import choose_fp8
from float8comm.export.gather import gather_sources
from float8comm.export.sources import Source
from float8comm.export.tracing import trace
from float8comm.format import HIGH_PRECISION_DTYPES, WireFormat


class TransformersLayout:
    """The names, shapes and types of a model's checkpoint, which follow from its config alone.

    ``outer`` is the model as the user holds it, and ``model`` the transformers model inside.
    """

    def __init__(self, outer: nn.Module, model: Any, dtype: torch.dtype, is_fp8: bool) -> None:
        self._outer, self._model = outer, model
        self._skeleton = transformers_loading.skeleton_of(model, dtype)
        self._dtypes = transformers_loading.saved_dtypes(self._skeleton, dtype)
        state = self._skeleton.state_dict()
        self._known, self._state = set(state), {n: t for n, t in state.items() if n in self._dtypes}
        self.tied_in_config = set(self._skeleton.all_tied_weights_keys)
        self._as_saved = partial(transformers_loading.as_saved, self._skeleton)
        self._weights()  # what is wrong with the model comes before what follows from that
        self._placements, self._origins = trace(self._as_saved, self._state)
        self._formats, self._quantization = dict[str, WireFormat](), None
        if is_fp8:
            rounded, self._quantization = choose_fp8(
                self._skeleton, self._placements, self._origins
            )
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
            placements[name] = Placement(source.shape, (Tile.whole(source.name, source.shape),))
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
