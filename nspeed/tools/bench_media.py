"""The timed prefill of a prompt that begins with images or sounds."""

import time
from contextlib import ExitStack
from typing import Any

from nspeed.runtime.engine import Feed
from nspeed.runtime.media import Joined
from nspeed.runtime.media_options import ARGUMENTS, Given, check_options
from nspeed.runtime.model import Model
from nspeed.tools.bench_runs import Batch


def joined_prompt(model: Model, given: Given, text: list[int]) -> Joined:
    """The media, prepared anew, and then these tokens, less any that would be taken for a placeholder."""
    media = {medium: model.media.require(medium) for medium in given.items}
    check_options(given, media)
    tokens = {medium: settings.whole("token", 0) for medium, settings in media.items()}
    plain = min(set(range(len(tokens) + 1)) - set(tokens.values()))
    marks = [tokens[medium] for medium in media if not media[medium].flag("leads") for _ in given.items[medium]]
    ids = [plain if token in tokens.values() else token for token in text]
    return model.media.join([*marks, *ids], Given(given.items, given.options))


class MediaBatch(Batch):
    """The model must keep no prefixes, or its towers would run only once."""

    def __init__(self, model: Model, given: Given, size: int, depth: int) -> None:
        self._model, self._given, self._held = model, given, ExitStack()
        ids, attachments = joined_prompt(model, given, [0])
        assert attachments is not None
        self._media_tokens, self._has_variant = len(ids) - 1, attachments.decoder is not None
        super().__init__(model.engine, size, depth, self._held.enter_context(attachments.opened()))

    def _prompts(self) -> dict[str, Any]:
        """Only a prompt with the media gets their decoder."""
        if not self._has_variant:
            return super()._prompts()
        texts = [self._tokens(max(self._depth - self._media_tokens, 1)) for _ in range(self.size)]
        media = {ARGUMENTS[medium]: [list(items)] * self.size for medium, items in self._given.items.items()}
        return {"prompt": [joined_prompt(self._model, self._given, text).ids for text in texts], **media}

    def prefill(self, count: int) -> list[float]:
        """The seconds from the decoded media to their rows, and from those to the first token."""
        engine, encoding = self.engine, 0.0
        texts = [self._tokens(count) for _ in range(self.size)]
        with self._forks() as sequences:
            started = time.perf_counter()
            for sequence, text in zip(sequences, texts, strict=True):
                before = time.perf_counter()
                ids, attachments = joined_prompt(self._model, self._given, text)
                assert attachments is not None
                with attachments.opened() as opened:
                    rows, stop = opened.embeddings(ids, 0), 0
                    encoding += time.perf_counter() - before
                    while (start := stop) < len(ids):
                        stop = opened.step_end(start, engine.chunk_end(ids, start, engine.prompt_chunk))
                        left, own = len(ids) - stop, None if rows is None else rows[start:stop]
                        engine.step([Feed(sequence, ids[start:stop], int(not left), left, own, opened.look(start))])
            return [encoding, time.perf_counter() - started - encoding]

    def close(self) -> None:
        super().close()
        self._held.close()
