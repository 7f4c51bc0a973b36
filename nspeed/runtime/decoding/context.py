"""The tokens that the model attends to, together with their keys and values."""

import copy
import math
from collections.abc import Callable
from typing import Self

from nspeed.formats.source import Floats
from nspeed.runtime.base_engine import SequenceInput
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS, CachedSequence
from nspeed.runtime.cache.prefix_cache import PrefixCache
from nspeed.runtime.multimodal.inputs import MultimodalInputs
from nspeed.runtime.runner import CrossAttentionContext
from nspeed.runtime.scheduler import Job, Scheduler, StepOutput, StepRequest

_SCORED_CHUNK = 128  # Logits for a whole chunk of a prompt would take hundreds of megabytes.


class Context:
    """The sequence always holds the first of `tokens`; the rest are still to be run. Call `close` or `release`.

    `embeddings`, if any, stand in for as many of the first tokens. `source` is what an encoder made of the prompt.
    `attachments` stand in for the tokens of images and sounds.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        prefixes: PrefixCache,
        tokens: list[int],
        embeddings: Floats | None = None,
        reuse: bool = True,
        source: CachedSequence | None = None,
        attachments: MultimodalInputs | None = None,
    ) -> None:
        self.tokens = list(tokens)
        self._scheduler = scheduler
        self._embeddings, self._attachments = embeddings, attachments
        self._longest = scheduler.engine.context_length + scheduler.engine.leading(tokens)
        self._prefixes = prefixes if embeddings is None and source is None else None
        self._source, self._rope = source, scheduler.engine.rope
        self._horizon = len(tokens)  # The length whose RoPE frequencies the first keys have.
        self._alike: float = math.inf  # How many of the keys have them. Dynamic RoPE gives later ones others.
        self.sequence = self._new_sequence(reuse)

    def _new_sequence(self, reuse: bool) -> CachedSequence:
        # The last token is always run, because logits are not kept.
        kept = self._prefixes if reuse else None
        found = kept.find(self._keys(len(self.tokens) - 1), self._horizon) if kept else None
        if self._attachments and not (found and found.length):
            found = self._attachments.new_sequence()
        return found or self._scheduler.engine.new_sequence(self._source)

    @property
    def room(self) -> int:
        return self._longest - len(self.tokens)

    @property
    def step_room(self) -> float:
        """How many more tokens can join the next step, and leave its RoPE frequencies as they are."""
        return min(self.room, self._rope.last_alike(len(self.tokens)) - len(self.tokens))

    def is_stale(self, ahead: int = 0) -> bool:
        """Whether the tokens, with `ahead` more, have crossed long RoPE's threshold. `prefill` then runs them all."""
        return self._rope.next_switch(len(self.tokens) + ahead) != self._rope.next_switch(self._horizon)

    def fork(self) -> Self:
        child = copy.copy(self)
        child.tokens, child.sequence = list(self.tokens), self.sequence.fork()
        return child

    def feed(self, logits: int = 1) -> SequenceInput:
        """The tokens that are still to be run."""
        self._note_horizon(len(self.tokens))
        return SequenceInput(self.sequence, self.tokens[self.sequence.length :], logits, look=self._look())

    def _note_horizon(self, horizon: int) -> None:
        if self._rope.last_alike(horizon) != self._rope.last_alike(self._horizon):
            self._alike = min(self._alike, self.sequence.length)

    def _look(self) -> CrossAttentionContext | None:
        return self._attachments.look(self.sequence.length) if self._attachments else None

    def prefill(
        self, each_chunk: Callable[[int, StepOutput], None] | None = None, hidden: bool = False, ahead: int = 0
    ) -> Job[Floats]:
        """Run the tokens a chunk at a time, and return the last one's logits.

        `each_chunk` gets the position of each chunk, and the rows of all its tokens. RoPE counts `ahead` more in.
        """
        chunk = min(self._scheduler.prompt_chunk, _SCORED_CHUNK) if each_chunk else self._scheduler.prompt_chunk
        if again := self.is_stale(ahead):
            self._start_again(len(self.tokens) + ahead)
        self._note_horizon(len(self.tokens) + ahead)
        while True:
            if again and not each_chunk:
                self._skip_kept()
            start = self.sequence.length
            rows = None if self._embeddings is None else self._embeddings[start : start + chunk]
            rows = rows if rows is not None and len(rows) else None
            stop = self._scheduler.engine.chunk_end(self.tokens, start, chunk) if rows is None else start + len(rows)
            tokens = self.tokens[start : self._attachments.step_end(start, stop) if self._attachments else stop]
            if self._attachments:
                rows = self._attachments.embeddings(tokens, start)
            remaining = len(self.tokens) - start - len(tokens)
            wanted = len(tokens) if each_chunk else int(not remaining)
            answer = yield StepRequest(
                [SequenceInput(self.sequence, tokens, wanted, remaining + ahead, rows, self._look())],
                len(tokens),
                hidden,
            )
            if each_chunk:
                each_chunk(start, answer)
            # Prompts that start while this one runs can share its full pages, which are never copied.
            if (whole := self.sequence.length // PAGE_TOKENS * PAGE_TOKENS) > start:
                self._remember(whole)
            if not remaining:
                last: Floats = answer.logits[-1].copy()
                return last

    def _start_again(self, horizon: int) -> None:
        self.sequence.release()
        self.sequence = self._new_sequence(reuse=False)
        self._horizon, self._alike = horizon, math.inf

    def _skip_kept(self) -> None:
        """A prompt's beams or samples cross the threshold together, and only the first need run what they share."""
        found = self._new_sequence(reuse=True)
        if found.length > self.sequence.length:
            found, self.sequence = self.sequence, found
        found.release()

    def truncate(self, length: int) -> None:
        self.sequence.truncate(min(length, self.sequence.length))
        del self.tokens[length:]

    def shift(self, keep: int) -> None:
        """Drop the older half of a full context past its first `keep` tokens. `prefill` then runs the newer half."""
        resume = keep + max(1, (self.sequence.length - keep) // 2)
        self.sequence.truncate(keep)
        del self.tokens[keep:resume]
        if self._embeddings is not None:
            kept = [row for row in range(len(self._embeddings)) if not keep <= row < resume]
            self._embeddings = self._embeddings[kept]
        if self._attachments:
            self._attachments = self._attachments.without(keep, resume)
        self._prefixes = None  # No later prompt begins like this.
        if self._rope.last_alike(len(self.tokens)) != self._rope.last_alike(self._horizon) or self._alike < keep:
            self._start_again(len(self.tokens))

    def _keys(self, length: int) -> list[int]:
        tokens = self.tokens[:length]
        return self._attachments.cache_keys(tokens) if self._attachments else tokens

    def _remember(self, length: int) -> None:
        if self._prefixes:
            self._prefixes.keep(self._keys(int(min(length, self._alike))), self.sequence, self._horizon)

    def release(self) -> None:
        self.sequence.release()

    def close(self) -> None:
        """Like `release`, but a later prompt may reuse the pages."""
        try:
            self._remember(self.sequence.length)
        finally:
            self.release()
