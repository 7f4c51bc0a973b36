"""The results of precisions.py as a Markdown table and a plot."""

import math
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch
from matplotlib.ticker import LogLocator, NullFormatter

from nspeed.paths import model_name
from nspeed.quantize.weight_types import GGML_PRECISIONS

Row = dict[str, Any]

# Heading, field and format.
COLUMNS = (
    ("MB", "mb", ",.1f"),
    ("Bits per weight", "bits", ".2f"),
    ("KL", "kl", ".4f"),
    ("Top-1", "top1_agreement", ".1%"),
    ("Perplexity", "perplexity", ".2f"),
    ("Prefill tokens/s", "prefill_tokens_s", ",.0f"),
    ("Decode tokens/s", "decode_tokens_s", ".1f"),
)
COLOURS = {"nspeed's formats": "#0072b2", "ggml's types": "#e69f00", "The default": "#009e73", "Unquantized": "0.55"}


def measured_rows(results: dict[str, Any]) -> list[Row]:
    """Each precision that a pass has measured, the smallest first."""
    quality, speed = (results.get(step, {}).get("rows", {}) for step in ("quality", "speed"))
    rows = [
        {"name": name, **size, **quality.get(name, {}), **speed.get(name, {})}
        for name, size in results["sizes"].items()
        if name in quality or name in speed
    ]
    return sorted(rows, key=lambda row: (round(row["mb"], 1), row["name"]))


def captions(results: dict[str, Any]) -> list[str]:
    lines = [f"{model_name(results['model'])}."]
    if quality := results.get("quality"):
        row = next(iter(quality["rows"].values()))
        text = Path(quality["settings"]["dataset"]).name
        lines[0] += f" Quality: {row['chunks']} windows of {row['ctx_size']} tokens of {text}, against f32."
    if speed := results.get("speed"):
        line = (
            "Speed: {cpu}, {isa} kernels, -t {threads}; medians of {runs} runs of {prompt_tokens} prompt tokens "
            "and of {new_tokens} new tokens."
        )
        lines.append(line.format_map(speed["settings"]))
    return lines


def markdown(results: dict[str, Any]) -> str:
    lines = [*captions(results), "", f"| Precision | {' | '.join(heading for heading, _, _ in COLUMNS)} |"]
    lines.append("|---|" + "--:|" * len(COLUMNS))
    for row in measured_rows(results):
        cells = [format(row[field], spec) if field in row else "" for _, field, spec in COLUMNS]
        lines.append(f"| `{row['name']}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def colour(row: Row) -> str:
    kind = "ggml's types" if row["name"] in GGML_PRECISIONS else "nspeed's formats"
    return COLOURS[{"default": "The default", "f32": "Unquantized"}.get(row["name"], kind)]


def plot(results: dict[str, Any], path: Path) -> None:
    """Many points nearly coincide, so the names stand in a column in order of KL, each with a line to its point."""
    rows = sorted(measured_rows(results), key=lambda row: row["kl"] if is_placed(row) else 0)
    with mpl.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((12, 2.6 + 0.2 * len(rows)), layout="constrained")
        quality, names, prefill, decode = figure.subplots(1, 4, width_ratios=[5, 1.5, 2, 2])
        draw_quality(quality, [row for row in rows if is_placed(row)])
        draw_speed(prefill, rows, "prefill_tokens_s", "Prefill, tokens/s")
        draw_speed(decode, rows, "decode_tokens_s", "Decode, tokens/s")
        names.set(ylim=prefill.get_ylim(), xlim=(0, 1))
        names.axis("off")
        for index, row in enumerate(rows):
            names.text(0, index, row["name"], va="center", in_layout=False)
            if is_placed(row):
                ends = (row["mb"], row["kl"]), (-0.03, index), quality.transData, names.transData
                figure.add_artist(ConnectionPatch(*ends, color=colour(row), alpha=0.45, lw=0.6, in_layout=False))
        handles = [quality.scatter([], [], color=value, label=kind) for kind, value in COLOURS.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
        figure.suptitle("\n".join(captions(results)), size=10)
        figure.savefig(path, dpi=110)


def is_placed(row: Row) -> bool:
    """The reference's KL of 0 has no place on a logarithmic axis."""
    return bool(0 < row.get("kl", 0) < math.inf)


def draw_quality(axes: Axes, rows: list[Row]) -> None:
    axes.set(xlabel="File size, MB", ylabel="KL divergence from f32 (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    if not rows:
        axes.set(xticks=[], yticks=[])
        return
    axes.scatter([row["mb"] for row in rows], [row["kl"] for row in rows], 28, [colour(row) for row in rows])
    axes.set_yscale("log")
    left, right = axes.get_xlim()
    axes.set_xlim(left, right + 0.15 * (right - left))  # Room for the lines to fan out.
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="0.93")
    axes.set_axisbelow(True)


def draw_speed(axes: Axes, rows: list[Row], field: str, title: str) -> None:
    rates = [row.get(field, 0) for row in rows]
    bars = axes.barh(range(len(rows)), rates, 0.7, color=[colour(row) for row in rows])
    axes.bar_label(bars, [f"{rate:,.0f}" if rate else "not measured" for rate in rates], padding=2, size=8)
    axes.set(xlabel=title, xticks=[], yticks=[], xlim=(0, 1.25 * max(rates) or 1), ylim=(-0.6, len(rows) - 0.4))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
