"""Contrastive search, from Su et al. (2022), "A Contrastive Framework for Neural Text Generation".

Of the `top_k` likeliest tokens it takes the one with the highest
(1 - alpha) * probability - alpha * (greatest cosine between its hidden state and an earlier token's).
"""

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.decoding.continuation import Continuation
from nspeed.runtime.decoding.sampling import log_total, ranked
from nspeed.runtime.scheduler import Job, StepRequest, TokenSequence


def contrastive_search(sequence: TokenSequence, output: Continuation, logits: Floats, hidden: Floats) -> Job[None]:
    """Extend `output` to its end. `hidden` has the hidden state of each token of the context."""
    alpha = output.options.penalty_alpha
    past = _unit_rows(hidden)
    while True:
        scores = output.choices(logits)
        tokens = ranked(scores, output.options.top_k)
        if not sequence.room:
            # There is no position left at which to run the candidates, so only their probabilities count.
            output.choose(int(tokens[0]), logits, scores)
            return
        if sequence.is_stale(ahead=1):
            past = _unit_rows((yield from _hidden_states_again(sequence)))
        candidates = [sequence.fork() for _ in tokens]
        try:
            # Left with its pages, the sequence would make every candidate copy one.
            sequence.release()
            for candidate, token in zip(candidates, tokens.tolist(), strict=True):
                candidate.tokens.append(token)
            stepped = yield StepRequest([candidate.next_input() for candidate in candidates], hidden=True)
            states = _unit_rows(stepped.hidden)
            # einsum, because a BLAS product would start threads that compete with ours.
            similarity = np.einsum("cw,tw->ct", states, past[: len(sequence.tokens)]).max(axis=1)
            best = int(((1 - alpha) * np.exp(scores[tokens] - log_total(scores)) - alpha * similarity).argmax())
            sequence.tokens, sequence.cached = candidates[best].tokens, candidates[best].cached.fork()
        finally:
            for candidate in candidates:
                candidate.release()
        output.choose(int(tokens[best]), logits, scores)
        if output.finish_reason:
            return
        if len(past) < len(sequence.tokens):
            past = np.concatenate([past, np.empty_like(past)])
        past[len(sequence.tokens) - 1] = states[best]
        logits = stepped.logits[best]


def _hidden_states_again(sequence: TokenSequence) -> Job[Floats]:
    """Recompute the hidden states with the frequencies of the candidates, which are past LongRoPE's threshold."""
    chunks: list[Floats] = []
    yield from sequence.prefill(lambda _, stepped: chunks.append(stepped.hidden), hidden=True, ahead=1)
    return np.concatenate(chunks)


def _unit_rows(rows: Floats) -> Floats:
    units: Floats = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return units
