"""A wrapped model's tensors under their unwrapped names, with PEFT's adapters merged in."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from float8comm import _compat
from float8comm.export.gather import gathered
from float8comm.export.shards import Box, Source, source_of
from float8comm.format import WireFormat

_Factors = tuple[Tensor, Tensor, float]  # an adapter adds the product of these three


class Weight(NamedTuple):
    """A parameter or buffer, and the adapter layers around its module, outermost first."""

    name: str
    tensor: Tensor
    adapters: tuple[Any, ...]

    def source(self, format: WireFormat | None) -> Source:
        """Describes the merged tensor. Reading it leaves the model as it is."""
        base = source_of(self.name, self.tensor, format)
        if not self.adapters:
            return base._replace(is_buffer=not isinstance(self.tensor, nn.Parameter))
        if not all(map(_is_standard_lora, self.adapters)):
            read = self._merged_by_peft
            return Source(self.name, base.shape, base.dtype, read, base.device, format)
        return base._replace(read=lambda: self._with_lora(base.read(), base.box))

    def _with_lora(self, shard: Tensor, box: Box) -> Tensor:
        """Adds only the shard's part of each product, so that only the adapters are gathered."""
        for layer in self.adapters:
            for left, right, scaling in self._factors(layer):
                if (*left.shape[:-1], right.size(-1)) != self.tensor.shape:
                    raise ValueError(f"the adapter of {self.name} does not have its whole shape")
                *stack, rows, columns = box.slices
                left, right = left[(*stack, rows)], right[(*stack, slice(None), columns)]
                with torch.autocast(shard.device.type, enabled=False):
                    change = left.to(shard.device).float() @ right.to(shard.device).float()
                shard = change.mul_(scaling).add_(shard).to(shard.dtype)
        return shard

    def _factors(self, layer: Any) -> Iterator[_Factors]:
        if self.name.rpartition(".")[2] != getattr(layer, "parameter_name", "weight"):
            return
        whole: Any = _compat.copy_with(
            layer, lambda tensor: gathered(self.name, tensor), sharing=layer.base_layer
        )
        for adapter in _unmerged(layer):
            scaling = layer.scaling.get(adapter)
            if adapter in layer.lora_embedding_A:
                yield whole.lora_embedding_A[adapter].T, whole.lora_embedding_B[adapter].T, scaling
            elif adapter in layer.lora_A and self.tensor.ndim == 3:
                yield whole.get_delta_factors(adapter)
            elif adapter in layer.lora_A:
                a, b = whole.lora_A[adapter].weight, whole.lora_B[adapter].weight
                yield (a.T, b.T, scaling) if layer.fan_in_fan_out else (b, a, scaling)

    def _merged_by_peft(self) -> Tensor:
        """Gathers a copy of the layer and lets PEFT merge that, as for DoRA or IA3."""
        layer: Any = _compat.copy_with(self.adapters[0], lambda t: gathered(self.name, t).clone())
        while _is_adapter(layer := _unwrapped(layer)):
            if _unmerged(layer):
                layer.merge()
            layer = layer.base_layer
        return getattr(layer, self.name.rpartition(".")[2]).detach()


def weights_of(module: Any, prefix: str = "") -> Iterator[Weight]:
    """Yields every parameter and buffer, under each name that it has without wrappers."""
    adapters = []
    while _is_adapter(module := _unwrapped(module)):
        adapters += [module] if _unmerged(module) else []
        module = module.base_layer
    for members in module.named_parameters, module.named_buffers:
        for name, tensor in members(recurse=False, remove_duplicate=False):
            yield Weight(prefix + name, tensor, tuple(adapters))
    for name, child in _compat.children_of(module):
        yield from weights_of(child, f"{prefix}{name}.")


def _unwrapped(module: Any) -> Any:
    """Returns the module that really runs, inside wrappers that add no weights to it."""
    children = dict(module.named_children())
    if inner := children.keys() & {*_compat.WRAPPED_MODULE_NAMES, "token_adapter"}:
        return _unwrapped(children[inner.pop()])
    if "modules_to_save" in children:
        saved = [] if module.disable_adapters else module.active_adapters
        copies = (module.modules_to_save[name] for name in saved if name in module.modules_to_save)
        return _unwrapped(next(copies, module.original_module))
    return module


def _is_adapter(module: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def _unmerged(layer: Any) -> list[str]:
    active = [] if layer.disable_adapters else layer.active_adapters
    return [adapter for adapter in active if adapter not in layer.merged_adapters]


def _is_standard_lora(layer: Any) -> bool:
    from peft.tuners import lora

    is_stack = isinstance(layer, lora.ParamWrapper) and layer.num_experts > 1
    if not (is_stack or isinstance(layer, lora.Linear | lora.Embedding)):
        return False
    return not layer.lora_variant and not any(layer.lora_bias.values())


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def transformers_model_in(model: nn.Module) -> nn.Module | None:
    """Returns the outermost transformers model, if all of ``model``'s parameters are its own."""
    inner = next(filter(is_transformers_model, model.modules()), None)
    is_whole = inner is not None and set(model.parameters()) == set(inner.parameters())
    return inner if is_whole else None
