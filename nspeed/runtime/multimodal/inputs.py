"""The embeddings of a prompt's images and sounds, which are computed only when a step needs them."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import ModelFileError
from nspeed.formats.source import Floats
from nspeed.media.processors import Prepared
from nspeed.runtime.cache.kv_cache import CachedSequence
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.programs import TOKEN_TABLE
from nspeed.runtime.runner import CrossAttentionContext, Runner, SequenceInput
from nspeed.utils.forks import after_fork

_RECENT_BYTES = 128 * 10**6
_STORED_AT_ONCE = 512


class RecentRows:
    """The encoder cache. It keeps the towers' latest outputs, as prompts about one image may share no prefix."""

    def __init__(self, engine: BaseEngine, keeps: bool) -> None:
        self.engine = engine
        self._most_bytes = _RECENT_BYTES if keeps else 0
        self._rows: OrderedDict[bytes, Floats] = OrderedDict()
        self._renew_lock()
        after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = Lock()

    def rows(self, prepared: Prepared) -> Floats:
        with self._lock:
            rows = self._rows.get(prepared.key)
        if rows is None:
            rows = prepared.rows(self.engine.run_tower)
            table = self.engine.towers.get(TOKEN_TABLE)
            if table is None or rows.shape != (prepared.count, table.width * (1 + prepared.deepstack)):
                raise ModelFileError("The model's towers do not fit its decoder. Convert the checkpoint again.")
        with self._lock:
            self._rows[prepared.key] = rows
            self._rows.move_to_end(prepared.key)
            while sum(kept.nbytes for kept in self._rows.values()) > self._most_bytes:
                self._rows.popitem(last=False)
        return rows

    def clear(self) -> None:
        with self._lock:
            self._rows.clear()


@dataclass
class MultimodalItem:
    """One image or sound of a prompt."""

    prepared: Prepared
    recent: RecentRows

    @cached_property
    def rows(self) -> Floats:
        return self.recent.rows(self.prepared)

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        """A number for each row that no token has as its id, and no other item's row as its key."""
        stream = hashlib.shake_256(self.prepared.key).digest(8 * self.prepared.count)
        return np.frombuffer(stream, np.int64) | np.int64(-(2**63))


@dataclass(frozen=True)
class MultimodalInputs:
    """Rows that stand in for some of a prompt's tokens."""

    engine: BaseEngine
    # Each has the position of each of its rows, or -1 for those that the context has dropped.
    placed: Sequence[tuple[MultimodalItem, NDArray[np.intp]]]
    decoder: str | None = None  # The modality decoder that runs this prompt.

    def new_sequence(self) -> CachedSequence:
        return (self.engine.modality_decoder(self.decoder) if self.decoder else self.engine).new_sequence()

    def opened(self) -> AbstractContextManager[MultimodalInputs]:
        """The same, with whatever they must hold while the prompt and its continuations run."""
        return nullcontext(self)

    def cross_attention(self, position: int) -> CrossAttentionContext | None:
        """What the token at this position attends to besides its own sequence."""
        return None

    def step_end(self, start: int, stop: int) -> int:
        """Where a chunk from `start` to about `stop` must end. Tokens that attend to each other share a step."""
        return next((end for first, end in self._spans if first < stop < end), stop)

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        """The start and the stop of each run of tokens that attend to each other in both directions."""
        kept = (at[at >= 0] for item, at in self.placed if item.prepared.two_way)
        runs = (run for at in kept for run in np.split(at, np.flatnonzero(np.diff(at) > 1) + 1))
        return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]

    @cached_property
    def _grid_coordinates(self) -> NDArray[np.intp] | None:
        """M-RoPE's time, row and column of each token, up to the first after the last image.

        An image's rows and columns count on from its start, and the text after it from the highest of those.
        """
        parts: list[NDArray[np.intp]] = []
        index = position = 0
        for item, at in self.placed:
            if item.prepared.columns and len(kept := np.flatnonzero(at >= 0)):
                start = position + at[kept[0]] - index
                grid = start + np.stack([np.zeros_like(kept), *np.divmod(kept, item.prepared.columns)])
                parts += [np.tile(np.arange(position, start), (3, 1)), grid]
                index, position = at[kept[-1]] + 1, grid.max() + 1
        return np.hstack([*parts, np.full((3, 1), position)]) if parts else None

    def _coordinates(self, start: int, stop: int) -> NDArray[np.intp] | None:
        if (known := self._grid_coordinates) is None:
            return None
        indices = np.arange(start, stop)
        nearest = np.minimum(indices, known.shape[1] - 1)
        coordinates: NDArray[np.intp] = known[:, nearest] + (indices - nearest)
        return coordinates

    def completed(self, one: SequenceInput) -> SequenceInput:
        """A sequence's part of a step, with all that the media add to those tokens."""
        start, ids = one.sequence.length, np.array(one.token_ids)
        embeddings = extras = None
        for item, at in self.placed:
            if not (inside := (at >= start) & (at < start + len(ids))).any():
                continue
            if embeddings is None:
                embeddings = self.engine.run_tower(TOKEN_TABLE, ids)
            rows, places, width = item.rows[inside], at[inside] - start, embeddings.shape[1]
            embeddings[places] = rows[:, :width]
            if item.prepared.deepstack:
                extras = np.zeros((len(ids), rows.shape[1] - width), np.float32) if extras is None else extras
                extras[places] = rows[:, width:]
            if item.prepared.runs_as is not None:
                ids[places] = item.prepared.runs_as
        return replace(
            one,
            token_ids=ids.tolist(),
            embeddings=embeddings,
            extras=extras,
            coordinates=self._coordinates(start, start + len(ids)),
            spans=self._spans,
            cross_attention=self.cross_attention(start),
        )

    def _identity(self) -> bytes:
        """What the keys and values of all tokens depend on."""
        return ascii(self.decoder).encode()

    def cache_keys(self, tokens: Sequence[int]) -> list[int]:
        """The tokens as the prefix cache must see them: all images have the same token, but not the same keys."""
        keys = np.array(tokens, np.int64)
        for item, positions in self.placed:
            inside = (positions >= 0) & (positions < len(keys))
            keys[positions[inside]] = item.keys[inside]
        if self.decoder and len(keys):
            # Then no prompt shares a prefix with one that another decoder runs.
            first = hashlib.shake_256(self._identity() + keys[:1].tobytes()).digest(8)
            keys[:1] = np.frombuffer(first, np.int64) | np.int64(-(2**63))
        return list(keys.tolist())

    def without(self, start: int, stop: int) -> MultimodalInputs:
        """After these positions are cut out of the context."""
        placed = [
            (item, np.where(at < start, at, np.where(at < stop, -1, at - (stop - start)))) for item, at in self.placed
        ]
        return replace(self, placed=placed)


