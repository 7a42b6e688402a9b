"""What each recipe costs pretrained models, by ``check_accuracy``."""

import copy
from collections.abc import Callable, Iterator
from functools import cache

import harness
import torch
from accuracy import FORMATS
from adam_error import OPTIMIZERS, STEPS, gradients_of, update_error
from deltas import moving_step
from report import Table, report
from torch import Tensor, nn

from float8comm import Float8CommConfig, Float8CommTensor, WireFormat, check_accuracy, track
from float8comm.accuracy import compare_logits
from float8comm.cli import accuracy
from float8comm.cli.measure import Row, alternate
from float8comm.config import RECIPES
from float8comm.selection import default_weights

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ADVICE = {
    "fp8": "To pretrain, and under DDP",
    "accurate": "To fine-tune, and for DPO or RL",
    "lossless": "When no number may change",
    "16bit": "When gradients are reduced in fp32",
    "4bit": "When the network is very slow",
}


@torch.no_grad()
def kl_by_hand(model: nn.Module, batch: Tensor) -> float:
    """Of the default recipe's weights, rounded in a copy of the model."""
    exact, fp8 = model(batch).logits, copy.deepcopy(model)
    for module, name in default_weights(fp8):
        weight = module.get_parameter(name)
        weight.copy_(Float8CommTensor.from_hp(weight).dequantize())
    return compare_logits(exact, fp8(batch).logits)[0]


@cache
def block_gradients(name: str) -> list[Tensor]:
    """Of the matrices in the first, middle and last blocks, on 512 new tokens at each step."""
    model, batch = accuracy.load(name, accuracy.default_text(), STEPS * 512)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    chosen = blocks[0], blocks[len(blocks) // 2], blocks[-1]
    matrices = [p for block in chosen for p in block.parameters() if p.ndim == 2]
    return gradients_of((model(rows, labels=rows).loss for rows in batch.chunk(STEPS)), matrices)


@cache
def error_of(optimizer: str, name: str) -> Callable[[WireFormat | None], float]:
    return cache(update_error(optimizer, block_gradients(name)))


def by_format() -> list[Row]:
    columns = {
        "Adam, distilgpt2, %": error_of("Adam", MODELS[0]),
        "Adam, SmolLM2, %": error_of("Adam", MODELS[1]),
        "Muon, SmolLM2, %": error_of("Muon", MODELS[1]),
    }
    return [
        {"gradient format": label} | {title: 100 * error(f) for title, error in columns.items()}
        for label, f in ({"bf16": WireFormat(torch.bfloat16)} | FORMATS).items()
    ]


def step_bytes(recipe: str) -> float:
    """``track()`` counts the uncompressed bytes as NCCL would send them."""
    _, step = moving_step(recipe, 6e-5)
    step()
    with track() as traffic:
        step()
    return traffic.bytes_sent / traffic.bytes_uncompressed


def by_recipe(kls: dict[str, float]) -> list[Row]:
    rows = []
    for recipe, advice in ADVICE.items():
        config = Float8CommConfig.from_recipe_name(recipe)
        row = {"recipe": f'`"{recipe}"`', "bytes": harness.on_ranks(step_bytes, recipe)}
        row["extra memory"] = "one copy of weights per node" if config.weight_deltas else "none"
        row["KL"] = kls[recipe]
        for optimizer in OPTIMIZERS:
            row[f"{optimizer}'s error"] = (
                f"{error_of(optimizer, MODELS[1])(config.grad_format):.1%}"
            )
        rows.append(row | {"choose it": advice})
    return rows


def measure(name: str, repeats: int) -> tuple[list[Row], Row]:
    model, batch = accuracy.load(name, accuracy.default_text())
    reports = accuracy.reports_for(model, batch, [accuracy.BASELINE, *RECIPES])
    label = {"model": name.split("/")[1]}
    rows = [label | row for row in accuracy.rows_of(reports)]
    for row in rows:
        del row["worst parameter"]

    def plain() -> None:
        model(batch, labels=batch).loss.backward()
        model.zero_grad()

    def checked() -> None:
        check_accuracy(model, lambda model: model(batch, labels=batch), Float8CommConfig())

    times, fp8 = alternate({"plain": plain, "checked": checked}, repeats), kl_by_hand(model, batch)
    cost = {"KL / KL by hand": reports["fp8"].kl / fp8}
    return rows, label | cost | {"time / a stock step's": times["checked"] / times["plain"]}


def tables(repeats: int) -> Iterator[Table]:
    recipes, costs = zip(*(measure(name, repeats) for name in MODELS), strict=True)
    yield Table("pretrained", "One step on 512 tokens", [row for rows in recipes for row in rows])
    yield Table("pretrained-check", "check_accuracy itself, with the default recipe", list(costs))
    yield Table("adam-error", "The error in how 8 steps would move the weights", by_format())
    kls = {row["recipe"]: row["KL"] for row in recipes[1]}
    yield Table("recipes", "Each recipe under FSDP2", by_recipe(kls))


if __name__ == "__main__":
    args = harness.options(__doc__).parse_args()
    report(args, tables(1 if args.quick else 3))
