"""The rows of a text model: its timed prefills and decodes, and the figures derived from them."""

import itertools
import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from nspeed import ir
from nspeed.errors import InputError
from nspeed.formats.model_file import ModelFile
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.model import Model
from nspeed.runtime.multimodal.options import GivenMedia
from nspeed.tools.bench.sweep import Runs, Sweep, Tick, latency_fields, repeat
from nspeed.tools.bench.timing import Batch, MediaBatch, joined_prompt

_CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1, "fp8_e5m2": 1}

_Laps = Runs[list[float]]  # For each run, the seconds of each token that it picked.


@dataclass(frozen=True)
class Traffic:
    weight_bytes: int  # What a decode step reads. It counts one token's experts, so a batch reads more.
    caches: tuple[tuple[int, int], ...]  # For each attention layer, a token's bytes and the most tokens that it sees.
    prompt_token_operations: int  # In matmuls. A multiply and an add are two.

    def cache_bytes(self, depth: int, steps: int) -> float:
        """What a sequence reads of its cache in a step, as the mean of the steps that follow `depth` tokens."""
        lengths = range(depth + 1, depth + steps + 1)
        return sum(size * min(length, window) for size, window in self.caches for length in lengths) / max(steps, 1)


def _share(file: ModelFile, node: ir.Node, role: str) -> float:
    """The part of a node's weight that one token goes through."""
    if node.definition.weights[role] not in (ir.WeightUse.EXPERT_IN, ir.WeightUse.EXPERT_OUT):
        return 1.0
    return int(node.attrs["used"]) / math.prod(file.weights[node.weights[role]].shape[:-2])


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
    context, value_bytes = file.graph.context_length, _CACHE_BYTES[memory_dtype]
    caches = tuple(
        (value_bytes * sum(widths[source] for source in node.inputs[1:]), int(node.attrs.get("window", context)))
        for node in nodes
        if node.definition.state is ir.State.KV_CACHE
    )
    # What follows the last layer with a state runs only for a prompt's last token.
    stateful = [at for at, node in enumerate(nodes) if node.definition.state in (ir.State.KV_CACHE, ir.State.RECURRENT)]
    uses = [pair for at in ir.ancestors(nodes, stateful) for pair in nodes[at].weight_uses]
    matrices = [name for name, use in uses if use.is_linear or use is ir.WeightUse.ROUTER]
    return Traffic(
        round(sum(file.weights[name].data_bytes * share for name, share in read.items())),
        caches,
        round(sum(2 * math.prod(file.weights[name].shape) * read[name] for name in matrices)),
    )


def _media_tokens(model: Model, given: GivenMedia, sweep: Sweep) -> int:
    ids = joined_prompt(model, given, [0]).ids[:-1]
    counted, context = len(ids) - model.engine.leading(ids), model.engine.context_length
    if (needed := counted + max(sweep.depths) + max(*sweep.prompt_tokens, *sweep.new_tokens)) > context:
        raise InputError(f"With its media, this needs a context of {needed} tokens, and {model.path} has {context}.")
    return len(ids)


def text_rows(
    engine: BaseEngine, model: Model | None, given: GivenMedia, costs: Traffic, sweep: Sweep, tick: Tick
) -> Iterator[dict[str, Any]]:
    extra = _media_tokens(model, given, sweep) if model and given.items else 0

    def new_batch(size: int, depth: int) -> closing[Batch]:
        return closing(MediaBatch(model, given, size, depth) if model and extra else Batch(engine, size, depth))

    for depth, batch_size in itertools.product(sweep.depths, sweep.batch_sizes):
        with ExitStack() as stack:
            batch = stack.enter_context(new_batch(batch_size, depth))
            prefills = {
                n: repeat(engine, partial(batch.prefill, n), sweep, tick) for n in set(sweep.prompt_tokens) - {0}
            }
            if extra:
                # A step costs the same whatever the cache holds, so random tokens stand in for the media's rows.
                batch.close()
                filled = min(depth + extra, engine.context_length - max(sweep.new_tokens))
                batch = stack.enter_context(new_batch(batch_size, filled * any(sweep.new_tokens)))
            decodes = {}
            for beams, new in itertools.product(sweep.beams, set(sweep.new_tokens) - {0}):
                run = partial(batch.search, model, beams) if model and beams > 1 else batch.decode
                decodes[beams, new] = repeat(engine, partial(run, new), sweep, tick)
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
                **latency_fields([lap for laps in decode.results for lap in laps] if decode else []),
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
