"""Which weights ``quantize_`` takes by default.

It takes the large matrices inside a model's blocks. It leaves those whose rounding costs most:
embeddings, the layers at either end of the blocks, output heads and mixture-of-experts routers; and
LoRA adapters, which are tiny. Nor does it round what another library quantizes, or no format fits.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import Tensor, nn

from float8comm import _compat, structure
from float8comm.config import Float8CommConfig, weight_spec
from float8comm.format import HIGH_PRECISION_DTYPES
from float8comm.structure import EMBEDDINGS, is_matrix_layer
from float8comm.tensor import Float8CommTensor

_HEAD_NAMES = {"lm_head", "embed_out", "output", "output_layer", "head", "classifier", "score"}
_GATE_NAMES = {"gate", "wg", "shared_expert_gate"}
# Classes are told by their package, which spares importing each.
_QAT_PACKAGES = (
    "torchao.quantization.qat.",
    "torchao.prototype.qat.",
    "torch.ao.nn.qat.",
    "torch.ao.nn.intrinsic.qat.",
)
_PACKING_PACKAGES = ("bitsandbytes.",)  # whose packed codes FSDP2 holds as a plain bf16 tensor


def default_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields each chosen weight, as its module and its name there."""
    return _matrices(model, [*_spared_modules(model), *structure.outer_layers(model)])


def _matrices(model: nn.Module, exact: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    spared = {id(parameter) for module in exact for parameter in module.parameters()}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_matrix = name == "weight" and is_matrix_layer(module)
            is_stack = (
                parameter.ndim in (3, 4)
                and "expert" in f"{path} {type(module).__name__} {name}".lower()
            )
            if (is_matrix or is_stack) and id(parameter) not in spared and "lora_" not in name:
                yield module, name


def every_weight(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields every parameter, since deltas are exact."""
    for module in model.modules():
        for name, _ in module.named_parameters(recurse=False):
            yield module, name


def filtered_weights(
    model: nn.Module, filter_fn: Callable[[nn.Module, str], bool]
) -> list[tuple[nn.Module, str]]:
    picked = (module for path, module in model.named_modules() if filter_fn(module, path))
    return list(dict.fromkeys(weight for module in picked for weight in own_weights(module)))


def own_weights(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns a picked module's own matrices, or else its children's default weights."""
    own = [(module, name) for name, p in module.named_parameters(recurse=False) if p.ndim >= 2]
    return own or list(_matrices(module, _spared_modules(module)))


def _output_heads(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the layers that may turn a model's last activations into logits or scores."""
    yield from structure.declared_heads(model)
    modules = dict(model.named_modules())
    vocabularies = {m.num_embeddings for m in modules.values() if isinstance(m, EMBEDDINGS)}
    linears = [module for module in modules.values() if isinstance(module, nn.Linear)]
    yield from (last for last in linears[-1:] if last.out_features in vocabularies)
    for path, module in modules.items():
        *parents, name = path.split(".")
        if name in _HEAD_NAMES and is_matrix_layer(module) and not any(map(str.isdigit, parents)):
            yield module


def _spared_modules(model: nn.Module) -> Iterator[nn.Module]:
    modules = dict(model.named_modules())
    yield from _output_heads(model)
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        if (
            isinstance(module, EMBEDDINGS)
            or name == "router"
            or (name in _GATE_NAMES and _has_experts(modules[parent]))
            or name.startswith("lora_")
        ):
            yield module


def _has_experts(module: nn.Module) -> bool:
    members = [*module.named_children(), *module.named_parameters(recurse=False)]
    return any("expert" in name or getattr(member, "ndim", 0) == 3 for name, member in members)


def is_fake_quantized(module: nn.Module) -> bool:
    """Returns whether a layer is prepared for quantization-aware training.

    Rounding its weight before the fake quantizer does would train another model than is converted.
    """
    return any(_comes_from(_QAT_PACKAGES, part) for part in (module, *module.children()))


def can_round(module: nn.Module, weight: Tensor) -> bool:
    """Returns whether a weight holds fp32, bf16 or fp16 values, in a plain tensor or in ours."""
    local = _compat.local_tensor(weight)
    is_plain = not (_compat.is_wrapper_subclass(local) or hasattr(local, "fsdp_pre_all_gather"))
    return (
        (is_plain or isinstance(local, Float8CommTensor))
        and weight.dtype in HIGH_PRECISION_DTYPES
        and not _comes_from(_PACKING_PACKAGES, module)
    )


def without_rounding(config: Float8CommConfig) -> Float8CommConfig:
    """Returns the config for a weight that is left alone. Its gradient is still compressed."""
    if weight_spec(config).format is None:
        return config
    return replace(
        config,
        weight_format=None,
        granularity=None,
        store_frozen=False,
        fp8_matmul=False,
        weight_scaling=None,
    )


def _comes_from(packages: tuple[str, ...], module: nn.Module) -> bool:
    return any(kind.__module__.startswith(packages) for kind in type(module).__mro__)
