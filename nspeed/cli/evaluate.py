"""ns-eval."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click import option

from nspeed.api.load import load
from nspeed.cli.common import encoding_option, heading, json_option, print_json, print_table, progress_bar
from nspeed.cli.flags import comma_list, count_option, model_option, switch
from nspeed.cli.loading import MEMORY_DTYPES, ParallelCommand, load_flag, take_load_options
from nspeed.tools.evaluate import evaluate, load_tasks

_PATH = click.Path(path_type=Path)


@click.command("eval", cls=ParallelCommand, examples=["ns-eval -m model.gguf --tasks arc_easy,piqa --limit 200"])
@model_option(required=True, help="A file, a folder, a hub name or an ONNX export.")
@option(
    "--tasks",
    metavar="NAME,...",
    multiple=True,
    callback=comma_list(click.STRING),
    help="The harness's tasks, patterns or YAML files.",
)
@count_option("--limit", help="Only the first N examples of each task.")
@switch("--chat", "--apply_chat_template", "chat", help="Apply the model's chat template.")
@load_flag("threads")
@json_option
@heading("Tasks")
@option("--lambada", metavar="FILE", type=_PATH, help="Run LAMBADA on this file's passages.")
@encoding_option
@option("--include_path", metavar="DIR", type=_PATH, multiple=True, help="A folder with tasks of your own.")
@count_option("--num_fewshot", type=click.IntRange(min=0), help="Solved examples before each question.")
@option("--system", "--system_instruction", "system", metavar="TEXT", help="An instruction before each prompt.")
@switch("--confirm_run_unsafe_code", "unsafe_code", help="Allow tasks that run generated code.")
@switch("--samples", help="With --json, add each example's prompts, answers and scores.")
@heading("Running")
@count_option("--batch_size", default=16, show_default=True, help="Examples in a step.")
@load_flag("context_length", help="Longer prompts lose their start.  [default: all]")
@load_flag("memory_dtype", help=f"The KV cache: {', '.join(MEMORY_DTYPES)}.")
@load_flag("provider")
def command(
    model: str,
    tasks: tuple[str, ...],
    lambada: Path | None,
    encoding: str | None,
    include_path: tuple[Path, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure accuracy with lm-evaluation-harness."""
    names = [name for name in tasks if name]
    if not names and lambada is None:
        raise click.UsageError("Say what to measure: --tasks NAME,... or --lambada FILE.")
    if settings["samples"] and not as_json:
        raise click.UsageError("--samples needs --json.")
    if encoding is not None and lambada is None:
        raise click.UsageError("--encoding applies only to the file of --lambada. Leave it out.")
    if include_path and not names:
        raise click.UsageError("--include_path needs --tasks, to say which of its tasks to run.")
    # Otherwise the datasets library reports each load to a server, even that of a local file.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    with progress_bar("Preparing the model") as progress:
        loaded = load(model, progress=progress, **take_load_options(settings))
    with loaded:
        most = None if settings["num_fewshot"] else settings["limit"]  # Solved examples come from the whole file.
        found = load_tasks(names, lambada=lambada, encoding=encoding, include_paths=include_path, most_passages=most)
        results = evaluate(loaded, found, **settings)

    rows = list(_rows(results))
    if as_json:
        samples = {"samples": _plain(results["samples"])} if settings["samples"] else {}
        print_json({"model": model, "results": _plain(rows), **samples})
    else:
        headers = ("Task", "Metric", "Filter", "Shots", "Examples", "Value", "Std. error")
        print_table(headers, ([_cell(value) for value in row.values()] for row in rows), text_columns=3)


def _rows(results: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The harness keys a task's values as "metric,filter" and "metric_stderr,filter"."""
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, comma, kind = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                stderr = values.get(f"{metric}_stderr,{kind}")
                yield {
                    "task": task,
                    "metric": metric,
                    "filter": kind,
                    "num_fewshot": results["n-shot"].get(task),
                    "examples": results["n-samples"].get(task, {}).get("effective", values.get("sample_len")),
                    "value": value,
                    "stderr": None if isinstance(stderr, str) else stderr,
                }


def _plain(value: object) -> Any:
    """As JSON can hold it: a task's documents and scores may be any objects, and a perplexity may be infinite."""
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text, parse_constant=lambda name: None)


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else str(value)
