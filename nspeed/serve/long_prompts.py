"""Refuses a text of which a part is already far too long. To encode it all would take 100 bytes a character."""

from nspeed.runtime.tokenizer import Tokenizer
from nspeed.serve.errors import ApiError

_CHARACTERS_PER_TOKEN = 16  # Usual texts have 3 or 4, so one that fits is seldom encoded twice.
_LEAST_PART = 1 << 16


def refuse_if_far_too_long(text: str, tokenizer: Tokenizer, most_tokens: int, param: str) -> None:
    length = max(_LEAST_PART, _CHARACTERS_PER_TOKEN * most_tokens)
    while length < len(text):
        # What follows can change only the last few tokens of a part.
        if (tokens := len(tokenizer.encode(text[:length], False))) > 2 * most_tokens:
            raise ApiError(
                f"This server's maximum context length is {most_tokens} tokens. The prompt has {tokens} in the first "
                f"{length} of its {len(text)} characters. Reduce {param}.",
                param,
                code="context_length_exceeded",
            )
        length *= 4
