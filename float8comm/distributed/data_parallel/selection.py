"""Which weights ``quantize_`` takes by default.

It takes the large matrices inside a model's blocks. It leaves those whose rounding costs most:
embeddings, output heads and mixture-of-experts routers; and LoRA adapters, which are tiny.
"""

from collections.abc import Callable, Iterator

from torch import nn

_MATRIX_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_HEAD_NAMES = {"lm_head", "embed_out", "output", "output_layer", "head", "classifier", "score"}
_GATE_NAMES = {"gate", "wg", "shared_expert_gate"}


def default_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields each chosen weight, as its module and its name there."""
    modules = dict(model.named_modules())
    spared = {
        id(parameter) for module in _spared_modules(model) for parameter in module.parameters()
    }
    for path, module in modules.items():
        for name, parameter in module.named_parameters(recurse=False):
            is_matrix = name == "weight" and _is_matrix_layer(module)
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
    return own or list(default_weights(module))


def _is_matrix_layer(module: nn.Module) -> bool:
    return isinstance(module, _MATRIX_LAYERS) or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """Returns whether it is Hugging Face's ``Conv1D``, a ``Linear`` with its weight transposed."""
    return type(module).__name__ == "Conv1D"


def output_heads(model: nn.Module, may_be_named: Callable[[nn.Module], bool]) -> set[nn.Module]:
    """Returns the layers that turn a model's last activations into logits or scores.

    ``may_be_named`` says whether a module counts as one for its name alone.
    """
    modules = dict(model.named_modules())
    vocabularies = {m.num_embeddings for m in modules.values() if isinstance(m, _EMBEDDINGS)}
    linears = [module for module in modules.values() if isinstance(module, nn.Linear)]
    heads: set[nn.Module] = {last for last in linears[-1:] if last.out_features in vocabularies}
    tables = {id(p) for m in modules.values() if isinstance(m, _EMBEDDINGS) for p in m.parameters()}
    heads |= {linear for linear in linears if not tables.isdisjoint(map(id, linear.parameters()))}
    for path, module in modules.items():
        if (
            path.rpartition(".")[2] in _HEAD_NAMES
            and not is_in_a_block(path)
            and may_be_named(module)
        ):
            heads.add(module)
        if hasattr(module, "get_output_embeddings") and (head := module.get_output_embeddings()):  # type: ignore[operator]
            heads.add(head)
    return heads


def is_in_a_block(path: str) -> bool:
    return any(part.isdigit() for part in path.split("."))


def _spared_modules(model: nn.Module) -> Iterator[nn.Module]:
    modules = dict(model.named_modules())
    yield from output_heads(model, _is_matrix_layer)
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        if (
            isinstance(module, _EMBEDDINGS)
            or name == "router"
            or (name in _GATE_NAMES and _has_experts(modules[parent]))
            or name.startswith("lora_")
        ):
            yield module


def _has_experts(module: nn.Module) -> bool:
    members = [*module.named_children(), *module.named_parameters(recurse=False)]
    return any("expert" in name or getattr(member, "ndim", 0) == 3 for name, member in members)
