"""Contrastive search, from Su et al. (2022), "A Contrastive Framework for Neural Text Generation".

Of the `top_k` likeliest tokens it takes the one with the highest
(1 - alpha) * probability - alpha * (greatest cosine between its hidden state and an earlier token's).
"""

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.decoding.context import Context
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.sampling import log_total, ranked
from nspeed.runtime.scheduler import Job, StepRequest


def contrastive_search(context: Context, output: Continuation, logits: Floats, hidden: Floats) -> Job[None]:
    """Extend `output` to its end. `hidden` has the hidden state of each token of the context."""
    alpha = output.options.penalty_alpha
    past = _unit_rows(hidden)
    while True:
        scores = output.choices(logits)
        tokens = ranked(scores, output.options.top_k)
        if not context.room:
            # There is no position left at which to run the candidates, so only their probabilities count.
            output.choose(int(tokens[0]), logits, scores)
            return
        if context.is_stale(ahead=1):
            past = _unit_rows((yield from _hidden_states_again(context)))
        trials = [context.fork() for _ in tokens]
        try:
            # Left with its pages, the context would make every trial copy one.
            context.release()
            for trial, token in zip(trials, tokens.tolist(), strict=True):
                trial.tokens.append(token)
            answer = yield StepRequest([trial.feed() for trial in trials], hidden=True)
            states = _unit_rows(answer.hidden)
            # einsum, because a BLAS product would start threads that compete with ours.
            likeness = np.einsum("cw,tw->ct", states, past[: len(context.tokens)]).max(axis=1)
            best = int(((1 - alpha) * np.exp(scores[tokens] - log_total(scores)) - alpha * likeness).argmax())
            context.tokens, context.sequence = trials[best].tokens, trials[best].sequence.fork()
        finally:
            for trial in trials:
                trial.release()
        output.choose(int(tokens[best]), logits, scores)
        if output.finish_reason:
            return
        if len(past) < len(context.tokens):
            past = np.concatenate([past, np.empty_like(past)])
        past[len(context.tokens) - 1] = states[best]
        logits = answer.logits[best]


def _hidden_states_again(context: Context) -> Job[Floats]:
    """As the candidates see them, which are past long RoPE's threshold."""
    chunks: list[Floats] = []
    yield from context.prefill(lambda _, answer: chunks.append(answer.hidden), hidden=True, ahead=1)
    return np.concatenate(chunks)


def _unit_rows(rows: Floats) -> Floats:
    units: Floats = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return units