@dataclass(frozen=True)
class CrossAttentionInputs(MultimodalInputs):
    """Images that the text reaches through cross-attention, with transformers' cross-attention mask.

    From its placeholder to the next, the text attends to an image and to those whose placeholders come right before.
    The text before the first placeholder attends to all images, with their padding.
    """

    images: Sequence[tuple[MultimodalItem, int]] = ()  # Each with its placeholder's position.
    # Each applies from a position on. Only the result of `opened` has them.
    contexts: Sequence[tuple[int, CrossAttentionContext]] = ()

    @contextmanager
    def opened(self) -> Iterator[MultimodalInputs]:
        runner = self.engine.cross_kv_runners[self.decoder or ""]
        contexts: list[tuple[int, CrossAttentionContext]] = []
        with ExitStack() as stack:
            for image, position in self.images:
                if not contexts or position != contexts[-1][0] + 1:
                    source = stack.enter_context(runner.new_sequence())
                _store(runner, source, image.rows[: image.prepared.count - image.prepared.padding])
                contexts.append((position, CrossAttentionContext(source, source.length, True)))
            if contexts[0][0]:
                # The order of keys does not matter, so the first source grows into the one with everything.
                everything = contexts[0][1].source
                for (image, _), (_, context) in zip(self.images, contexts, strict=True):
                    stored = image.prepared.count - image.prepared.padding if context.source is everything else 0
                    _store(runner, everything, image.rows[stored:])
                contexts.insert(0, (0, CrossAttentionContext(everything, everything.length, False)))
            yield replace(self, contexts=contexts)

    def cross_attention(self, position: int) -> CrossAttentionContext:
        return next(context for start, context in reversed(self.contexts) if start <= position)

    def step_end(self, start: int, stop: int) -> int:
        return min([stop, *(first for first, _ in self.contexts if first > start)])

    def without(self, start: int, stop: int) -> MultimodalInputs:
        """An image is still attended to after its placeholder is cut out."""
        contexts = [(at if at < start else max(start, at - (stop - start)), context) for at, context in self.contexts]
        return replace(self, contexts=contexts)

    def _identity(self) -> bytes:
        return super()._identity() + b"".join(b"%d %b" % (at, image.prepared.key) for image, at in self.images)


def _store(runner: Runner, source: CachedSequence, rows: Floats) -> None:
    """Append the keys and values of a tower's rows to a source."""
    for start in range(0, len(rows), _STORED_AT_ONCE):
        part = np.ascontiguousarray(rows[start : start + _STORED_AT_ONCE])
        runner.run([SequenceInput(source, [0] * len(part), 0, embeddings=part)])
