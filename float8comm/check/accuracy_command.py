"""What each recipe would cost a Hugging Face language model, in one process."""

import argparse
import json
import math
import os
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from float8comm.check.accuracy import AccuracyReport, check_accuracy
from float8comm.check.measure import Row, markdown
from float8comm.config import RECIPES, Float8CommConfig

_WINDOWS, _CONTEXT = 2, 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = __doc__
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="by default, Python's manual")
    parser.add_argument(
        "--recipe", nargs="+", action="extend", choices=RECIPES, help="by default, all"
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="or print it, with no FILE"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an image of the error by layer")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    for path in filter(None, (args.plot, None if args.json == "-" else args.json)):
        if Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK):
            parser.error(f"cannot write to {path}")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"{args.plot} must end in .png, .svg or .pdf")
    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else default_text()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    for package in ["transformers"] + ["matplotlib"] * bool(args.plot):
        try:
            import_module(package)
        except ImportError:
            parser.error(f"this needs the package {package}; pip install {package}")
    try:
        model, batch = load(args.model, text)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {str(error).splitlines()[0]}")
    if batch.size(1) < 2:
        parser.error(f"{args.text} has fewer than two tokens")

    reports = reports_for(model, batch, args.recipe or [*RECIPES])
    if args.json != "-":
        print(f"{args.model}, on {batch.numel()} tokens\n\n{markdown(rows_of(reports))}")
    if args.json:
        text = json.dumps({name: _for_json(report) for name, report in reports.items()}, indent=1)
        print(text) if args.json == "-" else Path(args.json).write_text(text + "\n")
    if args.plot:
        _plot(reports, [name for name, _ in model.named_parameters()], args.plot)


def default_text() -> str:
    from pydoc_data.topics import topics

    return " ".join(topics["objects"].split() + topics["execmodel"].split())


def load(name: str, text: str) -> tuple[Any, Tensor]:
    """The model in fp32, and the start of the text as a batch."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    context = min(_CONTEXT, getattr(model.config, "max_position_embeddings", _CONTEXT), len(tokens))
    rows = min(_WINDOWS, len(tokens) // max(context, 1))
    batch = torch.tensor(tokens[: rows * context], dtype=torch.long).view(rows, context)
    return torch.nn.Module.to(model, device), batch.to(device)


def reports_for(model: Any, batch: Tensor, recipes: list[str]) -> dict[str, AccuracyReport]:
    def run(model: Any) -> Any:
        return model(batch, labels=batch)

    return {r: check_accuracy(model, run, Float8CommConfig.from_recipe_name(r)) for r in recipes}


def rows_of(reports: dict[str, AccuracyReport]) -> list[Row]:
    return [
        {
            "recipe": name,
            "loss, change in %": 100 * (report.loss / report.exact_loss - 1),
            "KL": report.kl,
            "top token changed, %": 100 * (report.top1_changed or 0.0),
            "gradient SNR, dB": report.gradient_snr,
            "worst parameter": report.layers[0].name,
        }
        for name, report in reports.items()
    ]


def _for_json(report: AccuracyReport) -> dict[str, Any]:
    """JSON has no infinity, so the SNR of what is exact is null."""

    def finite(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            k: None if isinstance(v, float) and not math.isfinite(v) else v
            for k, v in fields.items()
        }

    return finite(asdict(report)) | {"layers": [finite(layer._asdict()) for layer in report.layers]}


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
