"""Joins a prompt with its images or sounds. Each has one placeholder token there, which grows to hold its rows."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats, Metadata
from nspeed.media.processors import MEDIA, Prepared, RunTower, processor_for
from nspeed.media.settings import MediaSettings, media_settings
from nspeed.runtime.engine import BaseEngine
from nspeed.runtime.multimodal.inputs import CrossAttentionInputs, MultimodalInputs, MultimodalItem, RecentRows
from nspeed.runtime.multimodal.options import NOUNS, GivenMedia
from nspeed.runtime.multimodal.placeholders import (
    Chat,
    before_bos,
    chat_media,
    chat_with_media,
    is_chat,
    media_parts,
    unnumbered,
    without_gaps,
)
from nspeed.runtime.options import Options
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.validation import token_list

# It takes a chat, a function that renders it with its media through a template, and the placeholders in its text.
EncodeChat: TypeAlias = Callable[[Chat, Callable[[Chat, Callable[[Chat], str]], str], Collection[str]], list[int]]


def _can_be_read_again(items: Sequence[Any]) -> bool:
    """A pipe or an open file cannot, and a URL should not."""
    return all(
        os.path.isfile(item) if isinstance(item, str | os.PathLike) else not hasattr(item, "read")  # noqa: PTH113 (Path's check fails on an over-long name)
        for item in items
    )


def _deferred(prepare: Callable[[], list[Prepared]]) -> list[Prepared]:
    """What `prepare` gives, without the features. Those are made again when needed, which is cheap beside a tower."""
    ready: dict[int, Prepared] = {}

    def rows(index: int, key: bytes, run: RunTower) -> Floats:
        if index not in ready:
            ready.update(enumerate(prepare()))
        one = ready.pop(index, None)
        if one is None or one.key != key:
            raise InputError("An image or a sound changed while its prompt was waiting. Leave it alone until the end.")
        return one.rows(run)

    return [replace(one, compute=functools.partial(rows, index, one.key)) for index, one in enumerate(prepare())]


class ProcessedPrompt(NamedTuple):
    ids: list[int]
    multimodal: MultimodalInputs | None


class MultimodalProcessor:
    """What a model takes besides text, which may be nothing."""

    def __init__(
        self,
        metadata: Metadata,
        engine: BaseEngine,
        tokenizer: Tokenizer,
        tokenize: Callable[[object], Sequence[Any]],
        keeps_rows: bool,
    ) -> None:
        """`tokenize` gives the ids of a prompt that has no media."""
        self.settings = media_settings(metadata)
        self.recent = RecentRows(engine, keeps_rows)
        self._engine, self._tokenizer, self._tokenize = engine, tokenizer, tokenize
        # Gives the engine the vision tower of an mmproj file, if there is one, and returns its settings.
        self.add_vision_tower: Callable[[], dict[str, MediaSettings]] = dict

    def require(self, medium: str) -> MediaSettings:
        if medium == "image" and medium not in self.settings:
            with self._engine.pages.lock:
                if medium not in self.settings:
                    self.settings = self.settings | self.add_vision_tower()
        if medium not in self.settings:
            raise InputError(
                f"This model cannot take {NOUNS[medium]}s: it has no {medium} encoder that nspeed runs. "
                f"Leave the {NOUNS[medium]} out, or use a model that has one."
            )
        return self.settings[medium]

    def join(self, prompt: object, given: GivenMedia, encode_chat: EncodeChat | None = None) -> ProcessedPrompt:
        """The prompt's ids, which the caller checks against the context, and the rows that stand in for some."""
        media = {medium: self.require(medium) for medium in (*given.items, *chat_media(prompt))}
        items = media_parts(prompt, given.items) if is_chat(prompt) else given.items
        if not items:
            return ProcessedPrompt(list(self._tokenize(prompt)), None)
        prepared = {medium: self._prepare(items[medium], media[medium], given, tuple(media)) for medium in items}
        ids = token_list(self._with_placeholders(prompt, media, prepared, encode_chat), self._engine.known_tokens)
        # Of several media that each have a decoder, the file's first counts.
        owner = next((one for medium, one in self.settings.items() if medium in media and one.has("decoder")), None)
        decoder = owner.text("decoder") if owner else None
        if owner and decoder in self._engine.cross_kv_runners:
            return ProcessedPrompt(ids, self._cross_attention_inputs(ids, owner, prepared))
        for medium, settings in media.items():
            ids = self._expanded(ids, settings, prepared[medium])
        placed = []
        for medium, settings in media.items():
            positions = np.flatnonzero(np.array(ids) == settings.whole("token", 0))
            ends = itertools.accumulate(one.count for one in prepared[medium])
            for one, end in zip(prepared[medium], ends, strict=True):
                own = positions[end - one.count : end]
                if one.columns and own[-1] - own[0] >= one.count:
                    raise InputError(f"The prompt must have the {one.count} tokens of an image in one run.")
                placed.append((MultimodalItem(one, self.recent), own))
        return ProcessedPrompt(ids, MultimodalInputs(self._engine, placed, decoder))

    def _cross_attention_inputs(
        self, ids: list[int], settings: MediaSettings, prepared: Mapping[str, list[Prepared]]
    ) -> CrossAttentionInputs:
        if len(prepared) > 1:
            raise InputError("This model takes either images or sounds in a prompt, not both.")
        own, positions = prepared[settings.medium], np.flatnonzero(np.array(ids) == settings.whole("token", 0))
        if len(positions) != len(own):
            raise self._miscounted(len(positions), len(own), settings)
        images = [(MultimodalItem(one, self.recent), int(at)) for one, at in zip(own, positions, strict=True)]
        return CrossAttentionInputs(self._engine, (), settings.text("decoder"), images)

    def _miscounted(self, found: int, given: int, settings: MediaSettings) -> InputError:
        token = self._placeholder(settings)
        return InputError(
            f"The prompt has {self._tokenizer.decode([token]) or token} {found} times, for {given} "
            f"{NOUNS[settings.medium]}{'s' * (given != 1)}. Write it once for each."
        )

    def _prepare(
        self, items: Sequence[Any], settings: MediaSettings, given: GivenMedia, media: tuple[str, ...]
    ) -> list[Prepared]:
        kind, medium = processor_for(settings), settings.medium
        options = {name: value for name, value in given.options.items() if name.startswith(medium)}
        if unheeded := sorted(options.keys() - set(kind.OPTIONS)):
            raise OptionError(f"This model prepares every {NOUNS[medium]} in one way. Leave {unheeded[0]} out.")
        key, options = (medium, media, *map(id, items)), {**options, MEDIA: media}
        if key not in given.prepared:
            prepare = functools.partial(kind.prepare, items, settings, options)
            waits = len(given.prepared) >= Options.batch_size and _can_be_read_again(items)
            found = [
                replace(one, key=given.salt + medium.encode() + one.key)
                for one in (_deferred(prepare) if waits else prepare())
            ]
            given.prepared[key] = items, found  # With the items, so that their ids stay theirs.
        return given.prepared[key][1]

    def _with_placeholders(
        self,
        prompt: object,
        media: Mapping[str, MediaSettings],
        prepared: Mapping[str, list[Prepared]],
        encode_chat: EncodeChat | None,
    ) -> Sequence[Any]:
        tokenizer = self._tokenizer
        tokens = {medium: self._placeholder(settings) for medium, settings in media.items()}
        leading = [tokens[medium] for medium in media if media[medium].flag("leads") for _ in prepared[medium]]
        if leading:
            ids = list(self._tokenize("" if prompt is None else prompt))
            # The model goes on from the text, so that must not be closed as BERT's tokenizer closes it.
            is_closed = prompt is None or isinstance(prompt, str)
            return [*leading, *(ids[:-1] if is_closed and ids and ids[-1] in tokenizer.eos_token_ids else ids)]
        texts = {medium: tokenizer.decode([token]) for medium, token in tokens.items()}
        framed = {medium: self._framed_placeholder(settings) for medium, settings in media.items()}
        written = {medium: "".join(tokenizer.decode([token]) for token in framed[medium]) for medium in media}
        counts = {medium: len(prepared[medium]) for medium in media}
        for medium, settings in media.items():
            if settings.has("numbered"):
                prompt = unnumbered(prompt, settings.text("numbered"), texts[medium])
            if settings.flag("before_bos") and isinstance(prompt, str):
                prompt = before_bos(prompt, texts[medium], counts[medium], tokenizer)
        if isinstance(prompt, str) and not set(tokens.values()) & set(ids := tokenizer.encode(prompt)):
            if tokenizer.chat_template is None:
                bos = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
                places = (token for medium in media for token in framed[medium] * counts[medium])
                return [*bos, *places, *ids[len(bos) :]]
            prompt = [{"role": "user", "content": prompt}]
        if not is_chat(prompt):
            return self._tokenize(self._written_out(prompt, media, prepared) if isinstance(prompt, str) else prompt)
        is_numbered = any(settings.has("numbered") for settings in media.values())

        def render(messages: Chat, template: Callable[[Chat], str]) -> str:
            chat = chat_with_media(messages, texts, written, counts, tokenizer)
            text = template(without_gaps(chat, texts.values()) if is_numbered else chat)
            return self._written_out(text, media, prepared)

        # Where parts give the places, a placeholder in the text is only a word.
        typed = [text for medium, text in texts.items() if medium not in chat_media(prompt)]
        if encode_chat:
            return encode_chat(prompt, render, typed)
        return tokenizer.encode_rendered(lambda chat, _: render(chat, tokenizer.chat_text), prompt, placeholders=typed)

    def _placeholder(self, settings: MediaSettings) -> int:
        """The token that marks a place in a prompt. Most models give their rows the same one."""
        return settings.whole(
            "placeholder" if settings.has("placeholder") else "token", 0, self._engine.known_tokens - 1
        )

    def _framed_placeholder(self, settings: MediaSettings) -> list[int]:
        """With the tokens that the model's own chat template writes around it."""
        last = self._engine.known_tokens - 1
        before, after = ([settings.whole(key, 0, last)] if settings.has(key) else [] for key in ("opening", "closing"))
        return [*before, self._placeholder(settings), *after]

    def _written_out(
        self, text: str, media: Mapping[str, MediaSettings], prepared: Mapping[str, list[Prepared]]
    ) -> str:
        """Gemma 3's line breaks around an image merge with those of the text, so it is expanded before tokenizing."""
        for medium, settings in media.items():
            if settings.has("placeholder"):
                row = self._tokenizer.decode([settings.whole("token", 0, self._engine.known_tokens - 1)])
                first, *rest = text.split(self._tokenizer.decode([self._placeholder(settings)]))
                if row and row not in text and len(rest) == len(prepared[medium]):
                    parts = ((*one.layout, after) for one, after in zip(prepared[medium], rest, strict=True))
                    text = first + "".join(
                        row * one if isinstance(one, int) else one for one in itertools.chain(*parts)
                    )
        return text

    def _expanded(self, ids: list[int], settings: MediaSettings, prepared: Sequence[Prepared]) -> list[int]:
        token = settings.whole("token", 0)
        if settings.flag("leads"):
            return [token] * sum(one.count for one in prepared) + ids[len(prepared) :]
        mark, rows = self._placeholder(settings), ids.count(token)
        found = ids.count(mark)
        if found != len(prepared) or (mark != token and rows):
            if rows == sum(one.count for one in prepared):  # As transformers' processors give them.
                return ids
            if found == len(prepared):
                raise InputError(
                    f"The prompt has {self._tokenizer.decode([token])}, which only an image's rows may have."
                )
            raise self._miscounted(found, len(prepared), settings)
        expansions = (self._expansion(one, token, settings) for one in prepared)
        return [new for old in ids for new in (next(expansions) if old == mark else [old])]

    def _expansion(self, prepared: Prepared, token: int, settings: MediaSettings) -> list[int]:
        ids: list[int] = []
        for kind, parts in itertools.groupby(prepared.layout, type):
            run: list[Any] = list(parts)
            ids += self._tokenizer.encode("".join(run), False) if kind is str else [token] * sum(run)
        if ids.count(token) != prepared.count:
            raise settings.damaged("token")
        return ids
