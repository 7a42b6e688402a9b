"""One output form: Markdown tables on the screen and in the docs, CSV, JSON and plots."""

import argparse
import csv
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from harness import ROOT

from float8comm.cli.measure import Row, markdown


class Plot(NamedTuple):
    """Bars, or lines over a logarithmic axis if ``x`` is a number."""

    x: str
    y: str
    series: str | None = None


class Table(NamedTuple):
    name: str  # in the docs it stands between <!-- name --> and <!-- end -->
    title: str
    rows: list[Row]
    plot: Plot | None = None


def report(args: argparse.Namespace, tables: Iterable[Table]) -> None:
    done = []
    for table in tables:
        print(f"\n{table.title}\n\n{markdown(table.rows)}", flush=True)
        done.append(table)
        if args.docs:
            _put_in_docs(table)
    rows = [{"table": table.name} | row for table in done for row in table.rows]
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")
    if args.csv:
        with args.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
            writer.writeheader()
            writer.writerows(rows)
    if args.plot:
        _draw([table for table in done if table.plot], args.plot)


def _put_in_docs(table: Table) -> None:
    pattern = re.compile(f"(<!-- {table.name} -->\n).*?(<!-- end -->)", re.DOTALL)
    pages = [
        page
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        if pattern.search(text := page.read_text()) or f"plots/{table.name}.png" in text
    ]
    if not pages:
        print(f"(no page of the manual shows the table {table.name})")
    for page in pages:
        text = pattern.sub(lambda m: f"{m[1]}{markdown(table.rows)}\n{m[2]}", page.read_text())
        page.write_text(text)
        if f"plots/{table.name}.png" in text:
            _draw([table], ROOT / "docs" / "plots" / f"{table.name}.png")


def _draw(tables: list[Table], path: Path) -> None:
    if not tables:
        sys.exit("these tables have no plot")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("plots need matplotlib; pip install matplotlib")
    figure = Figure(figsize=(8, 3.8 * len(tables)), layout="constrained")
    for table, (axes,) in zip(tables, figure.subplots(len(tables), squeeze=False), strict=True):
        _draw_one(table, axes)
    figure.savefig(path, dpi=100)


def _draw_one(table: Table, axes: Any) -> None:
    x, y, by = table.plot
    series: dict[Any, list[Row]] = {}
    for row in table.rows:
        series.setdefault(row.get(by), []).append(row)
    labels = list(dict.fromkeys(row[x] for row in table.rows))
    is_line, width = not isinstance(labels[0], str), 0.8 / len(series)
    for index, (name, rows) in enumerate(series.items()):
        values = [row[y] for row in rows]
        if is_line:
            axes.semilogx([row[x] for row in rows], values, marker="o", label=name)
        else:
            places = [labels.index(row[x]) - 0.4 + (index + 0.5) * width for row in rows]
            axes.bar_label(axes.barh(places, values, width, label=name), fmt="%.3g", fontsize=7)
    if is_line:
        axes.set(xlabel=x, ylabel=y)
        axes.set_xticks(labels, [f"{label:,}" for label in labels], fontsize=8)
        axes.minorticks_off()
    else:
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xlabel=y, ylim=(len(labels) - 0.5, -0.5))
        axes.margins(x=0.1)  # room for the labels, whose minus signs would hide in the axis
    if "speed-up" in y:
        (axes.axhline if is_line else axes.axvline)(1, color="grey", linewidth=1)
    if by:
        axes.legend(title=by, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_title(table.title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
