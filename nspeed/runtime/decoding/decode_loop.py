"""The decode loop of greedy search and sampling, which also verifies the drafts of speculative decoding."""

from collections.abc import Callable

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.decoding import sampling
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.speculative import FULL_STEP, Speculation
from nspeed.runtime.scheduler import PAUSE, Job, StepRequest, TokenSequence

_NO_HIDDEN = np.empty((0, 0), np.float32)


def decode_loop(
    sequence: TokenSequence,
    output: Continuation,
    logits: Floats,
    keep: int,
    speculate: Callable[[], Speculation] | None = None,
    number: int = 0,
    pauses: bool = False,
) -> Job[tuple[int, int]]:
    """Extend `output` to its end, and return how many tokens were drafted and accepted.

    `logits` follow the sequence, a context shift spares `keep` tokens, and `number` tells a prompt's samples apart.
    There is no rejection sampling: each token is chosen as usual, and a draft token is accepted if it is the same. So
    speculative decoding gives the very tokens that would come without it, also when sampling. If it `pauses` after
    each accepted token, a stream's reader also gets each piece before the next token is chosen.
    """
    speculation, drafted, accepted = speculate() if speculate else None, 0, 0
    options = output.options
    random = sampling.generator(options, number) if options.do_sample else None
    rows, hidden, guesses = logits[None], _NO_HIDDEN, list[int]()
    try:
        while True:
            first = settled = len(sequence.tokens) - len(guesses)
            try:
                for row, guess in zip(rows, [*guesses, None], strict=False):
                    scores = output.choices(row)
                    token = sampling.draw(scores, options, random) if random else int(scores.argmax())
                    output.choose(token, row, scores)
                    accepted += token == guess
                    if token != guess or output.finish_reason:
                        break
                    if pauses:
                        yield PAUSE
                    settled += 1
            finally:
                if guesses:
                    sequence.truncate(settled)
            if output.finish_reason:
                return drafted, accepted
            sequence.tokens.append(token)
            if is_full := sequence.room < 0:
                sequence.shift(keep)
                if speculation:
                    speculation.reset()
            if is_full or sequence.is_stale():
                rows, hidden, guesses = (yield from sequence.prefill())[None], _NO_HIDDEN, []
                if speculation and not is_full:
                    speculation.reset()
                continue
            if speculation:
                most = int(min(FULL_STEP - 1, sequence.step_room, output.tokens_left - 1))
                guesses = speculation.guess(sequence.tokens, most, row, hidden[: settled - first + 1])
                sequence.tokens += guesses
            wants_hidden = speculation is not None and speculation.needs_hidden
            rows, hidden = yield StepRequest([sequence.next_input(len(guesses))], hidden=wants_hidden)
            if guesses and sequence.cached.length < len(sequence.tokens):  # The step had no memory for them.
                del sequence.tokens[-len(guesses) :]
                guesses = []
            drafted += len(guesses)
    finally:
        if speculation:
            speculation.reset()
