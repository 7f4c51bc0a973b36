"""Measures how well models predict a text, and how far their predictions are from a reference model's."""

import dataclasses
import functools
import itertools
import json
import logging
import math
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nspeed.api.load import load, model_path
from nspeed.datasets import Corpus, Dataset
from nspeed.errors import InputError, OptionError
from nspeed.formats.gguf.reader import PART_SUFFIX
from nspeed.formats.source import Progress, progress_counter
from nspeed.paths import PathLike, checked_output
from nspeed.quantize.calibration.chat_rows import chat_encoder
from nspeed.quantize.calibration.text import framing
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.model import Model
from nspeed.runtime.runner import SequenceInput
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.files import atomic_file
from nspeed.utils.system import thread_count
from nspeed.utils.validation import refuses_unknown_options, whole_number

DEFAULT_CTX_SIZE = 512
DATA_NAME = "ppl_data.json"
PLOT_NAME = "ppl.png"
_USUAL_SPLITS = ("test", "validation")
# A slice has 64 MB of logits, but at least enough tokens to keep the many-token kernels busy.
_SLICE_VALUES = 1 << 24
_SLICE_TOKENS = (64, 256)

_Opener = Callable[..., Model]
_Run = tuple[Path, str]  # A model file and a cache type.

_log = logging.getLogger("nspeed")


@dataclass(frozen=True)
class TokenizedText:
    """A data set in one model's tokens. `bos` is the token that its tokenizer puts first, if it puts one."""

    ids: "array[int]"  # A list would take nine times the memory.
    bos: int | None
    most_chunks: int | None

    def chunks(self, size: int) -> int:
        return min(len(self.ids) // size, self.most_chunks or len(self.ids))

    def windows(self, size: int) -> Iterator[list[int]]:
        for start in range(0, self.chunks(size) * size, size):
            # BOS replaces a token that is never scored, so that windows start where llama-perplexity's do.
            yield [self.ids[start] if self.bos is None else self.bos, *self.ids[start + 1 : start + size]]


def tokenize(corpus: Corpus, tokenizer: Tokenizer, size: int, chunks: int | None) -> TokenizedText:
    """Enough of the text for `chunks` windows of up to `size` tokens, or all of it."""
    before, after = framing(tokenizer)
    if corpus.holds_chats():
        ids = chain.from_iterable(map(chat_encoder(tokenizer), corpus.chats()))
    else:
        ids = chain(before, corpus.token_ids(lambda text: tokenizer.encode(text, False)), after)
    bos = tokenizer.bos_token_id if before[:1] == [tokenizer.bos_token_id] else None
    return TokenizedText(array("I", islice(ids, None if chunks is None else chunks * size)), bos, chunks)


@dataclass(frozen=True)
class _CheckedModel:
    """A model that is known to load, with its cache types as the engine names them."""

    name: str
    path: Path
    memory_dtypes: tuple[str, ...]
    context_length: int
    vocab_size: int
    tokenizer: Tokenizer


def _checked_model(
    name: PathLike, memory_dtypes: Sequence[str], open_model: _Opener, progress: Progress | None
) -> _CheckedModel:
    path, resolved = model_path(name, progress=progress), []
    for memory_dtype in memory_dtypes:
        with open_model(path, memory_dtype=memory_dtype) as model:
            resolved.append(model.engine.memory_dtype)
    engine, dtypes = model.engine, tuple(dict.fromkeys(resolved))
    if not engine.scores_text:
        raise InputError(
            f"{os.fspath(name)} reads its prompt in both directions, so it has no perplexity. Name a causal model."
        )
    # In the hub's cache, the parts of a split file are links, and only their own names lead to each other.
    path = path.absolute() if PART_SUFFIX.search(path.name) else path.resolve()
    return _CheckedModel(os.fspath(name), path, dtypes, engine.context_length, engine.vocab_size, model.tokenizer)


def _checked_reference(name: PathLike, open_model: _Opener, progress: Progress | None) -> _CheckedModel:
    """With an 8-bit cache of its own, it would show that cache as exact, and the finer ones as lossy."""
    model = _checked_model(name, ["auto"], open_model, progress)
    return model if model.memory_dtypes == ("f32",) else dataclasses.replace(model, memory_dtypes=("f16",))


def _checked_text(subject: _CheckedModel, corpus: Corpus, size: int, chunks: int | None) -> TokenizedText:
    if size > subject.context_length:
        raise InputError(
            f"A window of {size} tokens does not fit {subject.name}, whose context is {subject.context_length}. "
            "Lower --ctx_size."
        )
    text = tokenize(corpus, subject.tokenizer, size, chunks)
    if len(text.ids) < size:
        raise InputError(
            f"{corpus.name} is too short: one window takes {size} tokens, and {subject.name} finds {len(text.ids)}. "
            "Use more text, or lower --ctx_size."
        )
    return text


def _check_comparable(subject: _CheckedModel, reference: _CheckedModel, texts: dict[Path, TokenizedText]) -> None:
    if subject.vocab_size != reference.vocab_size:
        difference = f"their vocabularies have {subject.vocab_size} and {reference.vocab_size} tokens"
    elif texts[subject.path] != texts[reference.path]:
        difference = "their tokenizers give the text different tokens"
    else:
        return
    raise InputError(
        f"{subject.name} cannot be compared with the reference {reference.name}: {difference}. "
        "Use a reference with the same tokenizer, such as the unquantized model."
    )


@dataclass
class _Tally:
    """Sums over the scored tokens, in float64."""

    tokens: int = 0
    loss: float = 0.0
    squared_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    def add(self, loss: float, divergence: float, agrees: bool) -> None:
        self.tokens += 1
        self.loss += loss
        self.squared_loss += loss * loss
        self.divergence += divergence
        self.agreements += agrees

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.loss / self.tokens))

    @property
    def stderr(self) -> float:
        """The mean loss's standard error, carried through the exponential to first order."""
        if self.tokens < 2:
            return math.nan
        variance = self.squared_loss / self.tokens - (self.loss / self.tokens) ** 2
        return self.perplexity * math.sqrt(max(variance, 0.0) / (self.tokens - 1))


