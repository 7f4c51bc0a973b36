"""The timed runs behind ns-bench: prefill and decode of random tokens, whole transcriptions, and peak memory."""

import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from nspeed.formats.source import Floats
from nspeed.runtime.cache.kv_cache import CachedSequence
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.model import Model
from nspeed.runtime.multimodal.inputs import MultimodalInputs
from nspeed.runtime.multimodal.options import ARGUMENTS, GivenMedia, check_options
from nspeed.runtime.multimodal.processor import ProcessedPrompt
from nspeed.runtime.runner import SequenceInput


def _laps(times: list[float]) -> list[float]:
    return [end - start for start, end in itertools.pairwise(times)]


class RandomBatch:
    """Sequences that each hold `depth` random tokens. They share no pages, so the caches of the CPU get no help.

    A run returns its seconds for each token that it picked, and leaves the sequences as it found them.
    """

    def __init__(self, engine: BaseEngine, size: int, depth: int, media_inputs: MultimodalInputs | None = None) -> None:
        """With `media_inputs`, which are open, the tokens run as those after their prompt do."""
        self.engine, self.size, self._depth = engine, size, depth
        self._cross_attention = media_inputs.cross_attention(sys.maxsize) if media_inputs else None
        self._random = np.random.default_rng()
        self._sequences = [(media_inputs or engine).new_sequence() for _ in range(size)]
        for sequence in self._sequences if depth else ():
            engine.extend(sequence, self._tokens(depth), logits=0, cross_attention=self._cross_attention)

    def _tokens(self, count: int) -> list[int]:
        tokens: list[int] = self._random.integers(self.engine.vocab_size, size=count).tolist()
        return tokens

    @contextmanager
    def _forks(self) -> Iterator[list[CachedSequence]]:
        """A run works on forks, because a recurrent state cannot be cut back to the depth."""
        forks = [sequence.fork() for sequence in self._sequences]
        try:
            with self.engine.pages.lock:
                for fork in forks:
                    fork.make_room(0)  # Copies a half-filled page before the clock starts.
            yield forks
        finally:
            for fork in forks:
                fork.release()

    def prefill(self, count: int) -> list[float]:
        prompts = [self._tokens(count) for _ in self._sequences]
        with self._forks() as sequences:
            start = time.perf_counter()
            for sequence, prompt in zip(sequences, prompts, strict=True):
                self.engine.extend(sequence, prompt).argmax()
            return [time.perf_counter() - start]

    def decode(self, count: int) -> list[float]:
        tokens = self._tokens(self.size)
        with self._forks() as sequences:
            times = [time.perf_counter()]
            for _ in range(count):
                inputs = [
                    SequenceInput(sequence, [token], cross_attention=self._cross_attention)
                    for sequence, token in zip(sequences, tokens, strict=True)
                ]
                tokens = self.engine.step(inputs).argmax(axis=1).tolist()
                times.append(time.perf_counter())
        return _laps(times)

    def _prompts(self) -> dict[str, Any]:
        """The arguments of `generate` that bring each sequence to the depth."""
        return {"prompt": [self._tokens(max(self._depth, 1)) for _ in self._sequences]}

    def search(self, model: Model, beams: int, count: int) -> list[float]:
        """Real beam search, with its forks and its ranking. The clock starts once the prompts have run."""
        reached: dict[int, float] = {}

        def note_time(token_ids: Sequence[int], logits: Floats) -> Floats:
            reached[len(token_ids)] = time.perf_counter()
            return logits

        model.generate(
            **self._prompts(),
            num_beams=beams,
            min_new_tokens=count + 1,
            max_new_tokens=count + 1,
            batch_size=self.size,
            logits_processor=note_time,
            ignore_generation_config=True,
        )
        return _laps([reached[length] for length in sorted(reached)])

    def close(self) -> None:
        for sequence in self._sequences:
            sequence.release()


def joined_prompt(model: Model, given: GivenMedia, text: list[int]) -> ProcessedPrompt:
    """The media, prepared anew, and then these tokens, less any that would be taken for a placeholder."""
    media = {medium: model.media.require(medium) for medium in given.items}
    check_options(given, media)
    tokens = {medium: settings.whole("token", 0) for medium, settings in media.items()}
    plain = min(set(range(len(tokens) + 1)) - set(tokens.values()))
    placeholders = [tokens[medium] for medium in media if not media[medium].flag("leads") for _ in given.items[medium]]
    ids = [plain if token in tokens.values() else token for token in text]
    return model.media.join([*placeholders, *ids], GivenMedia(given.items, given.options))


class MediaBatch(RandomBatch):
    """The model must keep no prefixes, or its towers would run only once."""

    def __init__(self, model: Model, given: GivenMedia, size: int, depth: int) -> None:
        self._model, self._given, self._held = model, given, ExitStack()
        ids, media_inputs = joined_prompt(model, given, [0])
        assert media_inputs is not None
        self._media_tokens, self._has_own_decoder = len(ids) - 1, media_inputs.decoder is not None
        super().__init__(model.engine, size, depth, self._held.enter_context(media_inputs.opened()))

    def _prompts(self) -> dict[str, Any]:
        """Only a prompt with the media gets their decoder."""
        if not self._has_own_decoder:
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
                ids, media_inputs = joined_prompt(self._model, self._given, text)
                assert media_inputs is not None
                with media_inputs.opened() as opened:
                    for item, _ in opened.placed:
                        item.rows  # noqa: B018 (This runs the towers.)
                    encoding, stop = encoding + time.perf_counter() - before, 0
                    while (start := stop) < len(ids):
                        stop = opened.step_end(start, engine.chunk_end(ids, start, engine.prompt_chunk))
                        left = len(ids) - stop
                        engine.step([opened.completed(SequenceInput(sequence, ids[start:stop], int(not left), left))])
            return [encoding, time.perf_counter() - started - encoding]

    def close(self) -> None:
        super().close()
        self._held.close()


class _Clock:
    """A logits processor that notes when each step of decoding ends. Beams share their step."""

    def __init__(self) -> None:
        self.laps: list[float] = []
        self.window_starts: list[float] = []  # When each window's first logits were ready.
        self._length, self._last = -1, 0.0

    def __call__(self, token_ids: Sequence[int], logits: Floats) -> None:
        if len(token_ids) != self._length:
            now = time.perf_counter()
            if len(token_ids) == self._length + 1:
                self.laps.append(now - self._last)
            else:
                self.window_starts.append(now)
            self._length, self._last = len(token_ids), now


def transcription(model: Model, audio: Sequence[Any], beams: int) -> tuple[dict[str, float | None], list[float]]:
    """The figures of transcribing the recordings, from file to text, and the seconds of each decoding step."""
    assert model.engine.encoder
    clock, started = _Clock(), time.perf_counter()
    found = [model.transcribe(one, return_timestamps=None, num_beams=beams, logits_processor=clock) for one in audio]
    seconds, decoding, heard = time.perf_counter() - started, sum(clock.laps), sum(one.duration for one in found)
    rows = len(clock.window_starts) * model.engine.encoder.most_rows
    return {
        "audio_s": heard,
        "total_s": seconds,
        "times_real_time": heard / seconds,
        "prompt_tokens": rows,
        "new_tokens": len(clock.laps),
        "prefill_tokens_s": rows / (seconds - decoding) if rows else None,
        "first_token_ms": 1000 * (clock.window_starts[0] - started) if rows else None,
        "decode_tokens_s": len(clock.laps) / decoding if decoding else None,
    }, clock.laps
