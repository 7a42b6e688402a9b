"""What each recipe would cost a Hugging Face language model, in one process."""

import argparse
import json
import math
import os
from importlib import import_module
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from float8comm.accuracy import AccuracyReport, check_accuracy, check_bf16
from float8comm.cli.measure import Row, markdown
from float8comm.codec.segment import ceil_div
from float8comm.config import RECIPES

BASELINE = "bf16"
_TOKENS, _CONTEXT = 512, 256
_CHARACTERS = 32  # that are read for each token, which is far more than one takes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="by default, Python's manual")
    parser.add_argument(
        "--recipe", nargs="+", action="extend", choices=RECIPES, help="by default, all"
    )
    parser.add_argument("--tokens", type=int, default=_TOKENS, help="from the start of the text")
    parser.add_argument(
        "--max-kl", type=float, metavar="KL", help="exit with status 1 if a recipe's KL is higher"
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="or print it, with no FILE"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an image of the error by layer")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.tokens < 2:
        parser.error(f"--tokens must be at least 2, not {args.tokens}")
    if args.max_kl is not None and not args.max_kl >= 0:
        parser.error(f"--max-kl must be at least 0, not {args.max_kl}")
    for path in map(Path, filter(None, (args.plot, None if args.json == "-" else args.json))):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write to {path}")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"{args.plot} must end in .png, .svg or .pdf")
    try:
        with (
            args.text.open(encoding="utf-8-sig") if args.text else StringIO(default_text()) as file
        ):
            text = file.read(_CHARACTERS * args.tokens)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    for package in ["transformers"] + ["matplotlib"] * bool(args.plot):
        try:
            import_module(package)
        except ImportError:
            parser.error(f"this needs the package {package}; pip install {package}")
    try:
        model, batch = load(args.model, text, args.tokens)
    except (ImportError, OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {str(error).splitlines()[0]}")
    if batch.size(1) < 2:
        parser.error(f"{args.text} has fewer than two tokens")

    reports = reports_for(model, batch, [BASELINE, *(args.recipe or RECIPES)])
    table = f"{args.model}, on {batch.numel()} tokens\n\n{markdown(rows_of(reports))}"
    print(_as_json(reports) if args.json == "-" else table)
    if args.json and args.json != "-":
        Path(args.json).write_text(_as_json(reports) + "\n")
    if args.plot:
        _plot(reports, [name for name, _ in model.named_parameters()], args.plot)
    if args.max_kl is not None:
        kls = {name: report.kl or 0.0 for name, report in reports.items() if name != BASELINE}
        if failed := [f"{name} ({kl:.3g})" for name, kl in kls.items() if not kl <= args.max_kl]:
            parser.error(f"the KL is above {args.max_kl:g} for {', '.join(failed)}")


def default_text() -> str:
    from pydoc_data.topics import topics

    names = dict.fromkeys(["objects", "execmodel", *topics])
    return " ".join(word for name in names for word in topics[name].split())


def load(name: str, text: str, count: int = _TOKENS) -> tuple[Any, Tensor]:
    """Returns the model in fp32, and about ``count`` tokens of the text as a batch."""
    from safetensors import SafetensorError
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import find_adapter_config_file

    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise ValueError("there is no such folder")
    if find_adapter_config_file(name):
        raise ValueError(
            "it holds a PEFT adapter; pass its base model, or merge and save the two first"
        )
    AutoConfig.from_pretrained(name)  # a missing model is not to be blamed on its tokenizer
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except ValueError:
        tokenizer = None
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer; save one in its folder")
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except SafetensorError as error:
        raise ValueError(f"a weights file is cut short or damaged ({error})") from error
    (model, loading), device = loaded, "cuda" if torch.cuda.is_available() else "cpu"
    tokens = tokenizer(text[: _CHARACTERS * count], verbose=False).input_ids[:count]
    longest = min(_CONTEXT, getattr(model.config, "max_position_embeddings", _CONTEXT))
    rows = max(ceil_div(len(tokens), longest), 1)
    batch = torch.tensor(tokens[: len(tokens) // rows * rows], dtype=torch.long, device=device)
    _check_causal(torch.nn.Module.to(model, device))
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"it has no {missing[0]}, so it is not a whole causal language model")
    return model, batch.view(rows, len(tokens) // rows)


@torch.no_grad()
def _check_causal(model: Any) -> None:
    """Refuses a model that sees later tokens: transformers gives BERT a causal head too."""
    first, other = model(torch.tensor([[1, 2], [1, 3]], device=model.device)).logits[:, 0]
    if (first - other).norm() > 1e-4 * first.norm():
        raise ValueError(
            f"this {model.config.model_type} model sees later tokens, so it is not a causal "
            "language model; call float8comm.check_accuracy with its own loss"
        )


def reports_for(model: Any, batch: Tensor, recipes: list[str]) -> dict[str, AccuracyReport]:
    def run(model: Any) -> Any:
        return model(batch, labels=batch)

    return {
        name: check_bf16(model, run) if name == BASELINE else check_accuracy(model, run, name)
        for name in recipes
    }


def rows_of(reports: dict[str, AccuracyReport]) -> list[Row]:
    return [
        {
            "recipe": name,
            "loss, change in %": 100 * (report.loss / report.exact_loss - 1),
            "KL": report.kl,
            "top token changed, %": 100 * (report.top1_changed or 0.0),
            "gradient SNR, dB": report.gradient_snr,
            "worst parameter": report.layers[0].name
            if min(report.layers[0][1:]) < math.inf
            else "-",
        }
        for name, report in reports.items()
    ]


def _as_json(reports: dict[str, AccuracyReport]) -> str:
    fields = {
        name: vars(report) | {"layers": [layer._asdict() for layer in report.layers]}
        for name, report in reports.items()
    }
    # JSON has no infinity, so the SNR of what is exact is null.
    return json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None), indent=1)


def _plot(reports: dict[str, AccuracyReport], names: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    for axes, kind in zip(figure.subplots(2, sharex=True), ("weight", "gradient"), strict=True):
        for recipe, report in reports.items():
            snr = {layer.name: getattr(layer, f"{kind}_snr") for layer in report.layers}
            axes.plot([snr[name] for name in names], ".", label=recipe)
        axes.set_ylabel(f"{kind} SNR, dB")
    axes.set_xlabel("parameter, in the model's order")
    axes.legend(title="recipe")
    figure.savefig(path)
