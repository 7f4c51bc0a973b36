"""Measures prefill and decode speed as llama-bench does: separate runs on random tokens, with nothing reused."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nspeed import ir
from nspeed.api.load import load, model_path, open_model_file
from nspeed.errors import InputError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Progress
from nspeed.media.images import read_image
from nspeed.runtime.engine import BaseEngine, Engine
from nspeed.runtime.model import Model
from nspeed.runtime.multimodal.options import GivenMedia
from nspeed.tools.bench.speech import speech_rows
from nspeed.tools.bench.sweep import Sweep
from nspeed.tools.bench.text import text_rows, traffic
from nspeed.utils.system import cpu_name, measure_limits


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
        with ExitStack() as stack:
            with open_model_file(path) as file:
                engine, loaded = _load(file, threads, sweep, given)
                stack.callback(engine.close)
                common = {"model": model, "file_mb": file.nbytes / 1e6, "threads": engine.threads}
                if loaded and engine.encoder and engine.encoder.feature_width:
                    rows = speech_rows(loaded, sweep, tick)
                else:
                    rows = text_rows(engine, loaded, given, traffic(file, engine.memory_dtype), sweep, tick)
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
        model = load(file.path, threads=threads, prefix_cache=False, **options)
        return model.engine, model
    return Engine(file, threads=threads, **options), None


def _check_fits(model: str, path: Path, sweep: Sweep) -> None:
    with open_model_file(path) as file:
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
