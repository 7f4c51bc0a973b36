"""Measures prefill and decode speed as llama-bench does: separate runs on random tokens, with nothing reused.

This file repeats the runs of timing.py for each combination of a `Sweep`, and makes a row of figures of each.
"""

import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from nspeed import ir
from nspeed.api.load import load, model_path, open_model_file
from nspeed.errors import InputError, OptionError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Progress, progress_counter
from nspeed.media.images import read_image
from nspeed.runtime.cache.cache_type import CACHE_BYTES
from nspeed.runtime.engine import BaseEngine, Engine, require_output
from nspeed.runtime.fusion import Attention
from nspeed.runtime.graph import Plan, plan_nodes
from nspeed.runtime.model import Model
from nspeed.runtime.multimodal.options import GivenMedia
from nspeed.tools.bench.timing import MediaBatch, RandomBatch, joined_prompt, transcription
from nspeed.utils.platform.memory import peak_rss_mb, reset_peak_rss
from nspeed.utils.system import cpu_name, measure_limits

T = TypeVar("T")
_Tick: TypeAlias = Callable[[int], None]  # Counts finished runs.


@dataclass(frozen=True)
class Sweep:
    """Every combination of the lists is measured. A count of 0 prompt or new tokens skips that phase."""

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
    mmproj: str | None = None
    audio: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.mmproj is not None and not self.images:
            raise OptionError("--mmproj applies only with --image. Leave it out.")
        if self.image_size is not None and not self.images:
            raise OptionError("--image_size applies only with --image. Leave it out.")
        if not any(self.prompt_tokens) and not any(self.new_tokens):
            raise OptionError("With no prompt tokens and no new tokens there is nothing to measure. Raise -p or -n.")

    @property
    def runs_per_engine(self) -> int:
        phases = len(set(self.prompt_tokens) - {0}) + len(self.beams) * len(set(self.new_tokens) - {0})
        return len(self.depths) * len(self.batch_sizes) * phases * (self.warmups + self.iterations)


@dataclass(frozen=True)
class _Runs(Generic[T]):
    results: list[T]
    seconds: float  # This and the profile are the mean of a run.
    profile: dict[str, float]
    peak_rss_mb: float | None


_Laps = _Runs[list[float]]  # For each run, the seconds of each token that it picked.


@dataclass(frozen=True)
class Traffic:
    weight_bytes: int  # What a decode step reads. It counts one token's experts, so a batch reads more.
    caches: tuple[tuple[int, int], ...]  # For each attention layer, a token's bytes and the most tokens that it sees.
    prompt_token_operations: int  # In matmuls. A multiply and an add are two.

    def cache_bytes(self, depth: int, steps: int) -> float:
        """What a sequence reads of its cache in a step, as the mean of the steps that follow `depth` tokens."""
        lengths = range(depth + 1, depth + steps + 1)
        return sum(size * min(length, window) for size, window in self.caches for length in lengths) / max(steps, 1)


def benchmark(models: Sequence[str], sweep: Sweep, progress: Progress | None = None) -> dict[str, Any]:
    """The document that `ns-bench --json` prints. docs/evaluation.md explains its fields."""
    thread_counts = sweep.threads or (None,)
    given = _media(sweep)
    paths = [model_path(model, progress=progress) for model in models]
    for model, path in zip(models, paths, strict=True):
        _check_fits(model, path, sweep)

    tick = progress_counter(progress, len(models) * len(thread_counts) * sweep.runs_per_engine)
    results, most_threads = [], 1
    for (model, path), threads in itertools.product(zip(models, paths, strict=True), thread_counts):
        with ExitStack() as stack:
            with open_model_file(path) as file:
                engine, loaded = _load(file, threads, sweep, given)
                stack.callback(engine.close)
                common = {"model": model, "file_mb": file.nbytes / 1e6, "threads": engine.threads}
                if loaded and engine.encoder and engine.encoder.feature_width:
                    rows = _speech_rows(loaded, sweep, tick)
                else:
                    rows = _text_rows(engine, loaded, given, traffic(file, engine.memory_dtype), sweep, tick)
            isa, ranks, most_threads = engine.isa, engine.ranks, max(most_threads, engine.threads)
            results += [common | row for row in rows]
    # Last, because its buffer of 1 GB would otherwise count as a model's peak memory where that cannot be reset.
    limits = {**measure_limits(most_threads), "threads": most_threads}
    return {"isa": isa, "cpu": cpu_name(), "ranks": ranks, "limits": limits, "results": results}


def _media(sweep: Sweep) -> GivenMedia:
    items = {"image": [read_image(source) for source in sweep.images], "audio": list(sweep.audio)}
    options = {} if sweep.image_size is None else {"image_size": sweep.image_size}
    return GivenMedia({medium: some for medium, some in items.items() if some}, options)