class _Scorer:
    """Runs engines side by side over the same windows. Each is compared with the first, which runs only once.

    It works row by row, so that every pass over a row of logits finds it in the CPU's cache.
    """

    def __init__(self, engines: Sequence[BaseEngine]) -> None:
        self._engines = engines
        self.tallies = [_Tally() for _ in engines]
        vocab_size = engines[0].vocab_size
        self._slice = int(np.clip(_SLICE_VALUES // vocab_size, *_SLICE_TOKENS))
        # The first engine's logits and their exponentials stay while the others run.
        self._first, self._exponentials, self._other = np.empty((3, self._slice, vocab_size), np.float32)
        self._first_softmax = [(0, 0.0)] * self._slice
        self._scratch = np.empty(vocab_size, np.float32)

    def score(self, window: Sequence[int], first: int, advance: Callable[[int], None]) -> None:
        """Score the tokens after position `first`. `advance` hears how many tokens each step has run."""
        sequences = [engine.new_sequence() for engine in self._engines]
        try:
            # The last token is only predicted. It still counts in `remaining`, as RoPE may depend on the length.
            for start in range(0, len(window) - 1, self._slice):
                stop = min(start + self._slice, len(window) - 1)
                targets = window[max(start, first) + 1 : stop + 1]
                for index, (engine, sequence) in enumerate(zip(self._engines, sequences, strict=True)):
                    logits = (self._other if index else self._first)[: len(targets)]
                    engine.step([SequenceInput(sequence, window[start:stop], len(targets), len(window) - stop)], logits)
                    # A damaged model's NaN reaches its result, and is reported there.
                    with np.errstate(all="ignore"):
                        self._tally(index, targets)
                    advance(stop - start)
        finally:
            for sequence in sequences:
                sequence.release()

    def _tally(self, index: int, targets: Sequence[int]) -> None:
        for row, token in enumerate(targets):
            logits = (self._other if index else self._first)[row]
            best = int(logits.argmax())
            logits -= logits[best]
            exponentials = self._exponentials[row] if index == 0 and len(self._engines) > 1 else self._scratch
            log_total = math.log(np.exp(logits, out=exponentials).sum(dtype=np.float64))
            if index == 0:
                self._first_softmax[row] = best, log_total
            first_best, first_log_total = self._first_softmax[row]
            divergence = self._expected_gap(row, first_log_total) + log_total - first_log_total if index else 0.0
            self.tallies[index].add(log_total - float(logits[token]), divergence, best == first_best)

    def _expected_gap(self, row: int, first_log_total: float) -> float:
        """The main term of the KL divergence. Subtracting the logits first keeps it precise when the two are close."""
        terms = np.subtract(self._first[row], self._other[row], out=self._scratch)
        terms *= self._exponentials[row]
        return float(terms.sum(dtype=np.float64)) * math.exp(-first_log_total)


@dataclass(frozen=True)
class PerplexityResult:
    """One model with one cache type at one context size. The last three fields need a reference."""

    model: str
    memory_dtype: str
    ctx_size: int
    chunks: int
    tokens: int
    perplexity: float
    stderr: float
    kl: float | None = None
    top1_agreement: float | None = None
    reference_perplexity: float | None = None


@refuses_unknown_options
def perplexity(
    model: PathLike | Sequence[PathLike],
    dataset: PathLike,
    *,
    ctx_size: int | Sequence[int] | None = None,
    chunks: int | None = None,
    score: Literal["all", "second_half"] = "all",
    reference: PathLike | None = None,
    memory_dtype: str | Sequence[str] = "auto",
    text_field: str | None = None,
    dataset_config: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[PerplexityResult]:
    """Measure every combination of model, cache type and context size, in that order. Each is one value or a list.

    The text is cut into windows of each size, of which the first `chunks` are used. The default size is 512, or the
    shortest of the models' contexts if that is less. Models, text and options are all checked before any is measured.
    """
    if score not in ("all", "second_half"):
        raise OptionError(f"score cannot be {score!r}. Use all or second_half.")
    least = 2 if score == "all" else 3
    sizes = [] if ctx_size is None else [whole_number("ctx_size", size, least) for size in _listed(ctx_size)]
    chunks = None if chunks is None else whole_number("chunks", chunks, 1)
    open_model = functools.partial(
        load, threads=None if threads is None else thread_count(threads), tokenizer=tokenizer
    )
    names, dtypes = _listed(model), _listed(memory_dtype)
    if not names or not dtypes:
        raise OptionError("There is nothing to measure. Name at least one model and one memory_dtype.")

    data = Dataset(dataset, field=text_field, config=dataset_config, split=split, encoding=encoding)
    with Corpus(data, _USUAL_SPLITS) as corpus:
        if not corpus.holds_chats():  # A bad data set should not cost a model's download.
            corpus.text(1)
        subjects = [_checked_model(name, dtypes, open_model, progress) for name in names]
        base = None if reference is None else _checked_reference(reference, open_model, progress)
        everyone = [base, *subjects] if base else subjects
        sizes = sizes or [min(DEFAULT_CTX_SIZE, *(subject.context_length for subject in everyone))]
        texts = {subject.path: _checked_text(subject, corpus, max(sizes), chunks) for subject in everyone}
    for subject in subjects if base else ():
        _check_comparable(subject, everyone[0], texts)
    fewest = min(text.chunks(max(sizes)) for text in texts.values())
    if chunks and fewest < chunks:
        _log.warning("%s fills only %d of the %d windows of %d tokens.", corpus.name, fewest, chunks, max(sizes))

    runs = list(dict.fromkeys((subject.path, dtype) for subject in everyone for dtype in subject.memory_dtypes))
    total = sum(texts[path].chunks(size) * (size - 1) for path, _ in runs for size in sizes)
    advance = progress_counter(progress, total)
    tallies: dict[tuple[_Run, int], _Tally] = {}
    # The reference's logits are too many to keep, so the models run beside it. Otherwise one is loaded at a time.
    for group in [runs] if base else [[run] for run in runs]:
        tallies |= _measure(group, texts[group[0][0]], sizes, score == "second_half", open_model, advance)
    return [
        _result(
            (subject.name, dtype, size, texts[subject.path].chunks(size)),
            tallies[(subject.path, dtype), size],
            tallies[runs[0], size] if base else None,
        )
        for subject in subjects
        for dtype, size in itertools.product(subject.memory_dtypes, sizes)
    ]


def _listed(values: object) -> list[Any]:
    """One value or several, without repeats."""
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
    return [item for index, item in enumerate(items) if item not in items[:index]]


def _measure(
    runs: list[_Run],
    text: TokenizedText,
    sizes: list[int],
    second_half: bool,
    open_model: _Opener,
    advance: Callable[[int], None],
) -> dict[tuple[_Run, int], _Tally]:
    tallies: dict[tuple[_Run, int], _Tally] = {}
    with ExitStack() as stack:
        engines = [stack.enter_context(open_model(path, memory_dtype=dtype)).engine for path, dtype in runs]
        for size in sizes:
            scorer = _Scorer(engines)
            for window in text.windows(size):
                scorer.score(window, size // 2 if second_half else 0, advance)
            tallies |= {(run, size): tally for run, tally in zip(runs, scorer.tallies, strict=True)}
    return tallies


def _result(setting: tuple[str, str, int, int], tally: _Tally, reference: _Tally | None) -> PerplexityResult:
    if not math.isfinite(tally.perplexity):
        _log.warning("%s has no finite perplexity: its weights are damaged, or its values overflow.", setting[0])
    common = (*setting, tally.tokens, tally.perplexity, tally.stderr)
    if reference is None:
        return PerplexityResult(*common)
    # Rounding can leave the divergence of two nearly equal models a hair below 0.
    kl = max(tally.divergence / tally.tokens, 0.0)
    return PerplexityResult(*common, kl, tally.agreements / tally.tokens, reference.perplexity)


def document(results: Sequence[PerplexityResult], settings: Mapping[str, str | None]) -> dict[str, Any]:
    """What `ns-perplexity --json` prints. JSON has no NaN or infinity, so those become null."""
    rows = [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
        for row in map(dataclasses.asdict, results)
    ]
    return {**settings, "results": rows}


def check_folder(folder: Path, dataset: PathLike) -> None:
    """Refuse, before any work is done and without creating it, a folder that cannot take the files."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"Cannot write into {folder}: {nearest} is not a folder. Give --out a folder's name.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write into {folder}: {nearest} is read-only. Choose another folder.")
    if nearest == folder:
        for name in (DATA_NAME, PLOT_NAME):
            checked_output(folder / name, dataset)


def save(folder: Path, report: dict[str, Any]) -> None:
    from nspeed.tools.perplexity_plot import png  # Only a plot pays for importing matplotlib.

    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / DATA_NAME, (json.dumps(report, indent=2) + "\n").encode())
    _write(folder / PLOT_NAME, png(report))


def _write(path: Path, data: bytes) -> None:
    with atomic_file(path, len(data)) as write:
        write(data)
