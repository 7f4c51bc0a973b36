"""What ns-bench is asked to measure, and how each run is repeated."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from nspeed.errors import OptionError
from nspeed.runtime.engine import BaseEngine
from nspeed.tools.bench.timing import peak_rss_mb, reset_peak_rss

T = TypeVar("T")
Tick: TypeAlias = Callable[[], None]  # Called after each run.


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
    audio: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.image_size is not None and not self.images:
            raise OptionError("--image_size applies only with --image. Leave it out.")
        if not any(self.prompt_tokens) and not any(self.new_tokens):
            raise OptionError("With no prompt tokens and no new tokens there is nothing to measure. Raise -p or -n.")

    @property
    def runs_per_engine(self) -> int:
        phases = len(set(self.prompt_tokens) - {0}) + len(self.beams) * len(set(self.new_tokens) - {0})
        return len(self.depths) * len(self.batch_sizes) * phases * (self.warmups + self.iterations)


@dataclass(frozen=True)
class Runs(Generic[T]):
    results: list[T]
    seconds: float  # This and the profile are the mean of a run.
    profile: dict[str, float]
    peak_rss_mb: float | None


def repeat(engine: BaseEngine, run: Callable[[], T], sweep: Sweep, tick: Tick) -> Runs[T]:
    reset_peak_rss()
    for _ in range(sweep.warmups):
        run()
        tick()
    results, start = [], time.perf_counter()
    with ExitStack() as stack:
        totals = stack.enter_context(engine.profile()) if sweep.profile else {}
        for _ in range(sweep.iterations):
            results.append(run())
            tick()
    seconds = (time.perf_counter() - start) / len(results)
    return Runs(results, seconds, {kind: spent / len(results) for kind, spent in totals.items()}, peak_rss_mb())


def latency_fields(laps: Sequence[float]) -> dict[str, float | None]:
    return {f"p{rank}_ms": 1000 * float(np.percentile(laps, rank)) if laps else None for rank in (50, 90, 99)}
