"""The timed prefill of a prompt that begins with images or sounds."""

import time

from nspeed.runtime.engine import Feed
from nspeed.runtime.media import Joined
from nspeed.runtime.media_options import Given, check_options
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
        super().__init__(model.engine, size, depth)
        self._model, self._given = model, given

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
                rows = attachments.embeddings(ids, 0)
                assert rows is not None
                encoding += time.perf_counter() - before
                stop = 0
                while (start := stop) < len(ids):
                    stop = engine.chunk_end(ids, start, engine.prompt_chunk)
                    left = len(ids) - stop
                    engine.step([Feed(sequence, ids[start:stop], int(not left), left, rows[start:stop])])
            return [encoding, time.perf_counter() - started - encoding]
