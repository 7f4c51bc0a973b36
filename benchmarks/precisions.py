"""Quantize one model to every named precision and trellis, and compare them in a Markdown table and a plot.

    python benchmarks/precisions.py quality -m HuggingFaceTB/SmolLM2-135M-Instruct --dataset wiki.test.raw
    python benchmarks/precisions.py speed -m HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/precisions.py report -m HuggingFaceTB/SmolLM2-135M-Instruct --plot precisions.png

The row `default` is ns-quantize's file with no flags, which is calibrated. All others are rounded to nearest, so
that they compare formats alone.

The work folder keeps the model files and results.json, so the passes can run at different times: only `speed` needs a
quiet machine. Each pass ends with the table and the plot of all results so far. A file is made only if it is
missing, so use a new folder after a change to the quantizer.
"""

import json
from pathlib import Path
from typing import Any

import click
from precisions_report import markdown, plot

import nspeed
from nspeed.cli.common import Command, note, progress_bar
from nspeed.paths import checked_output, model_name
from nspeed.quantize.weight_types import GGML_PRECISIONS, PRECISIONS, TRELLISES
from nspeed.tools.bench.run import Sweep, benchmark
from nspeed.tools.inspect import inspect_model
from nspeed.utils.files import atomic_file
from nspeed.utils.system import chosen_isa, cpu_name, thread_count

REFERENCE = "f32"
OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    **{name: {"method": "rtn", "weight_dtype": name} for name in ("int4", *TRELLISES)},
    **{name: {"method": "rtn", "precision": name} for name in (*PRECISIONS, *GGML_PRECISIONS)},
}
NAMES = [REFERENCE, *OPTIONS]
POSITIVE = click.IntRange(min=1)


class WorkFolder:
    """One model's files, and its results: each precision's size, and each pass's settings and rows."""

    def __init__(self, folder: Path, model: str, threads: int | None) -> None:
        self.folder, self.model, self.threads = folder, model, threads
        self._path = folder / "results.json"
        try:
            self.results: dict[str, Any] = json.loads(self._path.read_text())
            holds = self.results["model"]
        except FileNotFoundError:
            self.results, holds = {"model": model, "sizes": {}}, model
        except (ValueError, KeyError, TypeError):
            raise nspeed.InputError(f"{self._path} does not hold this script's results. Use another --work.") from None
        if holds != model:
            raise nspeed.InputError(f"{folder} holds the results of {holds}. Use another --work for {model}.")

    def file(self, name: str) -> str:
        path = self.folder / f"{name}.gguf"
        # A file that the results do not list may come from anywhere.
        if not path.exists() or name not in self.results["sizes"]:
            source = self.model if name == REFERENCE else self.file(REFERENCE)
            note(f"Writing {path}")
            self.folder.mkdir(parents=True, exist_ok=True)
            if name == REFERENCE:
                nspeed.convert_model(source, path)
            else:
                nspeed.quantize_model(source, path, threads=self.threads, **OPTIONS[name])
            report = inspect_model(path)
            self.results["sizes"][name] = {"mb": report.file_bytes / 1e6, "bits": report.bits_per_weight}
            self.save()
        return str(path)

    def start(self, step: str, settings: dict[str, Any], names: list[str]) -> dict[str, Any]:
        """The pass's record. Rows that were measured in different ways must not share a table."""
        record: dict[str, Any] = self.results.get(step, {"settings": settings, "rows": {}})
        if record["settings"] != settings and not record["rows"].keys() <= set(names):
            raise nspeed.InputError(
                f"{self._path} has {step} results for {record['settings']}. Use those settings, measure all of "
                f"{','.join(record['rows'])} again, or use another --work."
            )
        return record | {"settings": settings}

    def save(self, **records: dict[str, Any]) -> None:
        self.results |= records
        data = json.dumps(self.results, indent=1).encode()
        with atomic_file(self._path, len(data)) as write:
            write(data)


