"""Draws a perplexity report: a row for each model, and in it a point for each context size."""

import io
import os
import textwrap
import warnings
from pathlib import PurePath
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

# Names are drawn as they are: `$` starts no formula, whatever the user's own matplotlib settings say.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
_MARKERS = "osD^v<>P"
_LOG_SPAN = 10  # Values that differ by a larger factor get a logarithmic axis.
_LABEL_WIDTH = 48

_Row = tuple[str, str]  # A model and its cache type.


def png(report: dict[str, Any]) -> bytes:
    image = io.BytesIO()
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(report).savefig(image, format="png", dpi=130)
    return image.getvalue()


def draw(report: dict[str, Any]) -> Figure:
    results = report["results"]
    rows = list(dict.fromkeys((result["model"], result["memory_dtype"]) for result in results))
    sizes = sorted({result["ctx_size"] for result in results})
    labels = _labels(rows)
    panels = {"perplexity": "Perplexity ± standard error"}
    if report["reference"] is not None:
        panels |= {"kl": "KL divergence, in nats per token", "top1_agreement": "Top-1 agreement"}

    row_lines = max(len(sizes), *(label.count("\n") + 1 for label in labels))
    width = 3 + 0.09 * min(_LABEL_WIDTH, max(map(len, labels))) + 3.4 * len(panels)
    with mpl.rc_context(_STYLE):
        figure = Figure((width, 1.9 + len(rows) * (0.16 + 0.2 * row_lines)), layout="constrained")
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (field, title) in zip(all_axes, panels.items(), strict=True):
            _panel(axes, results, rows, sizes, field)
            axes.set_xlabel(title)
        all_axes[0].set_yticks(range(len(rows)), labels)
        all_axes[0].set_ylim(len(rows) - 0.5, -0.5)
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
        title = f"{PurePath(report['dataset']).name}, scoring {report['score'].replace('_', ' ')}"
        if report["reference"] is not None:
            title += f", against {PurePath(report['reference']).name}"
        figure.suptitle(textwrap.fill(_drawable(title), int(8 * width)))
    return figure


def _panel(axes: Axes, results: list[dict[str, Any]], rows: list[_Row], sizes: list[int], field: str) -> None:
    finite = [result for result in results if result[field] is not None]
    spec = {"perplexity": ".5g", "kl": ".3g", "top1_agreement": ".1%"}[field]
    for index, size in enumerate(sizes):
        points = [result for result in finite if result["ctx_size"] == size]
        offset = 0.85 * ((index + 0.5) / len(sizes) - 0.5)
        x = [point[field] for point in points]
        y = [rows.index((point["model"], point["memory_dtype"])) + offset for point in points]
        errors = [(point["stderr"] or 0) if field == "perplexity" else 0 for point in points]
        marker = _MARKERS[index % len(_MARKERS)]
        axes.errorbar(x, y, xerr=errors, fmt=marker, markersize=5, label=f"Context {size}")
        for value, error, height in zip(x, errors, y, strict=True):
            place = (value + error, height)
            axes.annotate(format(value, spec), place, (6, 0), textcoords="offset points", va="center", size=8)

    values = np.array([result[field] for result in finite])
    if field == "top1_agreement":
        axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%" if value <= 1.0001 else "")
    elif len(values) and 0 < _LOG_SPAN * values.min() < values.max():
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=6))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    if axes.get_xscale() == "linear":
        axes.locator_params("x", nbins=5)
    # Room on the right for the numbers.
    scale = axes.xaxis.get_transform()
    left, right = scale.transform(axes.get_xlim())
    axes.set_xlim(*scale.inverted().transform([left, right + 0.2 * (right - left)]))
    for row in range(0, len(rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.grid(axis="x", color="0.85")
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)


def _labels(rows: list[_Row]) -> list[str]:
    """Names without their folders if they stay distinct, and with the cache type if a model has several."""
    models = {model for model, _ in rows}
    short = len({PurePath(model).name for model in models}) == len(models)
    names = [PurePath(model).name or model if short else model for model, _ in rows]
    if len(models) < len(rows):
        names = [f"{name}, {dtype} cache" for name, (_, dtype) in zip(names, rows, strict=True)]
    return [textwrap.fill(_drawable(name), _LABEL_WIDTH) for name in names]


def _drawable(name: str) -> str:
    """A file's name may hold bytes that are no text."""
    return os.fsencode(name).decode(errors="replace")
