"""Checks that each model can be measured on the text, and compared with the reference, before any is measured."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nspeed.datasets import Corpus
from nspeed.errors import InputError
from nspeed.formats.source import Progress
from nspeed.model import Model, model_path
from nspeed.paths import PathLike
from nspeed.runtime.tokenizer import Tokenizer
from nspeed.tools.windows import TokenizedText, tokenize

Opener = Callable[..., Model]


@dataclass(frozen=True)
class Subject:
    """A model that is known to load, with its cache types as the engine names them."""

    name: str
    path: Path
    memory_dtypes: tuple[str, ...]
    context_length: int
    vocab_size: int
    tokenizer: Tokenizer


def checked_subject(
    name: PathLike, memory_dtypes: Sequence[str], open_model: Opener, progress: Progress | None
) -> Subject:
    path, resolved = model_path(name, progress=progress), []
    for memory_dtype in memory_dtypes:
        with open_model(path, memory_dtype=memory_dtype) as model:
            resolved.append(model.engine.memory_dtype)
    engine, dtypes = model.engine, tuple(dict.fromkeys(resolved))
    if not engine.scores_text:
        raise InputError(
            f"{os.fspath(name)} reads its prompt in both directions, so it has no perplexity. Name a causal model."
        )
    return Subject(os.fspath(name), path.resolve(), dtypes, engine.context_length, engine.vocab_size, model.tokenizer)


def checked_text(subject: Subject, corpus: Corpus, size: int, chunks: int | None) -> TokenizedText:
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


def check_comparable(subject: Subject, reference: Subject, texts: dict[Path, TokenizedText]) -> None:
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
