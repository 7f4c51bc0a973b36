"""What every calibrated method works with: the model's route, the text's windows, threads, and a folder to spill to."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from nspeed import ir
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.source import Metadata, ModelSource, Progress
from nspeed.formats.weights.stored import Loadable
from nspeed.formats.weights.weight_format import Format
from nspeed.quantize.calibration.graph import CalibrationGraph
from nspeed.quantize.calibration.runner import LayerwiseRunner
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.calibration.synthetic_text import write_windows
from nspeed.quantize.calibration.text import CalibrationText, read_windows
from nspeed.quantize.config import Settings
from nspeed.quantize.policy import choose_formats
from nspeed.quantize.rtn import save_rounded
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.files import scratch_folder

# Gives the keys that another tool's file lacks for reading text. They do not go into the output.
TokenizerKeys: TypeAlias = Callable[[], Metadata]

_log = logging.getLogger("nspeed")


class Phases:
    """One progress count for phases that run in turn, each with a weight."""

    def __init__(self, progress: Progress | None, **weights: int) -> None:
        self._progress, self._weights = progress, weights

    def __call__(self, name: str) -> Progress:
        names, weights = list(self._weights), [1000 * weight for weight in self._weights.values()]
        before, own = sum(weights[: names.index(name)]), weights[names.index(name)]

        def update(done: int, total: int) -> None:
            if self._progress:
                self._progress(before + own * min(done, total) // max(1, total), sum(weights))

        return update


def route_of(source: ModelSource) -> CalibrationGraph:
    shapes = tuple((name, tensor.shape) for name, tensor in source.tensors.items())
    return _route(get_str(source.metadata, ir.GRAPH_KEY), shapes)


# Each stage of a run asks for the route, and making one checks the whole graph.
@functools.lru_cache(maxsize=1)
def _route(graph: str, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> CalibrationGraph:
    return CalibrationGraph.of(ir.from_json(graph), dict(shapes))


def writer_formats(source: ModelSource) -> dict[str, Format]:
    """Those of the copy that writes the model's own text."""
    return choose_formats(source, Settings("int8", 128))


@dataclass(frozen=True)
class Session:
    source: ModelSource
    route: CalibrationGraph
    windows: list[list[int]]
    folder: Path
    threads: int

    def store(self) -> Store:
        return Store(self.source.tensors, self.folder)

    def walk(self, weights: Mapping[str, Loadable]) -> LayerwiseRunner:
        return LayerwiseRunner(self.route, self.windows, weights, self.threads)


@contextmanager
def calibrating(
    source: ModelSource, tokenizer: TokenizerKeys, text: CalibrationText, folder: Path, threads: int, writing: Progress
) -> Iterator[Session]:
    """`writing` hears of the model writing its own text. Inside the block, BLAS keeps to `threads` too."""
    import scipy.linalg  # noqa: F401  # Its BLAS must be loaded before it can be limited.
    from threadpoolctl import threadpool_limits

    route = route_of(source)
    length = text.length(route.context_length)
    source = ModelSource({**source.metadata, **tokenizer()}, source.tensors)
    if text.calib is None:
        _log.info("The model is writing its own calibration text. To use yours: --calib FILE")
        with scratch_folder(folder) as temporary:
            writer = temporary / "writer.gguf"
            save_rounded(writer, source, writer_formats(source), threads=threads)
            windows = write_windows(writer, text, length, threads, writing)
    else:
        windows = read_windows(text, Tokenizer(source.metadata), length)
    route.check_tokens(windows)
    with threadpool_limits(threads):
        yield Session(source, route, windows, folder, threads)
