"""Measures how well models predict a text, and how far their predictions are from a reference model's."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nspeed.datasets import Corpus, Dataset
from nspeed.errors import OptionError
from nspeed.formats.source import Progress
from nspeed.model import load
from nspeed.paths import PathLike
from nspeed.runtime.checks import refuses_unknown_options, whole_number
from nspeed.runtime.hardware import thread_count
from nspeed.tools.perplexity_checks import Opener, check_comparable, checked_subject, checked_text
from nspeed.tools.scoring import Scorer, Tally
from nspeed.tools.windows import TokenizedText

__all__ = ["PerplexityResult", "perplexity"]

DEFAULT_CTX_SIZE = 512
_USUAL_SPLITS = ("test", "validation")

log = logging.getLogger("nspeed")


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


_Run = tuple[Path, str]  # A model file and a cache type.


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
        corpus.text(1)  # A bad data set should not cost a model's download.
        subjects = [checked_subject(name, dtypes, open_model, progress) for name in names]
        base = None if reference is None else checked_subject(reference, ["auto"], open_model, progress)
        everyone = [base, *subjects] if base else subjects
        sizes = sizes or [min(DEFAULT_CTX_SIZE, *(subject.context_length for subject in everyone))]
        texts = {subject.path: checked_text(subject, corpus, max(sizes), chunks) for subject in everyone}
    for subject in subjects if base else ():
        check_comparable(subject, everyone[0], texts)
    fewest = min(text.chunks(max(sizes)) for text in texts.values())
    if chunks and fewest < chunks:
        log.warning("%s fills only %d of the %d windows of %d tokens.", corpus.name, fewest, chunks, max(sizes))

    runs = list(dict.fromkeys((subject.path, dtype) for subject in everyone for dtype in subject.memory_dtypes))
    advance = _counter(progress, sum(texts[path].chunks(size) * (size - 1) for path, _ in runs for size in sizes))
    tallies: dict[tuple[_Run, int], Tally] = {}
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


def _counter(progress: Progress | None, total: int) -> Callable[[int], None]:
    done = 0

    def advance(tokens: int) -> None:
        nonlocal done
        done += tokens
        if progress:
            progress(done, total)

    return advance


def _measure(
    runs: list[_Run],
    text: TokenizedText,
    sizes: list[int],
    second_half: bool,
    open_model: Opener,
    advance: Callable[[int], None],
) -> dict[tuple[_Run, int], Tally]:
    tallies: dict[tuple[_Run, int], Tally] = {}
    with ExitStack() as stack:
        engines = [stack.enter_context(open_model(path, memory_dtype=dtype)).engine for path, dtype in runs]
        for size in sizes:
            scorer = Scorer(engines)
            for window in text.windows(size):
                scorer.score(window, size // 2 if second_half else 0, advance)
            tallies |= {(run, size): tally for run, tally in zip(runs, scorer.tallies, strict=True)}
    return tallies


def _result(setting: tuple[str, str, int, int], tally: Tally, reference: Tally | None) -> PerplexityResult:
    if not math.isfinite(tally.perplexity):
        log.warning("%s has no finite perplexity: its weights are damaged, or its values overflow.", setting[0])
    common = (*setting, tally.tokens, tally.perplexity, tally.stderr)
    if reference is None:
        return PerplexityResult(*common)
    # Rounding can leave the divergence of two nearly equal models a hair below 0.
    kl = max(tally.divergence / tally.tokens, 0.0)
    return PerplexityResult(*common, kl, tally.agreements / tally.tokens, reference.perplexity)
