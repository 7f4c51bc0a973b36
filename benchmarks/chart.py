"""Draw speed against quality from the first table of docs/performance.md, so that its figures are written only once.

    python benchmarks/chart.py docs/performance.md docs/performance.png

The table is compare.py's first, with --kl. Each of its columns of rates gets a panel.
"""

import argparse
import itertools
import math
import re
from pathlib import Path

from matplotlib.figure import Figure

FILE_COLUMNS = ("Program", "File", "MB", "KL")
COLOURS = ("#2a6fb0", "#e08a2e", "#3d9462", "#8a5bab", "#777777")
MARKERS = "osD^v"


def first_table(text: str) -> list[dict[str, str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), text.splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    header, _, *rows = ([cell.strip(" *`") for cell in line.strip()[1:-1].split("|")] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def draw(rows: list[dict[str, str]]) -> Figure:
    """A program has a colour, and each of its files a shape. Points lie too close for labels of their own."""
    works = [column for column in rows[0] if column not in FILE_COLUMNS]
    programs = list(dict.fromkeys(row["Program"] for row in rows))
    lines = math.ceil(len(works) / 2)
    figure = Figure(figsize=(9, 0.7 + 2.6 * lines), layout="constrained")
    legend = {}
    for number, work in enumerate(works, 1):
        axes = figure.add_subplot(lines, 2, number)
        for row in rows:
            # A file that was not timed at this work has no figure.
            if rate := re.match(r"[\d,.]+", row[work]):
                files = [other for other in rows if other["Program"] == row["Program"]]
                style = {"color": COLOURS[programs.index(row["Program"])], "marker": MARKERS[files.index(row)]}
                point = axes.scatter(float(row["KL"]), float(rate[0].replace(",", "")), s=55, **style)
                legend[f"{row['Program']}, {row['File']}, {row['MB']} MB"] = point
        axes.set(title=f"{work}, tokens per second", xlabel="KL divergence from the original (less is better)")
        axes.set(xlim=(0, 1.1 * max(float(row["KL"]) for row in rows)), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    draw(first_table(args.page.read_text(encoding="utf-8"))).savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()
