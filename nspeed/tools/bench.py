"""Measures prefill and decode speed as llama-bench does: separate runs on random tokens, with nothing reused."""

import functools
import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nspeed import ir
from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Progress
from nspeed.media.images import read_image
from nspeed.model import load, model_path, open_model_file
from nspeed.runtime.engine import Engine
from nspeed.runtime.hardware import cpu_name, measure_limits
from nspeed.runtime.media_options import Given
from nspeed.runtime.model import Model
from nspeed.tools.bench_media import MediaBatch, joined_prompt
from nspeed.tools.bench_runs import Batch, peak_rss_mb, reset_peak_rss
from nspeed.tools.bench_speech import speech_row
from nspeed.tools.traffic import Traffic, traffic

_Tick: TypeAlias = Callable[[], None]


@dataclass(frozen=True)
class Sweep:
    """Every combination of the lists is measured. A count of 0 prompt or new tokens skips that half."""

    prompt_tokens: Sequence[int] = (512,)
    new_tokens: Sequence[int] = (64,)
    depths: Sequence[int] = (0,)
    batch_sizes: Sequence[int] = (1,)
    threads: Sequence[int] = ()
    iterations: int = 3
    warmups: int = 1
    profile: bool = False
    beams: Sequence[int] = (1,)
    memory_dtype: str = "auto"
    pin_threads: bool = False
    numa: str = "off"
    images: Sequence[Any] = ()
    image_size: int | None = None
    audio: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.image_size is not None and not self.images:
            raise OptionError("--image_size applies only with --image. Leave it out.")
        if not any(self.prompt_tokens) and not any(self.new_tokens):
            raise OptionError("With no prompt tokens and no new tokens there is nothing to measure. Raise -p or -n.")

    @property
    def runs_per_engine(self) -> int:
        halves = len(set(self.prompt_tokens) - {0}) + len(self.beams) * len(set(self.new_tokens) - {0})
        return len(self.depths) * len(self.batch_sizes) * halves * (self.warmups + self.iterations)


@dataclass(frozen=True)
class _Half:
    """The timed runs of one prefill or one decode. `laps` has each run's seconds per token that it picked."""

    tokens: int
    laps: list[list[float]]
    peak_rss_mb: float | None
    profile: dict[str, float]

    @property
    def rates(self) -> list[float]:
        return [self.tokens / sum(run) for run in self.laps]


def benchmark(models: Sequence[str], sweep: Sweep, progress: Progress | None = None) -> dict[str, Any]:
    """The document that `ns-bench --json` prints. docs/commands.md explains its fields."""
    thread_counts = sweep.threads or (None,)
    given = _media(sweep)
    paths = [model_path(model, progress=progress) for model in models]
    for model, path in zip(models, paths, strict=True):
        _check_fits(model, path, sweep)

    finished = itertools.count(1)
    total = len(models) * len(thread_counts) * sweep.runs_per_engine

    def tick() -> None:
        if progress:
            progress(next(finished), total)

    results, most_threads = [], 1
    for (model, path), threads in itertools.product(zip(models, paths, strict=True), thread_counts):
        engine, loaded = _load(path, threads, sweep, given)
        with closing(engine):
            with open_model_file(path) as file:
                common = {"model": model, "file_mb": file.nbytes / 1e6, "threads": engine.threads}
                if loaded and loaded.speech:
                    rows = _speech_rows(loaded, given, sweep, tick)
                else:
                    rows = _rows(engine, loaded, given, traffic(file, engine.memory_dtype), sweep, tick)
            isa, ranks, most_threads = engine.isa, engine.ranks, max(most_threads, engine.threads)
            results += [common | row for row in rows]
    # Last, because its buffer of 1 GB would otherwise count as a model's peak memory where that cannot be reset.
    limits = {**measure_limits(most_threads), "threads": most_threads}
    return {"isa": isa, "cpu": cpu_name(), "ranks": ranks, "limits": limits, "results": results}


def _media(sweep: Sweep) -> Given:
    items = {"image": [read_image(source) for source in sweep.images], "audio": list(sweep.audio)}
    options = {} if sweep.image_size is None else {"image_size": sweep.image_size}
    return Given({medium: some for medium, some in items.items() if some}, options)


def _load(path: Path, threads: int | None, sweep: Sweep, given: Given) -> tuple[Engine, Model | None]:
    """Only beam search and media need the tokenizer, so a file whose tokenizer is unknown can be measured too."""
    options: dict[str, Any] = {"memory_dtype": sweep.memory_dtype, "pin_threads": sweep.pin_threads, "numa": sweep.numa}
    if max(sweep.beams) > 1 or given.items:
        model = load(path, threads=threads, prefix_cache=False, **options)
        return model.engine, model
    with open_model_file(path) as file:
        return Engine(file, threads=threads, **options), None


def _check_fits(model: str, path: Path, sweep: Sweep) -> None:
    with open_model_file(path) as file:
        context, encoder = file.graph.context_length, file.graph.entries.get(ir.ENCODER)
    if encoder and any(node.op == "features" for node in encoder.nodes):
        if not sweep.audio:
            raise InputError(f"{model} transcribes speech. Give it a recording with --audio.")
        return
    needed = max(*sweep.depths, int(max(sweep.beams) > 1)) + max(*sweep.prompt_tokens, *sweep.new_tokens)
    if needed > context:
        raise InputError(
            f"This needs a context of {needed} tokens, and {model} has {context}. Lower -p, -n or --depth."
        )


