"""What each recipe costs pretrained models, by ``check_accuracy``."""

import copy
from collections.abc import Iterator

import harness
import torch
from report import Table, report
from torch import nn

from float8comm import Float8CommConfig, Float8CommTensor, check_accuracy
from float8comm.check import accuracy_command
from float8comm.check.accuracy import compare_logits
from float8comm.check.measure import Row, alternate
from float8comm.config import RECIPES
from float8comm.distributed.data_parallel.selection import default_weights

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def kl_by_hand(model: nn.Module, batch: torch.Tensor) -> tuple[float, float]:
    """Of the default recipe's weights, rounded in a copy of the model; and of bf16 weights."""
    exact, fp8, bf16 = model(batch).logits, copy.deepcopy(model), copy.deepcopy(model)
    for module, name in default_weights(fp8):
        weight = module.get_parameter(name)
        weight.copy_(Float8CommTensor.from_hp(weight).dequantize())
    for parameter in bf16.parameters():
        parameter.copy_(parameter.bfloat16())
    return compare_logits(exact, fp8(batch).logits)[0], compare_logits(exact, bf16(batch).logits)[0]


def measure(name: str, repeats: int) -> tuple[list[Row], Row]:
    model, batch = accuracy_command.load(name, accuracy_command.default_text())
    reports = accuracy_command.reports_for(model, batch, [*RECIPES])
    label = {"model": name.split("/")[1]}
    rows = [label | row for row in accuracy_command.rows_of(reports)]
    for row in rows:
        del row["worst parameter"]

    def plain() -> None:
        model(batch, labels=batch).loss.backward()
        model.zero_grad()

    def checked() -> None:
        check_accuracy(model, lambda model: model(batch, labels=batch), Float8CommConfig())

    times, (fp8, bf16) = (
        alternate({"plain": plain, "checked": checked}, repeats),
        kl_by_hand(model, batch),
    )
    cost = {"KL / KL by hand": reports["fp8"].kl / fp8, "KL of bf16 weights": bf16}
    return rows, label | cost | {"time / a plain step's": times["checked"] / times["plain"]}


def tables(repeats: int) -> Iterator[Table]:
    recipes, costs = zip(*(measure(name, repeats) for name in MODELS), strict=True)
    yield Table("pretrained", "One step on 512 tokens", [row for rows in recipes for row in rows])
    yield Table("pretrained-check", "check_accuracy itself, with the default recipe", list(costs))


if __name__ == "__main__":
    args = harness.options(__doc__).parse_args()
    report(args, tables(1 if args.quick else 3))