def measure_quality(work: WorkFolder, names: list[str], dataset: str, ctx_size: int, chunks: int) -> None:
    record = work.start("quality", {"dataset": dataset, "ctx_size": ctx_size, "chunks": chunks}, names)
    files = [work.file(name) for name in names]
    note("Measuring quality")
    # In one call the reference runs once, and its logits serve every file.
    with progress_bar("Measuring") as progress:
        results = nspeed.perplexity(
            files, reference=work.file(REFERENCE), threads=work.threads, progress=progress, **record["settings"]
        )
    record["rows"] |= {name: vars(result) for name, result in zip(names, results, strict=True)}
    work.save(quality=record)


def measure_speed(work: WorkFolder, names: list[str], prompt_tokens: int, new_tokens: int, runs: int) -> None:
    threads = thread_count(work.threads)
    settings = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "runs": runs, "threads": threads}
    record = work.start("speed", settings | {"cpu": cpu_name(), "isa": chosen_isa()}, names)
    files = [work.file(name) for name in names]
    note("Measuring speed")
    sweep = Sweep(prompt_tokens=[prompt_tokens], new_tokens=[new_tokens], threads=[threads], iterations=runs)
    with progress_bar("Measuring") as progress:
        record["rows"] |= dict(zip(names, benchmark(files, sweep, progress)["results"], strict=True))
    work.save(speed=record)


def parse_names(ctx: click.Context, param: click.Parameter, value: str | None) -> list[str]:
    choice = click.Choice(NAMES, case_sensitive=False)
    return (
        NAMES if value is None else list(dict.fromkeys(choice(name.strip(), param, ctx) for name in value.split(",")))
    )


@click.command(
    cls=Command, help=(__doc__ or "").replace("\n\n    ", "\n\n\b\n    "), context_settings={"show_default": True}
)
@click.argument("passes", nargs=-1, required=True, type=click.Choice(["quality", "speed", "report"]))
@click.option("-m", "--model", required=True, help="A hub id or a checkpoint folder.")
@click.option("--work", "folder", type=click.Path(path_type=Path), help="[default: <model>-precisions]")
@click.option("--only", "names", metavar="NAME,...", callback=parse_names, help="Measure only these.")
@click.option("--dataset", metavar="FILE", help="The text of the quality pass.")
@click.option("-c", "--ctx_size", type=click.IntRange(min=2), default=512, help="Tokens in a window.")
@click.option("--chunks", type=POSITIVE, default=4, help="Windows.")
@click.option("-p", "prompt_tokens", type=POSITIVE, default=256, help="Prompt tokens of the speed pass.")
@click.option("-n", "new_tokens", type=POSITIVE, default=32, help="New tokens of the speed pass.")
@click.option("-r", "runs", type=POSITIVE, default=3, help="Timed runs, after an untimed one.")
@click.option("-t", "--threads", type=POSITIVE, help="[default: the physical cores]")
@click.option("--plot", "plot_file", type=click.Path(path_type=Path), help="[default: precisions.png in --work]")
def main(
    passes: tuple[str, ...],
    model: str,
    folder: Path | None,
    names: list[str],
    dataset: str | None,
    ctx_size: int,
    chunks: int,
    prompt_tokens: int,
    new_tokens: int,
    runs: int,
    threads: int | None,
    plot_file: Path | None,
) -> None:
    work = WorkFolder(folder or Path(f"{model_name(model)}-precisions"), model, threads)
    if plot_file is not None:
        checked_output(plot_file, dataset)
    if "quality" in passes:
        if dataset is None:
            raise click.UsageError("The quality pass needs a text: --dataset FILE.")
        measure_quality(work, names, dataset, ctx_size, chunks)
    if "speed" in passes:
        measure_speed(work, names, prompt_tokens, new_tokens, runs)
    if not work.results.keys() & {"quality", "speed"}:
        raise nspeed.InputError(f"{work.folder} has no results yet. Run the quality or the speed pass.")
    print(markdown(work.results))
    plot_file = plot_file or work.folder / "precisions.png"
    plot(work.results, plot_file)
    note(f"Wrote {plot_file}")


if __name__ == "__main__":
    main()