def _measure(batch: Batch, run: Callable[[int], list[float]], count: int, sweep: Sweep, tick: _Tick) -> _Half:
    def counted() -> list[float]:
        laps = run(count)
        tick()
        return laps

    reset_peak_rss()
    for _ in range(sweep.warmups):
        counted()
    with batch.engine.profile() if sweep.profile else nullcontext(None) as seconds:
        start = time.perf_counter()
        laps = [counted() for _ in range(sweep.iterations)]
        elapsed = time.perf_counter() - start
    totals = {**seconds, "between ops": elapsed - sum(seconds.values())} if seconds else {}
    return _Half(count * batch.size, laps, peak_rss_mb(), {kind: spent / len(laps) for kind, spent in totals.items()})


def _media_tokens(model: Model, given: Given, sweep: Sweep) -> int:
    ids = joined_prompt(model, given, [0]).ids[:-1]
    counted, context = len(ids) - model.engine.leading(ids), model.engine.context_length
    if (needed := counted + max(sweep.depths) + max(*sweep.prompt_tokens, *sweep.new_tokens)) > context:
        raise InputError(f"With its media, this needs a context of {needed} tokens, and {model.path} has {context}.")
    return len(ids)


def _speech_rows(model: Model, given: Given, sweep: Sweep, tick: _Tick) -> Iterator[dict[str, Any]]:
    if "image" in given.items:
        model.media.require("image")
    lists = ("prompt_tokens", "new_tokens", "depths", "batch_sizes")
    if any(tuple(getattr(sweep, name)) != getattr(Sweep, name) for name in lists):
        logging.getLogger("nspeed").warning(
            "-p, -n, --depth and --batch_size are not used for a speech model: the recording sets its work."
        )
    for beams in sweep.beams:
        yield speech_row(model, sweep.audio, beams, (sweep.warmups, sweep.iterations), sweep.profile, tick)


def _rows(
    engine: Engine, model: Model | None, given: Given, costs: Traffic, sweep: Sweep, tick: _Tick
) -> Iterator[dict[str, Any]]:
    extra = _media_tokens(model, given, sweep) if model and given.items else 0
    for depth, batch_size in itertools.product(sweep.depths, sweep.batch_sizes):
        with ExitStack() as stack:
            batch = MediaBatch(model, given, batch_size, depth) if model and extra else Batch(engine, batch_size, depth)
            stack.callback(batch.close)
            prefills = {n: _measure(batch, batch.prefill, n, sweep, tick) for n in set(sweep.prompt_tokens) - {0}}
            if model and extra:
                prefills = {n: replace(half, tokens=(n + extra) * batch_size) for n, half in prefills.items()}
                # A step costs the same whatever the cache holds, so random tokens stand in for the media's rows.
                batch.close()
                filled = min(depth + extra, engine.context_length - max(sweep.new_tokens))
                batch = stack.enter_context(
                    closing(MediaBatch(model, given, batch_size, filled * any(sweep.new_tokens)))
                )
            decodes = {}
            for beams, new in itertools.product(sweep.beams, set(sweep.new_tokens) - {0}):
                run = functools.partial(batch.search, model, beams) if model and beams > 1 else batch.decode
                decodes[beams, new] = _measure(batch, run, new, sweep, tick)
        for prompt, new, beams in itertools.product(sweep.prompt_tokens, sweep.new_tokens, sweep.beams):
            halves = {"prefill": prefills.get(prompt), "decode": decodes.get((beams, new))}
            measured = {name: half for name, half in halves.items() if half}
            if not measured:
                continue
            # Beams share their prompt's pages, and most of the rest.
            step_bytes = costs.weight_bytes + batch_size * costs.cache_bytes(depth + extra, new)
            yield {
                "batch_size": batch_size,
                "num_beams": beams,
                "depth": depth,
                "prompt_tokens": prompt,
                "new_tokens": new,
                **_prefill_fields(halves["prefill"], costs.prompt_token_operations),
                **(_media_fields(halves["prefill"], extra) if extra else {}),
                **_decode_fields(halves["decode"], step_bytes / batch_size),
                "peak_rss_mb": max((half.peak_rss_mb for half in measured.values() if half.peak_rss_mb), default=None),
                **({"profile": {name: half.profile for name, half in measured.items()}} if sweep.profile else {}),
            }


def _prefill_fields(half: _Half | None, operations_per_token: int) -> dict[str, float | None]:
    names = ("prefill_tokens_s", "prefill_spread", "prefill_gops", "first_token_ms")
    if half is None:
        return dict.fromkeys(names)
    rate = statistics.median(half.rates)
    first_token_ms = 1000 * statistics.median(sum(run) for run in half.laps)
    return dict(zip(names, (rate, _spread(half.rates), rate * operations_per_token / 1e9, first_token_ms), strict=True))


def _media_fields(half: _Half | None, tokens: int) -> dict[str, float | None]:
    encode_ms = 1000 * statistics.median(run[0] for run in half.laps) if half else None
    return {"media_tokens": tokens, "encode_ms": encode_ms, "prefill_gops": None}  # Operations leave the towers out.


def _decode_fields(half: _Half | None, bytes_per_token: float) -> dict[str, float | None]:
    names = ("decode_tokens_s", "decode_spread", "decode_gb_s", "p50_ms", "p90_ms", "p99_ms")
    if half is None:
        return dict.fromkeys(names)
    rate = statistics.median(half.rates)
    percentiles = (1000 * np.percentile(half.laps, [50, 90, 99])).tolist()
    return dict(zip(names, (rate, _spread(half.rates), rate * bytes_per_token / 1e9, *percentiles), strict=True))


def _spread(rates: Sequence[float]) -> float:
    return (max(rates) - min(rates)) / statistics.median(rates)
