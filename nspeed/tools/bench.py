"""Measures prefill and decode speed as llama-bench does: separate runs on random tokens, with nothing reused."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Progress
from nspeed.ir import DECODER, infer_widths
from nspeed.model import model_path, open_model_file
from nspeed.runtime.engine import Engine, Feed
from nspeed.runtime.hardware import cpu_name, default_threads, measure_limits, thread_count

_CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1, "fp8_e5m2": 1}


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

    def __post_init__(self) -> None:
        if not any(self.prompt_tokens) and not any(self.new_tokens):
            raise OptionError("With no prompt tokens and no new tokens there is nothing to measure. Raise -p or -n.")

    @property
    def runs_per_engine(self) -> int:
        halves = len(set(self.prompt_tokens) - {0}) + len(set(self.new_tokens) - {0})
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


@dataclass(frozen=True)
class _Traffic:
    """The bytes that one decode step has to read."""

    weights: int
    per_cached_token: int


def benchmark(models: Sequence[str], sweep: Sweep, progress: Progress | None = None) -> dict[str, Any]:
    """The document that `ns-bench --json` prints. docs/commands.md explains its fields."""
    thread_counts = sweep.threads or (default_threads(),)
    paths = [model_path(model, progress=progress) for model in models]
    for model, path in zip(models, paths, strict=True):
        _check_fits(model, path, sweep)

    finished = itertools.count(1)
    total = len(models) * len(thread_counts) * sweep.runs_per_engine

    def tick() -> None:
        if progress:
            progress(next(finished), total)

    results = []
    for (model, path), threads in itertools.product(zip(models, paths, strict=True), thread_counts):
        engine, file_bytes = _load_engine(path, threads)
        with closing(engine):
            isa = engine.isa
            common = {"model": model, "file_mb": file_bytes / 1e6, "threads": engine.threads}
            results += [common | row for row in _rows(engine, _traffic(path, engine), sweep, tick)]
    # Last, because its buffer of 1 GB would otherwise count as a model's peak memory where that cannot be reset.
    limits = measure_limits(max(thread_counts))
    return {"isa": isa, "cpu": cpu_name(), "limits": {**limits, "threads": max(thread_counts)}, "results": results}


def _load_engine(path: Path, threads: int) -> tuple[Engine, int]:
    """Random tokens need no tokenizer, so a file whose tokenizer is unknown can be measured too."""
    with open_model_file(path) as file:
        file.retile(thread_count(threads))
        return Engine(file, threads=threads), file.nbytes


def _check_fits(model: str, path: Path, sweep: Sweep) -> None:
    with open_model_file(path) as file:
        context = file.graph.context_length
    needed = max(sweep.depths) + max(*sweep.prompt_tokens, *sweep.new_tokens)
    if needed > context:
        raise InputError(
            f"This needs a context of {needed} tokens, and {model} has {context}. Lower -p, -n or --depth."
        )


def _traffic(path: Path, engine: Engine) -> _Traffic:
    with open_model_file(path) as file:
        decoder = file.graph.entries[DECODER]
        widths = infer_widths(decoder, {name: weight.shape for name, weight in file.weights.items()})
        # A lookup reads one row of its table. A table that is also the output head counts through that use.
        read = {name for node in decoder.nodes if node.op != "embed" for name in node.weights.values()}
        cached = sum(widths[source] for node in decoder.nodes if node.op == "attention" for source in node.inputs[1:])
        return _Traffic(sum(file.weights[name].data_bytes for name in read), cached * _CACHE_BYTES[engine.memory_dtype])


def _rows(engine: Engine, traffic: _Traffic, sweep: Sweep, tick: Callable[[], None]) -> Iterator[dict[str, Any]]:
    for depth, batch_size in itertools.product(sweep.depths, sweep.batch_sizes):
        batch = _Batch(engine, batch_size, depth, sweep, tick)
        prefills = {count: batch.measure(batch.prefill, count) for count in set(sweep.prompt_tokens) - {0}}
        decodes = {count: batch.measure(batch.decode, count) for count in set(sweep.new_tokens) - {0}}
        batch.release()
        for prompt, new in itertools.product(sweep.prompt_tokens, sweep.new_tokens):
            halves = {"prefill": prefills.get(prompt), "decode": decodes.get(new)}
            measured = {name: half for name, half in halves.items() if half}
            if not measured:
                continue
            step_bytes = traffic.weights + batch_size * (depth + (new + 1) / 2) * traffic.per_cached_token
            yield {
                "batch_size": batch_size,
                "depth": depth,
                "prompt_tokens": prompt,
                "new_tokens": new,
                **_prefill_fields(halves["prefill"]),
                **_decode_fields(halves["decode"], step_bytes / batch_size),
                "peak_rss_mb": max((half.peak_rss_mb for half in measured.values() if half.peak_rss_mb), default=None),
                **({"profile": {name: half.profile for name, half in measured.items()}} if sweep.profile else {}),
            }


def _prefill_fields(half: _Half | None) -> dict[str, float | None]:
    names = ("prefill_tokens_s", "prefill_spread", "first_token_ms")
    if half is None:
        return dict.fromkeys(names)
    first_token_ms = 1000 * statistics.median(sum(run) for run in half.laps)
    return dict(zip(names, (statistics.median(half.rates), _spread(half.rates), first_token_ms), strict=True))


def _decode_fields(half: _Half | None, bytes_per_token: float) -> dict[str, float | None]:
    names = ("decode_tokens_s", "decode_spread", "decode_gb_s", "p50_ms", "p90_ms", "p99_ms")
    if half is None:
        return dict.fromkeys(names)
    rate = statistics.median(half.rates)
    percentiles = (1000 * np.percentile(half.laps, [50, 90, 99])).tolist()
    return dict(zip(names, (rate, _spread(half.rates), rate * bytes_per_token / 1e9, *percentiles), strict=True))


def _spread(rates: Sequence[float]) -> float:
    return (max(rates) - min(rates)) / statistics.median(rates)


class _Batch:
    """Sequences that each hold `depth` random tokens. They share no pages, so the caches of the CPU get no help."""

    def __init__(self, engine: Engine, size: int, depth: int, sweep: Sweep, tick: Callable[[], None]) -> None:
        self._engine, self._depth, self._sweep, self._tick = engine, depth, sweep, tick
        self._random = np.random.default_rng()
        self._sequences = [engine.new_sequence() for _ in range(size)]
        if depth:
            self.prefill(depth)

    def _tokens(self, count: int) -> list[int]:
        tokens: list[int] = self._random.integers(self._engine.vocab_size, size=count).tolist()
        return tokens

    def prefill(self, count: int) -> list[float]:
        prompts = [self._tokens(count) for _ in self._sequences]
        start = time.perf_counter()
        for sequence, prompt in zip(self._sequences, prompts, strict=True):
            self._engine.extend(sequence, prompt).argmax()
        return [time.perf_counter() - start]

    def decode(self, count: int) -> list[float]:
        tokens = self._tokens(len(self._sequences))
        times = [time.perf_counter()]
        for _ in range(count):
            feeds = [Feed(sequence, [token]) for sequence, token in zip(self._sequences, tokens, strict=True)]
            tokens = self._engine.step(feeds).argmax(axis=1).tolist()
            times.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(times)]

    def measure(self, work: Callable[[int], list[float]], count: int) -> _Half:
        def run() -> list[float]:
            laps = work(count)
            for sequence in self._sequences:
                sequence.truncate(self._depth)
            self._tick()
            return laps

        _reset_peak_rss()
        for _ in range(self._sweep.warmups):
            run()
        with self._engine.profile() if self._sweep.profile else nullcontext(None) as seconds:
            laps = [run() for _ in range(self._sweep.iterations)]
        profile = {kind: spent / len(laps) for kind, spent in (seconds or {}).items()}
        return _Half(count * len(self._sequences), laps, _peak_rss_mb(), profile)

    def release(self) -> None:
        for sequence in self._sequences:
            sequence.release()


def _reset_peak_rss() -> None:
    """Linux can forget the peak so far, so that a large model does not count against the ones after it."""
    if sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _peak_rss_mb() -> float | None:
    if sys.platform == "linux":
        # Unlike getrusage, this leaves out the peak of the program that started us.
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(fields["VmHWM"].split()[0]) * 1024 / 1e6 if "VmHWM" in fields else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return None
