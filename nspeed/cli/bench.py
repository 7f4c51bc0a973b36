"""ns-bench."""

import itertools
import operator
from typing import Any

import click
from click import option

from nspeed.cli.common import heading, json_option, print_json, print_table, profile_lines, progress_bar
from nspeed.cli.flags import PATH, Flag, comma_list, count_option, file_option, model_option, switch
from nspeed.cli.loading import ParallelCommand, load_flag
from nspeed.runtime.engine import NUMA_MODES
from nspeed.tools.bench.run import Sweep, benchmark

# Each phase has its own table, so that it fits in 80 columns. A column is a heading, a field and a format.
_CASE = (("-t", "threads", "d"), ("Batch", "batch_size", "d"), ("Depth", "depth", "d"))
_PEAK = ("RSS MB", "peak_rss_mb", ".0f")
_TABLES = {
    "prefill": (
        ("Prompt", "prompt_tokens", "d"),
        *_CASE,
        ("Tok/s", "prefill_tokens_s", ".1f"),
        ("Spread", "prefill_spread", ".0%"),
        ("GOPS", "prefill_gops", ".0f"),
        ("First ms", "first_token_ms", ".0f"),
        _PEAK,
    ),
    "decode": (
        ("New", "new_tokens", "d"),
        *_CASE,
        ("Beams", "num_beams", "d"),
        ("Tok/s", "decode_tokens_s", ".1f"),
        ("Spread", "decode_spread", ".0%"),
        ("GB/s", "decode_gb_s", ".1f"),
        ("p50", "p50_ms", ".1f"),
        ("p90", "p90_ms", ".1f"),
        ("p99", "p99_ms", ".1f"),
        _PEAK,
    ),
    "speech": (
        _CASE[0],
        ("Beams", "num_beams", "d"),
        ("Audio s", "audio_s", ".1f"),
        ("Total s", "total_s", ".2f"),
        ("Real time", "times_real_time", ".1f"),
        ("First ms", "first_token_ms", ".0f"),
        ("Tok/s", "decode_tokens_s", ".1f"),
        _PEAK,
    ),
}
# With images, these take the places of others.
_MEDIA_COLUMNS = {"prefill_spread": ("Media", "media_tokens", "d"), "prefill_gops": ("Encode ms", "encode_ms", ".0f")}


def _counts(*names: str, least: int, default: str | None, help: str) -> Flag:
    """A flag that takes a comma list of whole numbers, and may be repeated."""

    def parse(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[int, ...]:
        numbers = comma_list(click.INT)(ctx, param, values)
        return tuple(dict.fromkeys(click.IntRange(min=least)(number, param, ctx) for number in numbers))

    defaults = [default] if default else []
    return option(
        *names, metavar="N,...", multiple=True, default=defaults, show_default=bool(default), callback=parse, help=help
    )


@click.command("bench", cls=ParallelCommand, examples=["ns-bench -m model.gguf -p 512 -n 64 -t 4,8"])
@click.argument("more_models", type=PATH, metavar="", nargs=-1)
@model_option("models", metavar="MODEL...", multiple=True, help="Files, folders or hub names.")
@_counts("-p", "prompt_tokens", least=0, default="512", help="Prompt tokens; 0 skips prefill.")
@_counts("-n", "new_tokens", least=0, default="64", help="New tokens; 0 skips decode.")
@_counts("-t", "--threads", "threads", least=1, default=None, help="Threads.  [default: the physical cores]")
@json_option
@heading("Runs")
@_counts("--depth", "depths", least=0, default="0", help="Tokens in the cache when a run starts.")
@_counts("--batch_size", "batch_sizes", least=1, default="1", help="Sequences at once.")
@_counts("--num_beams", "beams", least=1, default="1", help="Beams for each sequence.")
@count_option("--num_iter", "iterations", default=Sweep.iterations, show_default=True, help="Timed runs.")
@count_option(
    "--num_warmup",
    "warmups",
    type=click.IntRange(min=0),
    default=Sweep.warmups,
    show_default=True,
    help="Untimed runs.",
)
@switch("--profile", help="Also give the time of each kind of fused op.")
@heading("Images and sound")
@option("--image", "images", type=PATH, metavar="PATH|URL", multiple=True, help="Begin each prompt with this image.")
@count_option("--image_size", help="The edge that it is scaled to, or that of a square as large.")
@load_flag("mmproj")
@file_option("--audio", multiple=True, help="Transcribe this recording, or begin each prompt with it.")
@heading("Memory and threads")
@load_flag("memory_dtype", metavar=None, default="auto", help="The KV cache's type.")
@load_flag("pin_threads")
@option("--numa", type=click.Choice(NUMA_MODES), default="off", help="Spread the weights over the NUMA nodes.")
def command(models: tuple[str, ...], more_models: tuple[str, ...], as_json: bool, **sweep: Any) -> None:
    """Measure prefill and decode speed.

    Every combination of the lists is measured, on random tokens. Rates are medians, and totals over the batch.
    """
    if not models and not more_models:
        raise click.UsageError("Name the models to measure: -m MODEL...")
    with progress_bar("Measuring") as progress:
        report = benchmark(models + more_models, Sweep(**sweep), progress)
    if as_json:
        print_json(report)
        return

    limits = report["limits"]
    print(f"{report['cpu']}, {report['isa']} kernels")
    if report["ranks"] > 1:
        print(f"{report['ranks']} ranks. Rates are totals; threads, limits and memory are those of rank 0.")
    print(f"Limits at -t {limits['threads']}: {limits['read_gb_s']:.1f} GB/s read, {limits['int8_gops']:.0f} int8 GOPS")
    for model, phase in itertools.product(dict.fromkeys(models + more_models), _TABLES):
        _print_phase(phase, [row for row in report["results"] if row["model"] == model])


def _print_phase(phase: str, results: list[dict[str, Any]]) -> None:
    columns = _TABLES[phase]
    if phase == "prefill" and "media_tokens" in results[0]:
        columns = tuple(_MEDIA_COLUMNS.get(column[1], column) for column in columns)
    # A prefill is in one result for each kind of decode, and the other way round. It is shown once.
    case = operator.itemgetter(*(field for _, field, spec in columns if spec == "d"))
    if ("audio_s" in results[0]) != (phase == "speech"):
        return
    rate = "times_real_time" if phase == "speech" else f"{phase}_tokens_s"
    rows = list({case(row): row for row in results if row[rate] is not None}.values())
    if not rows:
        return
    units = "; percentiles in ms" if phase == "decode" else ""
    print(f"\n{phase.title()}: {rows[0]['model']} ({rows[0]['file_mb']:,.1f} MB){units}")
    cells = [["-" if row[field] is None else format(row[field], spec) for _, field, spec in columns] for row in rows]
    print_table([heading for heading, _, _ in columns], cells, text_columns=0)
    for number, row in enumerate(rows, 1):
        if "profile" in row:
            print("\n".join([f"\nOne run of row {number}:", *profile_lines(row["profile"][phase])]))
