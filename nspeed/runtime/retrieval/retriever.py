"""The task of an embedder or a reranker. Each text is one whole sequence of a ragged batch, and gives one row."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError, ModelFileError
from nspeed.formats.retrieval import RetrievalSettings, padding_of
from nspeed.formats.source import Floats, Metadata
from nspeed.runtime.engine import Engine
from nspeed.runtime.retrieval.texts import Encoded, TextEncoder
from nspeed.runtime.runner import SequenceInput
from nspeed.runtime.scheduler import Job, Scheduler, StepRequest
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.validation import flag, whole_number

# It takes a text, and what an error calls that, such as "texts[3]".
Encode: TypeAlias = Callable[[Any, str], Encoded]


class Retriever:
    """Safe to call from several threads, whose texts then share steps."""

    def __init__(self, engine: Engine, scheduler: Scheduler, tokenizer: Tokenizer, metadata: Metadata) -> None:
        self._engine, self._scheduler = engine, scheduler
        self.settings = RetrievalSettings.read(metadata)
        self.width = engine.decoder.width
        self._padding = padding_of(metadata)
        self._encoder = TextEncoder(tokenizer, self.settings, engine.context_length, engine.known_tokens)

    def embed(self, texts: object, prompt_name: str | None, dimensions: int | None, truncate: bool) -> Floats:
        encode, width = self.text_encoder(prompt_name, truncate), self.dimensions(dimensions)
        if isinstance(texts, str):
            return next(self.rows([encode(texts, "The text")], width))
        return np.fromiter(self.rows(_each(encode, texts, "texts"), width), np.dtype((np.float32, (width,))))

    def rerank(self, query: object, documents: object, prompt_name: str | None, truncate: bool) -> Floats:
        encoded = _each(self.pair_encoder(query, prompt_name, truncate), documents, "documents")
        return np.fromiter((row[0] for row in self.rows(encoded, 1)), np.float32)

    def dimensions(self, wanted: int | None) -> int:
        return self.width if wanted is None else whole_number("dimensions", wanted, 1, self.width)

    def text_encoder(self, prompt_name: str | None, truncate: bool) -> Encode:
        prompt, truncate = self.settings.prompt(prompt_name), flag("truncate", truncate)
        pool_start = self._encoder.pool_start(prompt)

        def encode(text: object) -> Encoded:
            if prompt_name is not None and not isinstance(text, str):
                raise InputError("A prompt can go in front of a string only. Give a string, or leave prompt_name out.")
            return self._encoder.text(text, prompt, pool_start, truncate)

        return _naming(encode)

    def pair_encoder(self, query: object, prompt_name: str | None, truncate: bool) -> Encode:
        prompt, truncate = self.settings.prompt(prompt_name), flag("truncate", truncate)
        if not isinstance(query, str):
            raise InputError(f"The query must be a string, not {type(query).__name__}.")
        words = self._encoder.words(prompt + query)

        def encode(document: object) -> Encoded:
            if not isinstance(document, str):
                raise InputError(f"It must be a string, not {type(document).__name__}.")
            if self.settings.template:
                return self._encoder.question(prompt, query, document, truncate)
            return self._encoder.pair(words, document, truncate)

        return _naming(encode, " and the query")

    def rows(self, texts: Iterable[Encoded], width: int) -> Iterator[Floats]:
        """The row of each text, in order. It reads only a step's texts ahead."""
        for batch in self.batches(texts):
            yield from self._scheduler.run(self.job(batch, width))

    def batches(self, texts: Iterable[Encoded]) -> Iterator[list[Encoded]]:
        """The texts of each step: as many as fit into a chunk, or one that is longer."""
        batch: list[Encoded] = []
        tokens = 0
        for text in texts:
            if batch and tokens + len(text.ids) > self._scheduler.prompt_chunk:
                yield batch
                batch, tokens = [], 0
            batch.append(text)
            tokens += len(text.ids)
        if batch:
            yield batch

    def job(self, batch: list[Encoded], width: int) -> Job[Floats]:
        """One step, which gives the first `width` columns for each text."""
        inputs = [
            SequenceInput(
                self._engine.decoder.new_sequence(),
                ids,
                coordinates=self._positions(ids),
                token_types=token_types,
                pool_start=pool_start,
            )
            for ids, token_types, pool_start in batch
        ]
        try:
            output = yield StepRequest(inputs, sum(len(text.ids) for text in batch))
        finally:
            for one in inputs:
                one.sequence.release()
        rows: Floats = output.logits
        if not np.isfinite(rows).all():
            raise ModelFileError("The model gave numbers that are not finite. Convert the checkpoint again.")
        if width < self.width and self.settings.normalized:
            kept = rows[:, :width].astype(np.float64)
            kept /= np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12)
            return kept.astype(np.float32)
        return rows[:, :width]

    def _positions(self, ids: list[int]) -> NDArray[np.integer] | None:
        """None if each token has its own, as in any text that does not spell the padding token."""
        if self._padding is None or self._padding[0] not in ids:
            return None
        token, position = self._padding
        is_counted = np.not_equal([ids], token)
        return np.where(is_counted, is_counted.cumsum(axis=1) - 1, position)


def _naming(encode: Callable[[object], Encoded], suffix: str = "") -> Encode:
    def named(text: object, name: str) -> Encoded:
        try:
            return encode(text)
        except InputError as error:
            start = f" ({text[:40]!r}{'...' * (len(text) > 40)})" if isinstance(text, str) else ""
            raise type(error)(f"{name}{start}{suffix} cannot run. {error}") from None

    return named


def _each(encode: Encode, texts: object, name: str) -> Iterator[Encoded]:
    # A table or a dict would give the names of its columns.
    if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        raise InputError(f"{name} must be a list of strings, or another iterable of them, not {type(texts).__name__}.")
    return (encode(text, f"{name}[{index}]") for index, text in enumerate(texts))
