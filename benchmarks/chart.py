"""Draw speed against quality from the first table of docs/performance.md, so that its figures are written only once.

python benchmarks/chart.py docs/performance.md docs/performance.png
"""

import argparse
import itertools
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"nspeed": "#2a6fb0", "llama.cpp": "#e08a2e"}


def first_table(text: str) -> list[dict[str, str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), text.splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    header, _, *rows = ([cell.strip(" *`") for cell in line.strip("|").split("|")] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    rows = first_table(args.page.read_text(encoding="utf-8"))
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, work in zip(figure.subplots(1, 2), ("Prefill", "Decode"), strict=True):
        for row in rows:
            point, colour = (float(row["KL"]), float(row[work].split()[0])), COLOURS[row["Program"]]
            axes.scatter(*point, color=colour)
            label = f"{row['Program']}\n{row['File']}\n{row['MB']} MB"
            axes.annotate(
                label, point, (0, -7), textcoords="offset points", ha="center", va="top", color=colour, size=8
            )
        axes.set(title=f"{work}, tokens per second", xlabel="KL divergence from the original (less is better)")
        axes.set(xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(0, 1.15 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()