def _load(file: ModelFile, threads: int | None, sweep: Sweep, given: GivenMedia) -> tuple[BaseEngine, Model | None]:
    """Only beam search and media need the tokenizer, so a file whose tokenizer is unknown can be measured too."""
    options: dict[str, Any] = {"memory_dtype": sweep.memory_dtype, "pin_threads": sweep.pin_threads, "numa": sweep.numa}
    if max(sweep.beams) > 1 or given.items:
        model = load(file.path, threads=threads, prefix_cache=False, mmproj=sweep.mmproj, **options)
        return model.engine, model
    return Engine(file, threads=threads, **options), None


def _check_fits(model: str, path: Path, sweep: Sweep) -> None:
    with open_model_file(path) as file:
        require_output(file.graph.output, ir.LOGITS)
        context, encoder = file.graph.context_length, file.graph.encoder
    if encoder and ir.find(encoder.nodes, "features"):
        if not sweep.audio:
            raise InputError(f"{model} transcribes speech. Give it a recording with --audio.")
        return
    needed = max(*sweep.depths, int(max(sweep.beams) > 1)) + max(*sweep.prompt_tokens, *sweep.new_tokens)
    if needed > context:
        raise InputError(
            f"This needs a context of {needed} tokens, and {model} has {context}. Lower -p, -n or --depth."
        )


def _repeat(engine: BaseEngine, run: Callable[[], T], sweep: Sweep, tick: _Tick) -> _Runs[T]:
    reset_peak_rss()
    for _ in range(sweep.warmups):
        run()
        tick(1)
    results, start = [], time.perf_counter()
    with ExitStack() as stack:
        totals = stack.enter_context(engine.profile()) if sweep.profile else {}
        for _ in range(sweep.iterations):
            results.append(run())
            tick(1)
    seconds = (time.perf_counter() - start) / len(results)
    return _Runs(results, seconds, {kind: spent / len(results) for kind, spent in totals.items()}, peak_rss_mb())


def _latency_fields(laps: Sequence[float]) -> dict[str, float | None]:
    return {f"p{rank}_ms": 1000 * float(np.percentile(laps, rank)) if laps else None for rank in (50, 90, 99)}


def _media_tokens(model: Model, given: GivenMedia, sweep: Sweep) -> int:
    ids = joined_prompt(model, given, [0]).ids[:-1]
    counted, context = len(ids) - model.engine.leading(ids), model.engine.context_length
    if (needed := counted + max(sweep.depths) + max(*sweep.prompt_tokens, *sweep.new_tokens)) > context:
        raise InputError(f"With its media, this needs a context of {needed} tokens, and {model.path} has {context}.")
    return len(ids)


def _text_rows(
    engine: BaseEngine, model: Model | None, given: GivenMedia, costs: Traffic, sweep: Sweep, tick: _Tick
) -> Iterator[dict[str, Any]]:
    extra = _media_tokens(model, given, sweep) if model and given.items else 0

    def new_batch(size: int, depth: int) -> closing[RandomBatch]:
        return closing(MediaBatch(model, given, size, depth) if model and extra else RandomBatch(engine, size, depth))

    for depth, batch_size in itertools.product(sweep.depths, sweep.batch_sizes):
        with ExitStack() as stack:
            batch = stack.enter_context(new_batch(batch_size, depth))
            prefills = {
                n: _repeat(engine, partial(batch.prefill, n), sweep, tick) for n in set(sweep.prompt_tokens) - {0}
            }
            if extra:
                # A step costs the same whatever the cache holds, so random tokens stand in for the media's rows.
                batch.close()
                filled = min(depth + extra, engine.context_length - max(sweep.new_tokens))
                batch = stack.enter_context(new_batch(batch_size, filled * any(sweep.new_tokens)))
            decodes = {}
            for beams, new in itertools.product(sweep.beams, set(sweep.new_tokens) - {0}):
                run = partial(batch.search, model, beams) if model and beams > 1 else batch.decode
                decodes[beams, new] = _repeat(engine, partial(run, new), sweep, tick)
        for prompt, new, beams in itertools.product(sweep.prompt_tokens, sweep.new_tokens, sweep.beams):
            prefill, decode = prefills.get(prompt), decodes.get((beams, new))
            phases = {name: runs for name, runs in (("prefill", prefill), ("decode", decode)) if runs}
            if not phases:
                continue
            # Beams share their prompt's pages, and most of the rest.
            step_bytes = costs.weight_bytes + batch_size * costs.cache_bytes(depth + extra, new)
            yield {
                "batch_size": batch_size,
                "num_beams": beams,
                "depth": depth,
                "prompt_tokens": prompt,
                "new_tokens": new,
                **_rate_fields(
                    "prefill", prefill, (prompt + extra) * batch_size, "gops", costs.prompt_token_operations
                ),
                "first_token_ms": prefill and 1000 * statistics.median(map(sum, prefill.results)),
                **(_media_fields(prefill, extra) if extra else {}),
                **_rate_fields("decode", decode, new * batch_size, "gb_s", step_bytes / batch_size),
                **_latency_fields([lap for laps in decode.results for lap in laps] if decode else []),
                "peak_rss_mb": max((runs.peak_rss_mb for runs in phases.values() if runs.peak_rss_mb), default=None),
                **({"profile": {name: _profile(runs) for name, runs in phases.items()}} if sweep.profile else {}),
            }


