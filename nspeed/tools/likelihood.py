"""The log-likelihoods of many continuations. They share steps, and a context or a start that they share runs once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nspeed.errors import InputError
from nspeed.formats.source import Floats
from nspeed.runtime.cache.kv_cache import CachedSequence
from nspeed.runtime.cache.prefix_cache import PrefixCache
from nspeed.runtime.decoding.sampling import log_total
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.runner import SequenceInput
from nspeed.runtime.scheduler import Job, Scheduler, StepRequest

# Long inputs fill a step by themselves, so running more of them at once would only cost cache memory.
_CACHED_TOKENS = 8192
_STEP_ROWS = 512  # Of logits, which take half a megabyte each with a large vocabulary.


class Likelihood(NamedTuple):
    logprob: float
    greedy: bool  # Whether each token was the model's first choice.


def likelihoods(
    engine: BaseEngine,
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
    batch_size: int = 16,
    advance: Callable[[int], object] = lambda count: None,
) -> list[Likelihood]:
    """Score each (context, continuation). A context that is too long loses its start. `advance` counts pairs done."""
    if not engine.scores_text:
        raise InputError(
            "This model reads its prompt in both directions, so it gives no log-likelihood of a text. "
            "Use a task that generates."
        )
    context_length = engine.context_length
    groups: dict[tuple[tuple[int, ...], int], list[int]] = defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        # The last token is only predicted, so it needs no place in the context.
        room = context_length + 1 - len(continuation)
        if room < 1:
            raise InputError(f"A continuation has {len(continuation)} tokens, and the context holds {context_length}.")
        if continuation:
            engine.checked(continuation)
        kept = tuple(engine.checked(context[-room:]))
        # Where RoPE depends on the length, only continuations of one length see the same context.
        groups[kept, max(0, len(continuation) - 1) if engine.rope else 0].append(index)

    longest = min(context_length, max((sum(map(len, pair)) for pair in pairs), default=1))
    at_once = max(1, min(batch_size, _CACHED_TOKENS // longest))
    # In sorted order, the context that shares most with the next one is among the latest.
    prefixes = PrefixCache(engine, 0 if engine.rope else 2 * longest)
    scheduler, rows = Scheduler(engine), max(1, _STEP_ROWS // at_once)
    results = [Likelihood(0.0, True)] * len(pairs)

    def score_group(context: tuple[int, ...], ahead: int) -> Job[None]:
        shared = prefixes.find(context[:-1])
        try:
            last = yield from _prefill(scheduler, shared, context, ahead)
            prefixes.keep(context, shared)
            for index in groups[context, ahead]:
                results[index] = yield from _score(shared, last, pairs[index][1], rows)
                advance(1)
        finally:
            shared.release()

    try:
        scheduler.run(scheduler.together([score_group(*key) for key in sorted(groups)], at_once))
    finally:
        prefixes.clear()
    return results


def _prefill(scheduler: Scheduler, sequence: CachedSequence, context: Sequence[int], ahead: int) -> Job[Floats]:
    while True:
        ids = context[sequence.length : sequence.length + scheduler.prompt_chunk]
        remaining = len(context) - sequence.length - len(ids)
        output = yield StepRequest([SequenceInput(sequence, ids, int(not remaining), remaining + ahead)], len(ids))
        if not remaining:
            last: Floats = output.logits[0].copy()
            return last


def _score(context: CachedSequence, last: Floats, continuation: Sequence[int], rows: int) -> Job[Likelihood]:
    picks = [_pick(last, token) for token in continuation[:1]]
    sequence, inputs = context.fork(), continuation[:-1]
    try:
        for start in range(0, len(inputs), rows):
            ids = inputs[start : start + rows]
            output = yield StepRequest(
                [SequenceInput(sequence, ids, len(ids), len(inputs) - start - len(ids))], len(ids)
            )
            picks += map(_pick, output.logits, continuation[start + 1 : start + 1 + rows])
    finally:
        sequence.release()
    return Likelihood(float(sum(pick.logprob for pick in picks)), all(pick.greedy for pick in picks))


def _pick(logits: Floats, token: int) -> Likelihood:
    return Likelihood(float(logits[token]) - log_total(logits), int(logits.argmax()) == token)
