"""Finds a model's blocks, from the way its modules nest.

[Note: blocks]
A block is a member of a ``ModuleList``, a ``ModuleDict`` or a nested ``Sequential`` that has
submodules of its own. The embedding, the heads and the loss usually lie outside the blocks, so
nothing needs to find them. Wrappers count as the module that they wrap, since checkpointing, the
compiler and PEFT give a bare layer submodules and empty containers.
"""

from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from float8comm.module_formats import unwrapped

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_MATRIX_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def is_matrix_layer(module: nn.Module) -> bool:
    return isinstance(module, _MATRIX_LAYERS) or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """Returns whether it is Hugging Face's ``Conv1D``, a ``Linear`` with its weight transposed."""
    return type(module).__name__ == "Conv1D"


def is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)


def called_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module, or the members of a container that is never called itself."""
    if _can_be_called(module):
        yield module
    else:
        for member in module.children():
            yield from called_modules(member)


def blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the outermost blocks."""
    if not isinstance(_bare(model), nn.Sequential):
        return list(nested_blocks(model))
    # A member that is repeated is a block, and what looks like blocks inside it are its experts.
    counts = Counter(type(_bare(member)) for member in _parts(model))
    found: list[nn.Module] = []
    for member in _parts(model):
        inside = list(nested_blocks(member))
        is_repeated = counts[type(_bare(member))] > 1 and not is_container(_bare(member))
        found += [member] if inside and is_repeated else inside
    return found


