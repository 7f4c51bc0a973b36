"""The timed runs of a speech model: whole transcriptions, from the file to the text."""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

from nspeed.formats.source import Floats
from nspeed.runtime.model import Model
from nspeed.tools.bench.sweep import Sweep, Tick, latency_fields, repeat


class _Clock:
    """A logits processor that notes when each step of decoding ends. Beams share their step."""

    def __init__(self) -> None:
        self.laps: list[float] = []
        self.window_starts: list[float] = []  # When each window's first logits were ready.
        self._length, self._last = -1, 0.0

    def __call__(self, token_ids: Sequence[int], logits: Floats) -> None:
        if len(token_ids) != self._length:
            now = time.perf_counter()
            if len(token_ids) == self._length + 1:
                self.laps.append(now - self._last)
            else:
                self.window_starts.append(now)
            self._length, self._last = len(token_ids), now


def _run(model: Model, audio: Sequence[Any], beams: int) -> tuple[dict[str, float | None], list[float]]:
    assert model.engine.encoder
    clock, started = _Clock(), time.perf_counter()
    found = [model.transcribe(one, return_timestamps=None, num_beams=beams, logits_processor=clock) for one in audio]
    seconds, decoding, heard = time.perf_counter() - started, sum(clock.laps), sum(one.duration for one in found)
    rows = len(clock.window_starts) * model.engine.encoder.most_rows
    return {
        "audio_s": heard,
        "total_s": seconds,
        "times_real_time": heard / seconds,
        "prompt_tokens": rows,
        "new_tokens": len(clock.laps),
        "prefill_tokens_s": rows / (seconds - decoding) if rows else None,
        "first_token_ms": 1000 * (clock.window_starts[0] - started) if rows else None,
        "decode_tokens_s": len(clock.laps) / decoding if decoding else None,
    }, clock.laps


def _row(model: Model, beams: int, sweep: Sweep, tick: Tick) -> dict[str, Any]:
    """Each figure is the median over the runs, and a run covers all recordings."""
    runs = repeat(model.engine, lambda: _run(model, sweep.audio, beams), sweep, tick)
    row: dict[str, Any] = {"batch_size": 1, "depth": 0, "num_beams": beams, "peak_rss_mb": runs.peak_rss_mb}
    for name in runs.results[0][0]:
        values = [value for figures, _ in runs.results if (value := figures[name]) is not None]
        row[name] = statistics.median_low(values) if values else None
    row |= latency_fields([lap for _, laps in runs.results for lap in laps])
    return row | ({"profile": {"speech": runs.profile}} if sweep.profile else {})


def speech_rows(model: Model, sweep: Sweep, tick: Tick) -> Iterator[dict[str, Any]]:
    if sweep.images:
        model.media.require("image")
    lists = ("prompt_tokens", "new_tokens", "depths", "batch_sizes")
    if any(tuple(getattr(sweep, name)) != getattr(Sweep, name) for name in lists):
        logging.getLogger("nspeed").warning(
            "-p, -n, --depth and --batch_size are not used for a speech model: the recording sets its work."
        )
    for beams in sweep.beams:
        yield _row(model, beams, sweep, tick)
