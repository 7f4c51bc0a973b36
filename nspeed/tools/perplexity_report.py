"""Perplexity results as a JSON document, and as the files ppl_data.json and ppl.png."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nspeed.errors import InputError
from nspeed.paths import PathLike, checked_output
from nspeed.tools.perplexity import PerplexityResult
from nspeed.utils.files import atomic_file

DATA_NAME = "ppl_data.json"
PLOT_NAME = "ppl.png"


def document(results: Sequence[PerplexityResult], settings: Mapping[str, str | None]) -> dict[str, Any]:
    """What `ns-perplexity --json` prints. JSON has no NaN or infinity, so those become null."""
    rows = [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
        for row in map(dataclasses.asdict, results)
    ]
    return {**settings, "results": rows}


def check_folder(folder: Path, dataset: PathLike) -> None:
    """Refuse, before any work is done and without creating it, a folder that cannot take the files."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"Cannot write into {folder}: {nearest} is not a folder. Give --out a folder's name.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write into {folder}: {nearest} is read-only. Choose another folder.")
    if nearest == folder:
        for name in (DATA_NAME, PLOT_NAME):
            checked_output(folder / name, dataset)


def save(folder: Path, report: dict[str, Any]) -> None:
    from nspeed.tools.perplexity_plot import png  # Only a plot pays for importing matplotlib.

    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / DATA_NAME, (json.dumps(report, indent=2) + "\n").encode())
    _write(folder / PLOT_NAME, png(report))


def _write(path: Path, data: bytes) -> None:
    with atomic_file(path, len(data)) as write:
        write(data)
