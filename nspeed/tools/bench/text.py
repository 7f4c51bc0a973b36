"""The rows of a text model: its timed prefills and decodes, and the figures that come of them."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nspeed import ir
from nspeed.errors import InputError
from nspeed.formats.model_file import ModelFile
from nspeed.runtime.engine import Engine
from nspeed.runtime.model import Model
from nspeed.runtime.multimodal.options import GivenMedia
from nspeed.tools.bench.sweep import Sweep, Tick
from nspeed.tools.bench.timing import Batch, MediaBatch, joined_prompt, peak_rss_mb, reset_peak_rss

_CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1, "fp8_e5m2": 1}
_PRODUCTS = ("linear", "head_linear", "experts")


@dataclass(frozen=True)
class Traffic:
    weight_bytes: int  # That a decode step reads. Of experts, only one token's count, so a batch reads more.
    caches: tuple[tuple[int, int], ...]  # For each attention layer, a token's bytes and the most tokens that it sees.
    prompt_token_operations: int  # In matmuls. A multiply and an add are two.

    def cache_bytes(self, depth: int, steps: int) -> float:
        """What a sequence reads of its cache in a step, as the mean of the steps that follow `depth` tokens."""
        lengths = range(depth + 1, depth + steps + 1)
        return sum(size * min(length, window) for size, window in self.caches for length in lengths) / max(steps, 1)


def _share(file: ModelFile, node: ir.Node, role: str) -> float:
    """The part of a node's weight that one token goes through."""
    if node.op != "experts" or role in ("router", "bias"):
        return 1.0
    return int(node.attrs["used"]) / math.prod(file.weights[node.weights[role]].shape[:-2])


def traffic(file: ModelFile, memory_dtype: str) -> Traffic:
    decoder = file.graph.entries[ir.DECODER]
    nodes = decoder.nodes
    widths = ir.infer_widths(decoder, {name: weight.shape for name, weight in file.weights.items()})
    # A lookup reads one row of its table. A table that is also the output head counts through that use.
    read = {
        name: _share(file, node, role) for node in nodes if node.op != "embed" for role, name in node.weights.items()
    }
    context, value_bytes = file.graph.context_length, _CACHE_BYTES[memory_dtype]
    caches = tuple(
        (value_bytes * sum(widths[source] for source in node.inputs[1:]), int(node.attrs.get("window", context)))
        for node in nodes
        if node.op == "attention"
    )
    # What follows the last layer that remembers tokens runs only for a prompt's last token.
    remembering = [index for index, node in enumerate(nodes) if node.op in ("attention", *ir.RECURRENT_OPS)]
    products = [nodes[index] for index in ir.ancestors(nodes, remembering) if nodes[index].op in _PRODUCTS]
    matrices = [name for node in products for role, name in node.weights.items() if role != "bias"]
    return Traffic(
        round(sum(file.weights[name].data_bytes * share for name, share in read.items())),
        caches,
        round(sum(2 * math.prod(file.weights[name].shape) * read[name] for name in matrices)),
    )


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


def _measure(batch: Batch, run: Callable[[int], list[float]], count: int, sweep: Sweep, tick: Tick) -> _Half:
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


def _media_tokens(model: Model, given: GivenMedia, sweep: Sweep) -> int:
    ids = joined_prompt(model, given, [0]).ids[:-1]
    counted, context = len(ids) - model.engine.leading(ids), model.engine.context_length
    if (needed := counted + max(sweep.depths) + max(*sweep.prompt_tokens, *sweep.new_tokens)) > context:
        raise InputError(f"With its media, this needs a context of {needed} tokens, and {model.path} has {context}.")
    return len(ids)


def text_rows(
    engine: Engine, model: Model | None, given: GivenMedia, costs: Traffic, sweep: Sweep, tick: Tick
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
