"""Each recipe's gradients, by what Adam would make of them. Its control must fail its threshold."""

from functools import cache

import pytest
import torch
import trainer
from adam_error import STEPS, gradients_of, update_error
from llama import Llama, next_token_loss
from parameterized import parameterized
from pretrained import MODELS, block_gradients

from float8comm import Float8CommConfig, WireFormat

pytestmark = pytest.mark.same_on_any_torch

ROTATED_INT8, ROTATED_INT4 = (WireFormat(dtype, rotate=True) for dtype in (torch.int8, torch.int4))
# A recipe, its thresholds on the small model and on SmolLM2, and its control.
CASES = [
    ("fp8", 0.01, 0.016, WireFormat(torch.float8_e5m2)),
    ("accurate", 0.01, 0.016, ROTATED_INT8),
    ("4bit", 0.13, 0.2, ROTATED_INT4),
    ("16bit", 0.001, 0.0015, WireFormat()),
    ("lossless", 0, 0, WireFormat()),
]


@cache
def small_gradients():
    """Of a model that has trained a little on real text."""
    torch.manual_seed(0)
    model, text = Llama(128, 1), trainer.bytes_of(trainer.read_text(None))
    batches = text[: (20 + STEPS) * 4 * 33].view(-1, 4, 33)
    losses = (next_token_loss(model(rows[:, :-1]), rows[:, 1:]) for rows in batches)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(20):
        next(losses).backward()
        optimizer.step(), optimizer.zero_grad()
    return gradients_of(losses, [p for p in model.layers.parameters() if p.ndim == 2])


def check(gradients, recipe, most, control):
    format = Float8CommConfig.from_recipe_name(recipe).grad_format
    error = update_error("Adam", gradients)
    assert error(format) <= most < error(control)


@parameterized.expand(CASES)
def test_on_a_small_model(recipe, most, _, control):
    check(small_gradients(), recipe, most, control)


@pytest.mark.slow
def test_on_smollm2():
    gradients = block_gradients(MODELS[1])
    for recipe, _, most, control in CASES:
        check(gradients, recipe, most, control)
