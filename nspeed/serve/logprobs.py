"""The log-probabilities of a reply's tokens and of their top alternatives, in OpenAI's two formats."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from nspeed.runtime.decoding.sampling import log_total, ranked
from nspeed.runtime.generate import Generation
from nspeed.runtime.results import Result
from nspeed.runtime.scheduler import Job

Spelling = Callable[[int], bytes]


class Scored(NamedTuple):
    token: int
    logprob: float | None  # The first token of a prompt has none.
    top: list[tuple[int, float]]


def scoring(generation: Generation, count: int, with_prompt: bool, scored: list[Scored]) -> Job[Result]:
    """The generation's job, which also appends to `scored`. It reads the logits before any penalty or filter."""
    output = generation.output
    position = 1 if with_prompt else len(output.ids)
    if with_prompt:
        scored.append(Scored(int(output.ids[0]), None, []))
    with closing(generation.job()) as job:
        try:
            request = next(job)
            while True:
                stepped = yield request
                try:
                    request = job.send(stepped)
                finally:
                    for row, token in zip(stepped.logits, output.ids[position:].tolist(), strict=False):
                        total = log_total(row)
                        top = [(int(one), float(row[one]) - total) for one in ranked(row, count)] if count else []
                        scored.append(Scored(token, float(row[token]) - total, top))
                        position += 1
        except StopIteration as end:
            result: Result = end.value
            return result


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        # OpenAI's way to keep the parts of characters apart.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(scored: Sequence[Scored], spell: Spelling) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        data = spell(token)
        return {"token": _name(data), "logprob": logprob, "bytes": list(data)}

    content = [entry(token, logprob) | {"top_logprobs": [entry(*one) for one in top]} for token, logprob, top in scored]
    return {"content": content, "refusal": None}


def completion_logprobs(scored: Sequence[Scored], offsets: Sequence[int], spell: Spelling) -> dict[str, Any]:
    def likeliest(token: int, logprob: float, top: list[tuple[int, float]]) -> dict[str, float]:
        named: dict[str, float] = {}
        for one, value in [*top, (token, logprob)]:
            named.setdefault(_name(spell(one)), value)
        return named

    return {
        "tokens": [_name(spell(one.token)) for one in scored],
        "token_logprobs": [one.logprob for one in scored],
        "top_logprobs": [None if logprob is None else likeliest(token, logprob, top) for token, logprob, top in scored],
        "text_offset": list(offsets),
    }


def characters(data: bytes) -> int:
    """How many characters begin in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def prompt_offsets(text: str, tokens: Sequence[int], spell: Spelling) -> list[int]:
    """Where each token begins in the text. A tokenizer may have added a BOS or a space, which the text lacks."""
    data, position, offsets = text.encode(), 0, [0]
    for spelled in map(spell, tokens):
        found = next(
            (one for one in (spelled, spelled[1:] * (spelled[:1] == b" ")) if data.startswith(one, position)), b""
        )
        position += len(found)
        offsets.append(offsets[-1] + characters(found))
    return offsets[:-1]
