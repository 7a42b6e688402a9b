"""Tells a transformers model from any other, without importing transformers."""

import sys

from torch import nn


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def transformers_model_in(model: nn.Module) -> nn.Module | None:
    """Returns the outermost transformers model, if all of ``model``'s parameters are its own."""
    inner = next(filter(is_transformers_model, model.modules()), None)
    is_whole = inner is not None and set(model.parameters()) == set(inner.parameters())
    return inner if is_whole else None
