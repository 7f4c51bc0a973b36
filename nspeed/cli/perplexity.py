"""ns-perplexity."""

import math
from pathlib import Path
from typing import Any

import click
from click import option

from nspeed.cli.common import encoding_option, heading, json_option, note, print_json, print_table, progress_bar
from nspeed.cli.flags import PATH, Words, comma_list, count_option, file_option, model_option
from nspeed.cli.loading import MEMORY_DTYPES, ParallelCommand, load_flag
from nspeed.tools import perplexity as perplexity_report
from nspeed.tools.perplexity import PerplexityResult, perplexity

# Heading, field and format.
_COLUMNS = (
    ("Model", "model", ""),
    ("Cache", "memory_dtype", ""),
    ("Context", "ctx_size", "d"),
    ("Tokens", "tokens", "d"),
    ("Perplexity", "perplexity", ".4f"),
    ("Std. error", "stderr", ".4f"),
)
_REFERENCE_COLUMNS = (
    ("Reference", "reference_perplexity", ".4f"),
    ("KL", "kl", "#.4g"),
    ("Top-1", "top1_agreement", ".2%"),
)


class _ListsCommand(ParallelCommand):
    """Lets a flag that may be repeated also take several values in a row, as in `--ctx_size 256 512`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = {name.replace("-", "_") for param in self.params if param.multiple for name in param.opts}
        spelled: list[str] = []
        flag, has_value = "", False
        for arg in args:
            if arg.startswith("-"):
                flag = arg.partition("=")[0] if arg.startswith("--") else arg[:2]
                has_value = arg != flag
            else:
                if has_value and flag.replace("-", "_") in lists:
                    spelled.append(flag)
                has_value = True
            spelled.append(arg)
        return super().parse_args(ctx, spelled)


@click.command(
    "perplexity",
    cls=_ListsCommand,
    examples=["ns-perplexity -m small.gguf --reference owner/name --dataset test.jsonl"],
)
@model_option(
    "--quantized_weight_path", "models", metavar="MODEL...", multiple=True, help="Files, folders or hub names."
)
@file_option(
    "--dataset",
    "--dataset_name",
    required=True,
    help="Text or chats: a text, JSON, CSV or Parquet file, or a hub data set.",
)
@option("--reference", type=PATH, metavar="MODEL", help="Also give KL divergence from this model, and top-1 agreement.")
@count_option("--chunks", help="Windows to score.  [default: all]")
@option(
    "-o",
    "--output",
    "--out",
    "out",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Write ppl_data.json and ppl.png there.",
)
@load_flag("threads", "--n_threads")
@json_option
@heading("The data set")
@option("--text_field", metavar="NAME", help="The rows' field.  [default: text, or the only one with strings]")
@option("--dataset_config", metavar="NAME", help="A hub data set's config.")
@option("--split", metavar="NAME", help="A hub data set's split.  [default: test, validation or the only one]")
@encoding_option
@heading("Scoring")
@option(
    "-c",
    "--ctx_size",
    metavar="N...",
    multiple=True,
    callback=comma_list(click.INT),
    help="Tokens in a window.  [default: 512]",
)
@option(
    "--score",
    type=click.Choice(["all", "second_half"], case_sensitive=False),
    default="all",
    show_default=True,
    help="The tokens of a window that count. llama-perplexity counts the second half.",
)
@option(
    "--memory_dtype",
    type=Words(*MEMORY_DTYPES),
    metavar="TYPE...",
    multiple=True,
    default=["auto"],
    show_default=True,
    callback=comma_list(click.STRING),
    help=f"The KV cache's types: {', '.join(MEMORY_DTYPES)}.",
)
@load_flag("tokenizer", metavar="SOURCE", help="A hub id, folder or tokenizer.json to replace the models' own.")
@option("--model_name", hidden=True)
def command(models: tuple[str, ...], out: Path | None, model_name: str | None, as_json: bool, **options: Any) -> None:
    """Measure perplexity, and the distance from a reference model.

    Every combination of model, cache type and context size is measured.
    """
    if model_name is not None and models:
        note("--model_name is not needed: a model file holds its own tokenizer.")
    elif model_name is not None:
        models = (model_name,)
    if not models:
        raise click.UsageError("Name the models to measure: -m MODEL...")
    if out is not None:
        perplexity_report.check_folder(out, options["dataset"])
    with progress_bar("Measuring") as progress:
        results = perplexity(models, progress=progress, **options)

    left_out = {"ctx_size", "chunks", "memory_dtype", "threads"}  # Each result shows these, or does not depend on them.
    report = perplexity_report.document(results, {name: options[name] for name in sorted(options.keys() - left_out)})
    # A long run's results reach whichever of the two places can take them.
    try:
        if as_json:
            print_json(report)
        else:
            _print_table(results, _COLUMNS if options["reference"] is None else _COLUMNS + _REFERENCE_COLUMNS)
    finally:
        if out is not None:
            perplexity_report.save(out, report)
            note(f"Wrote {out / perplexity_report.DATA_NAME} and {out / perplexity_report.PLOT_NAME}.")


def _print_table(results: list[PerplexityResult], columns: tuple[tuple[str, str, str], ...]) -> None:
    def cell(value: object, spec: str) -> str:
        return "-" if isinstance(value, float) and math.isnan(value) else format(value, spec)

    rows = [[cell(getattr(result, field), spec) for _, field, spec in columns] for result in results]
    print_table([heading for heading, _, _ in columns], rows, text_columns=2)
