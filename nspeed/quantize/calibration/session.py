"""What every calibrated method works with: the model, the text's windows, threads, and a folder to spill to."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from nspeed import ir
from nspeed.errors import OptionError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.save import QuantizedTensor
from nspeed.formats.source import Metadata, ModelSource, Progress
from nspeed.quantize.calibration import work
from nspeed.quantize.calibration.graph import CalibrationGraph, LayerwiseRunner
from nspeed.quantize.calibration.hessian import text_variety
from nspeed.quantize.calibration.input_groups import InputGroup, find_input_groups
from nspeed.quantize.calibration.meter import Meter
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.calibration.text import calibration_windows, held_out_windows
from nspeed.quantize.options import USUAL_LENGTH, QuantizeOptions
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.validation import token_list

# Gives the keys that another tool's file lacks for reading text. They do not go into the output.
TokenizerKeys: TypeAlias = Callable[[], Metadata]


class FloatModel:
    """The model that is being quantized. Its graph is checked once, and what several stages need of it is kept."""

    def __init__(self, source: ModelSource, tokenizer_keys: TokenizerKeys = dict) -> None:
        self.source, self.tensors, self._tokenizer_keys = source, source.tensors, tokenizer_keys
        self.graph = ir.from_json(get_str(source.metadata, ir.GRAPH_KEY))
        self._shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
        self._widths = ir.check_graph(self.graph, self._shapes)
        self.roles = {
            name: role
            for name, role in ir.matrix_roles(self.graph).items()
            if not isinstance(source.tensors[name], QuantizedTensor)  # It has its codes already.
        }

    @cached_property
    def calibration_graph(self) -> CalibrationGraph:
        return CalibrationGraph.of(self.graph, self._shapes, self._widths)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer({**self.source.metadata, **self._tokenizer_keys()})

    @cached_property
    def held_out(self) -> list[list[int]]:
        return held_out_windows(self.tokenizer, self.calibration_graph.context_length)

    def input_groups(self, names: Collection[str]) -> list[InputGroup]:
        return find_input_groups(self.calibration_graph, names)


@dataclass(frozen=True)
class Session:
    model: FloatModel
    options: QuantizeOptions
    windows: list[list[int]]
    folder: Path
    threads: int
    meter: Meter = field(default_factory=Meter)

    @cached_property
    def variety(self) -> float:
        return text_variety(self.windows)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))

    def store(self) -> Store:
        store = Store(self.model.tensors, self.folder)
        store.count = self.meter.counter(work.NEAREST)
        return store

    def runner(self, store: Store) -> LayerwiseRunner:
        return LayerwiseRunner(self.model.calibration_graph, self.windows, store.weights, self.threads, self.meter.add)


@contextmanager
def calibrating(
    model: FloatModel,
    options: QuantizeOptions,
    folder: Path,
    threads: int,
    progress: Progress | None,
) -> Iterator[Session]:
    """Inside the block, BLAS keeps to `threads` too."""
    import scipy.linalg  # noqa: F401  # Its BLAS must be loaded before it can be limited.
    from threadpoolctl import threadpool_limits

    context = model.calibration_graph.context_length
    length = options.calib_len or min(USUAL_LENGTH, context)
    if length > context:
        raise OptionError(f"calib_len {length} is more than this model's context of {context}.")
    windows = calibration_windows(options, model.tokenizer, length)
    vocab_size = model.calibration_graph.vocab_size
    if options.calib is None:
        # A tokenizer may have added tokens that the embedding lacks, and the user has no say in the built-in text.
        windows = [[token for token in window if token < vocab_size] or window for window in windows]
    for window in windows:
        token_list(window, vocab_size)
    with threadpool_limits(threads):
        yield Session(model, options, windows, folder, threads, Meter(progress))
