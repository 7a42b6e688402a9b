"""Tells a transformers model from any other, without importing transformers."""

import sys

from torch import nn


def transformers_model_in(model: nn.Module) -> nn.Module | None:
    """Returns the outermost transformers model, if all of ``model``'s parameters are its own."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return None
    inner = next((m for m in model.modules() if isinstance(m, modeling.PreTrainedModel)), None)
    return (
        inner if inner is not None and set(model.parameters()) == set(inner.parameters()) else None
    )
