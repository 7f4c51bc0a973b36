"""Draw the ratios in the first table of docs/performance.md, so that its figures are written down only once.

python benchmarks/chart.py docs/performance.md docs/performance.png
"""

import argparse
import itertools
from pathlib import Path

from matplotlib.figure import Figure


def first_table(text: str) -> list[dict[str, str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), text.splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    header, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    rows = first_table(args.page.read_text(encoding="utf-8"))[::-1]
    figure = Figure(figsize=(8, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if row["Work"].startswith("Prefill") else "#e08a2e" for row in rows]
    labels = [f"{row['Work']} ({row['File']})" for row in rows]
    axes.bar_label(axes.barh(labels, [float(row["Ratio"]) for row in rows], color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("nspeed's tokens per second over the best peer's")
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()
