"""Fine-tunes a pretrained model under FSDP2 with each recipe, beside the stock run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import harness
import torch
from report import Table, report
from torch import Tensor, nn

from float8comm import Float8CommConfig
from float8comm.accuracy import compare_logits
from float8comm.cli import accuracy
from float8comm.cli.measure import Row
from float8comm.config import RECIPES

# isort: split
import train_fsdp2
import trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Weights = dict[str, Tensor]


@contextmanager
def weights_in_forward(model: nn.Module) -> Iterator[Weights]:
    seen: Weights = {}

    def look(path: str, module: nn.Module, _: object) -> None:
        for name, parameter in module.named_parameters(path, recurse=False):
            seen[name] = parameter.detach().clone()

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(look, path)))
        yield seen


@torch.no_grad()
def divergences(masters: Weights, seen: Weights) -> tuple[float, float]:
    """From the masters' predictions: those of the weights seen, and of the masters in bf16."""
    model, batch = accuracy.load(MODEL, accuracy.default_text())

    def logits(weights: Weights) -> Tensor:
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name])
        return model(batch).logits

    exact, bf16 = logits(masters), {name: weight.bfloat16() for name, weight in masters.items()}
    return compare_logits(exact, logits(seen))[0], compare_logits(exact, logits(bf16))[0]


def watched(
    model: nn.Module, loss: Callable[..., Tensor], kls: dict[int, tuple[float, float] | None]
) -> Callable[..., Tensor]:
    """Fills in ``kls`` at the first forward after each of its numbers of steps."""
    calls = count()

    def call(*batch: Tensor) -> Tensor:
        if (steps := next(calls)) not in kls:
            return loss(*batch)
        masters = {name: p.detach().full_tensor() for name, p in model.named_parameters()}
        with weights_in_forward(model) as seen:
            value = loss(*batch)
        kls[steps] = divergences(masters, seen)
        return value

    return call


def fine_tune(recipe: str | None, seed: int, steps: int) -> tuple[float, list[Row]]:
    """The held-out loss, and the weights' KL at the highest learning rate and at the end."""
    harness.multiply_bf16_in_fp32_if_slow()
    harness.keep_freed_memory()
    make, tokens = train_fsdp2.from_hugging_face(MODEL, trainer.read_text(None))
    config = Float8CommConfig.from_recipe_name(recipe) if recipe else None
    run = train_fsdp2.build(model := make(), config, torch.device("cpu"), torch.bfloat16)
    kls = dict.fromkeys([max(steps // 10, 1), steps] if recipe else [])
    run = run._replace(loss=watched(model, run.loss, kls))
    result = trainer.train(run, tokens, steps, seed=seed, **train_fsdp2.FINE_TUNING)
    harness.progress(f"{recipe or 'stock'}, seed {seed}: {result.loss:.4f}")
    return result.loss, [
        {"recipe": recipe, "after step": step, "KL": kl, "KL of bf16 weights": bf16}
        | {"ratio": kl / bf16}
        for step, (kl, bf16) in kls.items()
    ]


def tables(steps: int) -> Iterator[Table]:
    runs = [(None, 0), (None, 1), *((recipe, 0) for recipe in RECIPES if recipe != "lossless")]
    results = [harness.on_ranks(fine_tune, *run, steps) for run in runs]
    rows = [
        {"recipe": recipe or "stock", "seed": seed, "held-out loss": f"{loss:.4f}"}
        | {"change, %": 100 * (loss / results[0][0] - 1)}
        for (recipe, seed), (loss, _) in zip(runs, results, strict=True)
    ]
    yield Table("fine-tuning", f"{MODEL} after {steps} steps", rows)
    rows = [row for _, kls in results for row in kls]
    yield Table("fine-tuning-weights", "The weights that forward sees, against the masters", rows)


if __name__ == "__main__":
    args = harness.options(__doc__).parse_args()
    report(args, tables(4 if args.quick else 100))