def nested_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost blocks in a part of a model."""
    for part in _parts(module):
        if is_container(_bare(module)) and _can_be_called(part) and _parts(part):
            yield part
        else:
            yield from nested_blocks(part)


def compressed_modules(model: nn.Module) -> dict[nn.Module, frozenset[int]]:
    """Returns the modules whose activations are compressed, each with its ``input_widths``."""
    if isinstance(model, EMBEDDINGS):
        return {model: frozenset([model.embedding_dim])}
    if not _parts(model):  # a bare layer has only its own code, so that is what is meant
        return {model: input_widths(model)}
    return _without_heads(model, declared_heads(model))


def _without_heads(model: nn.Module, heads: set[nn.Module]) -> dict[nn.Module, frozenset[int]]:
    if found := _layers_with_experts(model) or blocks(model):
        widths = {block: input_widths(block) for block in found}
    elif _lacks_its_blocks(model):
        return {}
    else:
        children = _before_head(model) if _has_embedding(model) else _children(model)
        widths = dict.fromkeys(children, input_widths(model))
    for module in [module for module in widths if not heads.isdisjoint(module.modules())]:
        del widths[module]
        if module not in heads and _bare(module) not in heads:
            widths |= _without_heads(module, heads)
    return widths


def _layers_with_experts(model: nn.Module) -> list[nn.Module]:
    """Returns the layers of a ``Sequential`` model if what look like its blocks lie inside them.

    A layer's own code sends its tokens to the experts, so it is compressed whole.
    """
    if not isinstance(_bare(model), nn.Sequential):
        return []
    members = _before_head(model) if _has_embedding(model) else _parts(model)
    layers = [member for member in members if _parts(member)]
    has_experts = (not is_container(_bare(m)) and any(nested_blocks(m)) for m in layers)
    return layers if any(has_experts) and not any(map(_has_embedding, layers)) else []


def declared_heads(model: nn.Module) -> set[nn.Module]:
    """Returns the layers that are tied to an embedding, or that ``get_output_embeddings`` gives."""
    modules = list(model.modules())
    tables = {id(p) for m in modules if isinstance(m, EMBEDDINGS) for p in m.parameters()}
    heads = set()
    for module in modules:
        is_tied = not tables.isdisjoint(map(id, module.parameters(recurse=False)))
        if is_tied and not isinstance(module, EMBEDDINGS):
            heads.add(module)
        if hasattr(module, "get_output_embeddings") and (head := module.get_output_embeddings()):  # type: ignore[operator]
            heads.add(head)
    return heads


def outer_layers(model: nn.Module) -> set[nn.Module]:
    """Returns a model's first and last matrix layers, if it has blocks and they lie outside.

    A part that has blocks counts as a model too, as a policy and its reference do.
    """
    all_blocks, found = set(blocks(model)), set()

    def layers_in(module: nn.Module) -> list[nn.Module | None]:
        """Lists the matrix layers, with ``None`` for a block or the place of one."""
        if module in all_blocks or _is_empty_container(module):
            return [None]
        if is_matrix_layer(_bare(module)):
            return [module]
        layers = [layer for part in _parts(module) for layer in layers_in(part)]
        if None in layers and (module is model or not is_container(_bare(module))):
            found.update([layers[0], layers[-1]])
        return layers

    if all_blocks or any(map(_is_empty_container, _parts(model))):
        layers_in(model)
    return {layer for layer in found if layer is not None}


def input_widths(module: nn.Module) -> frozenset[int]:
    """Returns the widths that its matrices take in, or if it has none, its norms."""
    widths: set[int] = set()
    norms: set[int] = set()
    for layer in module.modules():
        norms.update(getattr(layer, "normalized_shape", ())[-1:])
        if isinstance(width := getattr(layer, "in_features", None), int):
            widths.add(width)  # under ZeRO-3 the weight itself is empty
        elif not isinstance(layer, EMBEDDINGS):
            for weight in layer.parameters(recurse=False):
                if not nn.parameter.is_lazy(weight) and weight.ndim in (2, 3):
                    # A stack of experts may be stored either way round.
                    widths.update(weight.shape[:1] if is_conv1d(layer) else weight.shape[1:])
    return frozenset(widths or norms)


def _bare(module: nn.Module) -> nn.Module:
    """Returns the module inside PyTorch's wrappers and PEFT's."""
    module = unwrapped(module)
    for method in "get_base_model", "get_base_layer":
        if hasattr(type(module), method) and (inner := getattr(module, method)()) is not module:
            return _bare(inner)
    inner = dict(module.named_children()).get("original_module")  # PEFT's modules_to_save
    return module if inner is None else _bare(inner)


def _parts(module: nn.Module) -> list[nn.Module]:
    """Returns the children of the bare module. A layer has none, whatever observes it."""
    bare = _bare(module)
    if is_matrix_layer(bare) or isinstance(bare, EMBEDDINGS):
        return []
    hidden = bare.parametrizations if is_parametrized(bare) else None
    return [child for child in bare.children() if child is not hidden]


def _can_be_called(module: nn.Module) -> bool:
    return not is_container(module) or type(module).forward is not nn.Module.forward


def _is_empty_container(module: nn.Module) -> bool:
    """Returns whether it has no members, or only the placeholders of another stage's."""
    return is_container(module) and all(isinstance(m, nn.Identity) for m in module.children())


def _lacks_its_blocks(module: nn.Module, is_root: bool = True) -> bool:
    """Returns whether it is a pipeline stage whose blocks are all in other stages."""
    parts = _parts(module)
    # Further down, an empty Sequential is a shortcut.
    containers = [part for part in parts if is_root or not _can_be_called(part)]
    return any(map(_is_empty_container, containers)) or any(
        _lacks_its_blocks(part, is_root=False) for part in parts
    )


def _has_embedding(module: nn.Module) -> bool:
    return any(isinstance(part, EMBEDDINGS) for part in module.modules())


def _children(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the parts, with a container's members in its place unless it is sure to be called."""
    for part in _parts(module):
        is_called = isinstance(_bare(module), nn.Sequential) and _can_be_called(part)
        yield from _children(part) if is_container(_bare(part)) and not is_called else [part]


def _before_head(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the children before the last one that has parameters."""
    children = list(_children(model))
    while children and not list(children[-1].parameters()):
        children.pop()
    if children:
        yield from children[:-1]
        if is_container(_bare(last := children[-1])) or _has_embedding(last):
            yield from _before_head(last)
