"""The steps of tokenizer.json that embedders and rerankers rely on: lower-casing, and the frame around a pair."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, TypeAlias

import tokenizers

from nspeed.convert.tokenizer.pre_tokenizers import steps

# A text, "A" or "B", or a special token's id, and then its token type.
Piece: TypeAlias = tuple[str | int, int]


def frame(single: Sequence[Piece], pair: Sequence[Piece], texts: Sequence[str] | dict[int, str]) -> dict[str, Any]:
    """A post-processor. `texts` has the special tokens by id."""

    def written(pieces: Sequence[Piece]) -> list[dict[str, Any]]:
        return [
            {"Sequence" if isinstance(one, str) else "SpecialToken": {"id": str(one), "type_id": token_type}}
            for one, token_type in pieces
        ]

    ids = [one for one, _ in (*single, *pair) if isinstance(one, int)]
    special = {str(one): {"id": str(one), "ids": [one], "tokens": [texts[one]]} for one in ids}
    return {"type": "TemplateProcessing", "single": written(single), "pair": written(pair), "special_tokens": special}


def without_token_types(text: str) -> str:
    """The tokenizer with type 0 for every token. Its frame is read off samples, as there are many ways to state it."""
    tokenizer = tokenizers.Tokenizer.from_str(text)
    single, pair = tokenizer.encode("a"), tokenizer.encode("a", "b")
    if not any(pair.type_ids):
        return text

    def pieces(sample: tokenizers.Encoding) -> list[Piece]:
        found: list[Piece] = []
        names = iter("AB")
        places = zip(sample.ids, sample.special_tokens_mask, sample.type_ids, strict=True)
        for (is_special, _), run in groupby(places, lambda place: place[1:]):
            found += [(place[0], 0) for place in run] if is_special else [(next(names), 0)]
        return found

    texts = dict(zip((*single.ids, *pair.ids), (*single.tokens, *pair.tokens), strict=True))
    return _dumps(json.loads(text) | {"post_processor": frame(pieces(single), pieces(pair), texts)})


def with_lower_case(text: str) -> str:
    document = json.loads(text)
    present = steps(document["normalizer"], "normalizers")
    if any(step["type"] == "Lowercase" for step in present):
        return text
    return _dumps(document | {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *present]}})


def _dumps(document: dict[str, Any]) -> str:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))
