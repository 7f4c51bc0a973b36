"""The decode loop of greedy search and sampling, which also verifies the drafts of speculative decoding."""

from collections.abc import Callable

from nspeed.formats.source import Floats
from nspeed.runtime.decoding import sampling
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.speculative import LONGEST_DRAFT, Drafter
from nspeed.runtime.scheduler import Job, StepRequest, TokenSequence


def decode_loop(
    sequence: TokenSequence,
    output: Continuation,
    logits: Floats,
    keep: int,
    new_drafter: Callable[[], Drafter] | None = None,
    number: int = 0,
) -> Job[tuple[int, int]]:
    """Extend `output` to its end, and return how many tokens were drafted and accepted.

    `logits` follow the sequence, a context shift spares `keep` tokens, and `number` tells a prompt's samples apart.
    There is no rejection sampling: each token is chosen as usual, and a draft token is accepted if it is the same. So
    speculative decoding gives the very tokens that would come without it, also when sampling.
    """
    drafter, drafted, accepted = new_drafter() if new_drafter else None, 0, 0
    options = output.options
    random = sampling.generator(options, number) if options.do_sample else None
    rows, guesses = logits[None], list[int]()
    try:
        while True:
            settled = len(sequence.tokens) - len(guesses)
            for row, guess in zip(rows, [*guesses, None], strict=True):
                scores = output.choices(row)
                token = sampling.draw(scores, options, random) if random else int(scores.argmax())
                output.choose(token, row, scores)
                accepted += token == guess
                if token != guess or output.finish_reason:
                    break
                settled += 1
            if guesses:
                sequence.truncate(settled)
            if output.finish_reason:
                return drafted, accepted
            sequence.tokens.append(token)
            if is_full := sequence.room < 0:
                sequence.shift(keep)
                if drafter:
                    drafter.reset()
            if is_full or sequence.is_stale():
                rows, guesses = (yield from sequence.prefill())[None], []
                continue
            most = int(min(LONGEST_DRAFT, sequence.step_room, output.tokens_left - 1))
            guesses = drafter.guess(sequence.tokens, most) if drafter and most else []
            drafted += len(guesses)
            sequence.tokens += guesses
            rows = (yield StepRequest([sequence.next_input(1 + len(guesses))])).logits
    finally:
        if drafter:
            drafter.reset()
