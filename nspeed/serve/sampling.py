"""Turns a request's sampling parameters into generation options and logits processors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nspeed.errors import OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.chat.schemas import objects_in
from nspeed.runtime.options import LogitsProcessor, checked_value
from nspeed.serve.errors import ApiError
from nspeed.serve.request import Sampling

_SEEDS = 2**64


def generation_options(body: Sampling) -> dict[str, Any]:
    """At temperature 0 the filters and the seed cannot change a token, and clients send them all the same."""
    options: dict[str, Any] = {
        "skip_special_tokens": body.skip_special_tokens,
        "stop_strings": body.stop or None,
        "repetition_penalty": body.repetition_penalty,
        "min_new_tokens": body.min_tokens if "min_tokens" in body.model_fields_set else None,
        "ignore_generation_config": _ignored_settings(body),
        "eos_token_id": [] if body.ignore_eos else None,
    }
    if body.temperature == 0:
        return options
    top_k = None if body.top_k is None else max(0, body.top_k)
    return options | body.model_dump(include={"temperature", "top_p", "min_p"}) | {"do_sample": True, "top_k": top_k}


def _ignored_settings(body: Sampling) -> tuple[str, ...]:
    try:
        names: tuple[str, ...] = checked_value("ignore_generation_config", body.ignore_generation_config)
    except OptionError as error:
        raise ApiError(str(error), "ignore_generation_config") from None
    return names


def choice_seed(body: Sampling, number: int) -> int | None:
    """The first choice has the request's seed, and no other has one that a request can name."""
    return None if body.seed is None else body.seed % _SEEDS + number * _SEEDS


def biases(body: Sampling, vocab_size: int) -> list[LogitsProcessor]:
    for key in body.logit_bias:
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocab_size):
            raise ApiError(f"logit_bias has {key!r:.40}, and token ids run from 0 to {vocab_size - 1}.", "logit_bias")
    tokens, amounts = np.array([*map(int, body.logit_bias)]), np.array([*body.logit_bias.values()], np.float32)

    def add(ids: list[int], logits: Floats) -> None:
        logits[tokens] += amounts

    return [add] if body.logit_bias else []


def penalties(body: Sampling, prompt_length: int) -> list[LogitsProcessor]:
    """OpenAI's penalties count only what has been generated."""

    presence, frequency = body.presence_penalty, body.frequency_penalty  # The body itself is not kept.

    def subtract(ids: list[int], logits: Floats) -> None:
        seen, counts = np.unique(np.array(ids[prompt_length:], np.int64), return_counts=True)
        logits[seen] -= presence + frequency * counts

    return [subtract] if presence or frequency else []


def self_contained(schema: Mapping[str, Any], param: str) -> dict[str, Any]:
    """Refuse a remote $ref, in case llguidance ever follows one, and drop the key that would change its settings."""
    for one in objects_in(dict(schema)):
        if isinstance(target := one.get("$ref"), str) and not target.startswith("#"):
            raise ApiError(
                f"A $ref in {param} points outside its schema, and this server opens no URL or file. "
                "Put the definition under $defs.",
                param,
            )
    return {key: value for key, value in schema.items() if key != "x-guidance"}
