"""Greedy search and sampling, with or without speculation."""

from dataclasses import dataclass

from nspeed.formats.source import Floats
from nspeed.runtime.decoding import sampling
from nspeed.runtime.decoding.context import Context
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.speculative import LONGEST_DRAFT, Drafter
from nspeed.runtime.scheduler import Job, StepRequest


@dataclass
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


def stepwise(
    context: Context,
    output: Continuation,
    logits: Floats,
    *,
    number: int,
    keep: int,
    drafter: Drafter | None,
    counts: DraftCounts,
) -> Job[None]:
    """Extend `output` to its end, from the logits that follow the context. `number` tells a prompt's samples apart.

    A guess never takes part in the choice. It only makes the next logits ready early, if the choice falls on it, so
    speculation gives the very tokens that would come without it, also when sampling.
    """
    options = output.options
    random = sampling.generator(options, number) if options.do_sample else None
    rows, guesses = logits[None], list[int]()
    try:
        while True:
            settled = len(context.tokens) - len(guesses)
            for row, guess in zip(rows, [*guesses, None], strict=True):
                scores = output.choices(row)
                token = sampling.draw(scores, options, random) if random else int(scores.argmax())
                output.choose(token, row, scores)
                counts.accepted += token == guess
                if token != guess or output.finish_reason:
                    break
                settled += 1
            if guesses:
                context.truncate(settled)
            if output.finish_reason:
                return
            context.tokens.append(token)
            if context.room < 0:
                context.shift(keep)
                if drafter:
                    drafter.reset()
                rows, guesses = (yield from context.prefill())[None], []
                continue
            if context.is_stale():
                rows, guesses = (yield from context.prefill())[None], []
                continue
            most = int(min(LONGEST_DRAFT, context.step_room, output.tokens_left - 1))
            guesses = drafter.guess(context.tokens, most) if drafter and most else []
            counts.drafted += len(guesses)
            context.tokens += guesses
            rows = (yield StepRequest([context.feed(1 + len(guesses))])).logits
    finally:
        if drafter:
            drafter.reset()
