"""Checks a call's options and prompts against the model that is to run them."""

from collections.abc import Mapping
from typing import Any

from nspeed.errors import OptionError
from nspeed.runtime.base_engine import BaseEngine
from nspeed.runtime.generate import Call, Generation
from nspeed.runtime.generation_config import defaults_for
from nspeed.runtime.media import Media
from nspeed.runtime.media_options import Given, check_options
from nspeed.runtime.option_checks import checked_values, named_ids, parse_options
from nspeed.runtime.options import SPEECH_OPTIONS, Options
from nspeed.runtime.prompts import embedding_rows
from nspeed.runtime.tokenizer import Tokenizer


def checked_options(
    given: Mapping[str, Any], engine: BaseEngine, tokenizer: Tokenizer, settings: Mapping[str, Any], *, is_speech: bool
) -> tuple[Options, frozenset[str]]:
    """The options, and the names of those that come from the model's `settings`."""
    values = checked_values(given)
    from_model = defaults_for(values, settings)
    options = parse_options(values, tokenizer.eos_token_ids, from_model)
    for name in () if is_speech else SPEECH_OPTIONS:
        if given.get(name) is not None:
            raise OptionError(f"{name} applies only to a speech model such as Whisper. Leave it out.")
    for name, value in values.items():
        if (highest := max(named_ids(name, value), default=0)) >= engine.vocab_size:
            raise OptionError(f"{name} has {highest}, and the model's ids end at {engine.vocab_size - 1}.")
    if options.prompt_logprobs and not engine.scores_text:
        raise OptionError("This model reads its prompt in both directions, so it has no prompt_logprobs.")
    return options, frozenset(from_model)


def checked_generation(call: Call, media: Media, prompt: object, embeddings: object, given: Given) -> Generation:
    engine = call.scheduler.engine
    check_options(given, media.settings)
    if embeddings is None:
        ids, attachments = media.join(prompt, given)
        return Generation(call, engine.checked(ids), attachments=attachments)
    if prompt is not None:
        raise OptionError("Give a prompt or inputs_embeds, not both.")
    if given.items:
        raise OptionError(
            "Images and sounds need a prompt's tokens to take their places in, which inputs_embeds lacks."
        )
    if call.options.prompt_logprobs or call.options.draft not in (None, "lookup"):
        raise OptionError("prompt_logprobs and a draft model need the prompt's tokens, which inputs_embeds lacks.")
    if engine.sights and engine.sights.opener is not None:
        raise OptionError("This model takes its positions from the prompt's tokens, which inputs_embeds lacks.")
    rows = embedding_rows(embeddings, engine.embedding_size)
    placeholder = engine.leading([0])  # Any token that does not make a prefix.
    return Generation(call, engine.checked([placeholder] * len(rows)), rows)