def _rate_fields(phase: str, runs: _Laps | None, tokens: int, unit: str, per_token: float) -> dict[str, float | None]:
    """The median of tokens per second, its spread, and the same rate in billions of operations or bytes."""
    names = (f"{phase}_tokens_s", f"{phase}_spread", f"{phase}_{unit}")
    if runs is None:
        return dict.fromkeys(names)
    rates = [tokens / sum(laps) for laps in runs.results]
    rate = statistics.median(rates)
    return dict(zip(names, (rate, (max(rates) - min(rates)) / rate, rate * per_token / 1e9), strict=True))


def _media_fields(runs: _Laps | None, tokens: int) -> dict[str, float | None]:
    encode_ms = 1000 * statistics.median(laps[0] for laps in runs.results) if runs else None
    return {"media_tokens": tokens, "encode_ms": encode_ms, "prefill_gops": None}  # Operations leave the towers out.


def _profile(runs: _Laps) -> dict[str, float]:
    return {**runs.profile, "between ops": runs.seconds - sum(runs.profile.values())}


def _share(file: ModelFile, node: ir.Node, role: str) -> float:
    """The part of a node's weight that one token goes through."""
    if node.definition.weights[role] not in (ir.WeightUse.EXPERT_IN, ir.WeightUse.EXPERT_OUT):
        return 1.0
    return int(node.attrs["used"]) / math.prod(file.weights[node.weights[role]].shape[:-2])


def _caches(plan: Plan, memory_dtype: str, context: int) -> Iterator[tuple[int, int]]:
    layers = {op.out: op for op in plan.fused_ops if isinstance(op, Attention)}
    scale_bytes = 4 if memory_dtype.startswith("int8") else 0  # Other types' scales are hardly ever read.
    for index, layer in layers.items():
        attrs = layer.node.attrs
        owner = layers[attrs.get("owner", index)]
        stored = [plan.views[value].width for value in owner.node.inputs[1 : 2 if owner.values_in_keys else 3]]
        size = CACHE_BYTES[memory_dtype] * sum(stored) + scale_bytes * attrs["kv_heads"] * len(stored)
        yield size, attrs.get("window", context)


def traffic(file: ModelFile, memory_dtype: str) -> Traffic:
    decoder = file.graph.entries[ir.DECODER]
    nodes = decoder.nodes
    widths = ir.infer_widths(decoder, {name: weight.shape for name, weight in file.weights.items()})
    # A lookup reads one row of its table. A table that is also the output head counts through that use.
    read = {
        name: _share(file, node, role)
        for node in nodes
        for role, name in node.weights.items()
        if node.definition.weights[role] is not ir.WeightUse.TABLE
    }
    plan = plan_nodes(nodes, widths, decoder.outputs[ir.LOGITS], lambda _name: None)
    # What follows the last layer with a state runs only for a prompt's last token.
    stateful = [at for at, node in enumerate(nodes) if node.definition.state in (ir.State.KV_CACHE, ir.State.RECURRENT)]
    storing = set(stateful) - ir.cache_owners(nodes, stateful).keys()
    uses = [pair for at in ir.ancestors(nodes, storing) for pair in nodes[at].weight_uses]
    matrices = [name for name, use in uses if use.is_linear or use is ir.WeightUse.ROUTER]
    return Traffic(
        round(sum(file.weights[name].data_bytes * share for name, share in read.items())),
        tuple(_caches(plan, memory_dtype, file.graph.context_length)),
        round(sum(2 * math.prod(file.weights[name].shape) * read[name] for name in matrices)),
    )


def _speech_rows(model: Model, sweep: Sweep, tick: _Tick) -> Iterator[dict[str, Any]]:
    """Each figure is the median over the runs, and a run covers all recordings."""
    if sweep.images:
        model.media.require("image")
    lists = ("prompt_tokens", "new_tokens", "depths", "batch_sizes")
    if any(tuple(getattr(sweep, name)) != getattr(Sweep, name) for name in lists):
        logging.getLogger("nspeed").warning(
            "-p, -n, --depth and --batch_size are not used for a speech model: the recording sets its work."
        )
    for beams in sweep.beams:
        runs = _repeat(model.engine, partial(transcription, model, sweep.audio, beams), sweep, tick)
        row: dict[str, Any] = {"batch_size": 1, "depth": 0, "num_beams": beams, "peak_rss_mb": runs.peak_rss_mb}
        for name in runs.results[0][0]:
            values = [value for figures, _ in runs.results if (value := figures[name]) is not None]
            row[name] = statistics.median_low(values) if values else None
        row |= _latency_fields([lap for _, laps in runs.results for lap in laps])
        yield row | ({"profile": {"speech": runs.profile}} if sweep.profile else {})
