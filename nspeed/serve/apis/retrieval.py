"""OpenAI's embeddings, and reranking as Cohere and Jina define it."""

import base64
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, Field
from starlette.responses import Response

from nspeed import ir
from nspeed.errors import InputError, OptionError, TooLongError
from nspeed.formats.source import Floats
from nspeed.runtime.results import Result, Timings
from nspeed.runtime.retrieval.retriever import Retriever
from nspeed.runtime.retrieval.texts import Encoded
from nspeed.runtime.scheduler import Job
from nspeed.runtime.scheduler_thread import ThreadJob
from nspeed.serve.errors import TOO_LONG, ApiError, Document
from nspeed.serve.fields import unsupported
from nspeed.serve.preprocess import Preprocessor
from nspeed.serve.protocol import Body, Reply, json_response, new_id

# OpenAI's limits, within which its clients keep their batches.
_MOST_TEXTS = 2048
# A request's ids wait in memory, at some 40 bytes each.
_MOST_TOKENS = _MOST_TEXTS * 512


class _RetrievalBody(Body):
    REFUSED = {"stream": "the reply comes whole"}

    prompt_name: str | None = None
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))


class EmbeddingBody(_RetrievalBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    user: str | None = None

    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        with _blaming("model"):
            retriever = preprocessor.model.retriever(ir.EMBEDDING)
        with _blaming("dimensions"):
            width = retriever.dimensions(self.dimensions)
        with _blaming("prompt_name"):
            encode = retriever.text_encoder(self.prompt_name, self.truncate)
        given = self.input
        is_one = not isinstance(given, list) or (given and type(given[0]) is int)
        texts = _encoded(encode, [given] if is_one else given, "input", is_one=bool(is_one))
        return _Reply(retriever, texts, width, model_name, partial(_embeddings, self.encoding_format))


def _embeddings(encoding_format: str, rows: Floats) -> Document:
    def written(row: Floats) -> object:
        return base64.b64encode(row.astype("<f4").tobytes()).decode() if encoding_format == "base64" else row.tolist()

    return {"data": [{"object": "embedding", "index": at, "embedding": written(row)} for at, row in enumerate(rows)]}


class RerankBody(_RetrievalBody):
    REFUSED = {
        **_RetrievalBody.REFUSED,
        **dict.fromkeys(("max_chunks_per_doc", "max_tokens_per_doc"), "split the documents, or set truncate"),
    }

    query: str
    documents: list[Any]
    top_n: int = Field(0, ge=0)  # 0 is all.
    return_documents: bool = False
    raw_scores: bool = False
    rank_fields: list[str] = ["text"]

    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        if self.rank_fields != ["text"]:
            raise unsupported("rank_fields", "give each document as a string")
        with _blaming("model"):
            retriever = preprocessor.model.retriever(ir.SCORE)
        with _blaming("prompt_name"):
            encode = retriever.pair_encoder(self.query, self.prompt_name, self.truncate)
        documents = [one.get("text", one) if isinstance(one, dict) else one for one in self.documents]
        texts = _encoded(encode, documents, "documents")
        ranking = partial(_ranking, self.top_n, self.raw_scores, documents if self.return_documents else None)
        return _Reply(retriever, texts, 1, model_name, ranking)


def _ranking(top_n: int, raw_scores: bool, documents: list[str] | None, rows: Floats) -> Document:
    """Clients compare a relevance_score with a threshold between 0 and 1, so it is the raw score's sigmoid."""
    raw = rows[:, 0].astype(np.float64)
    scores = raw if raw_scores else np.exp(-np.logaddexp(0, -raw))
    results = [
        {"index": at, "relevance_score": float(scores[at])}
        | ({"document": {"text": documents[at]}} if documents else {})
        for at in np.argsort(-raw, kind="stable")[: top_n or None].tolist()
    ]
    return {"id": new_id("rerank-"), "results": results}


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OptionError) as error:
        raise ApiError(str(error), param, code=TOO_LONG if isinstance(error, TooLongError) else None) from None


def _encoded(
    encode: Callable[[Any, str], Encoded], texts: Sequence[Any], param: str, is_one: bool = False
) -> list[Encoded]:
    if not 0 < len(texts) <= _MOST_TEXTS:
        raise ApiError(f"{param} has {len(texts)} texts. Send from 1 to {_MOST_TEXTS} at a time.", param)
    encoded, tokens = [], 0
    for index, text in enumerate(texts):
        with _blaming(param):
            encoded.append(encode(text, param if is_one else f"{param}[{index}]"))
        if (tokens := tokens + len(encoded[-1].ids)) > _MOST_TOKENS:
            raise ApiError(f"{param} has more than {_MOST_TOKENS} tokens in all. Send fewer texts at a time.", param)
    return encoded


class _Reply(Reply):
    """One job with a step for each batch, so that a large request takes turns with the others."""

    def __init__(
        self, retriever: Retriever, texts: list[Encoded], width: int, name: str, fields: Callable[[Floats], Document]
    ) -> None:
        self._name, self._fields, self._tokens = name, fields, sum(len(text.ids) for text in texts)
        self._rows: list[Floats] = []
        self.jobs = [ThreadJob(_job(retriever, texts, width, self._rows))]

    def whole(self) -> Response:
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        fields = self._fields(np.concatenate(self._rows))
        return json_response({"object": "list", "model": self._name, **fields, "usage": usage})


def _job(retriever: Retriever, texts: list[Encoded], width: int, rows: list[Floats]) -> Job[Result]:
    """Appends to `rows`. Its result is for the metrics."""
    started = time.perf_counter()
    for batch in retriever.batches(texts):
        rows.append((yield from retriever.job(batch, width)))
    ids = [token for text in texts for token in text.ids]
    return Result("", [], ids, "stop", Timings(time.perf_counter() - started, 0))
