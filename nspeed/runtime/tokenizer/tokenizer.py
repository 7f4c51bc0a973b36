"""Text to token ids and back, exactly as the checkpoint's own tokenizer does it.

The tokenizers library does the work. Neither bad input nor a damaged file may escape from it as a Rust error.
"""

import logging
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import date
from functools import cached_property, partial
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
import tokenizers

from nspeed.errors import InputError, ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import damaged_key, get_bool, get_int, get_ints, get_json, get_str
from nspeed.formats.source import Metadata
from nspeed.runtime.chat.control_tokens import ControlTokens
from nspeed.runtime.chat.template import render_chat
from nspeed.runtime.chat.worker import precompile
from nspeed.runtime.tokenizer.limits import LONGEST_TOKEN, MOST_EOS_IDS, MOST_IDS, check_limit, checked_document
from nspeed.utils.validation import failing_as

if TYPE_CHECKING:  # Only chats pay for these imports.
    from nspeed.runtime.chat.probe import TemplateProbe
    from nspeed.runtime.chat.response_template import ResponseTemplate

log = logging.getLogger("nspeed")

T = TypeVar("T")
Messages: TypeAlias = Sequence[Mapping[str, Any]]
# The special tokens around one text or two, each with its token type. None stands for a text.
Frame: TypeAlias = list[tuple[int | None, int]]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONVERT_AGAIN = "Convert the checkpoint again."
_CANNOT_ENCODE = "The model's tokenizer cannot encode this text"
_KEPT_TEMPLATES = 8
_SURROGATE = re.compile("[\ud800-\udfff]")

# What transformers' clean_up_tokenization_spaces closes up, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED_SPACED = "".join({character for text in _SPACED for character in text[:-1]})


class Tokenizer:
    """The tokenizer in a model file. It is safe to use from several threads."""

    def __init__(self, metadata: Metadata, *, allow_special_tokens: bool = False) -> None:
        self.chat_template: str | None = get_str(metadata, keys.CHAT_TEMPLATE, None) or None
        if self.chat_template:
            precompile(self.chat_template)
        text = get_str(metadata, keys.TOKENIZER_JSON, None)
        if text is None:
            raise ModelFileError(
                "The model file has no tokenizer.json in it, so another tool must have written it. "
                "Convert the checkpoint with ns-convert."
            )
        with failing_as(ModelFileError, "The model's tokenizer cannot be loaded", _CONVERT_AGAIN):
            self._backend = tokenizers.Tokenizer.from_str(checked_document(text))
        # A tokenizer.json keeps whatever its last training run used, and would cut or pad prompts in silence.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = get_bool(metadata, keys.SPLIT_SPECIAL_TOKENS, False)
        self.added_tokens: dict[int, tokenizers.AddedToken] = self._backend.get_added_tokens_decoder()
        self._special_ids = frozenset(token_id for token_id, token in self.added_tokens.items() if token.special)
        self._cleans_up = get_bool(metadata, keys.CLEAN_UP_SPACES, False)
        self._metadata = metadata
        self._sentencepiece = None
        if np.size(metadata.get(keys.SENTENCEPIECE, ())):
            from nspeed.runtime.tokenizer.sentencepiece_encoder import SentencePieceEncoder  # Few files have one.

            with failing_as(ModelFileError, "The model's SentencePiece model cannot be loaded", _CONVERT_AGAIN):
                self._sentencepiece = SentencePieceEncoder(metadata, self.added_tokens)
        self._special_tokens = _special_tokens(metadata)
        self.eos_token_ids: tuple[int, ...] = eos_token_ids(metadata)
        self.bos_token_id: int | None = _token_id(metadata, keys.BOS_ID)
        self.pad_token_id: int | None = _token_id(metadata, keys.PAD_ID)
        self._tool_template = get_str(metadata, f"{keys.CHAT_TEMPLATE}.tool_use", None)
        self._chat_adds_tokens = get_bool(metadata, keys.CHAT_ADDS_SPECIAL_TOKENS, False)
        self._chat_starts_with_bos = get_bool(metadata, keys.CHAT_STARTS_WITH_BOS, False)
        self.allow_special_tokens = allow_special_tokens  # Whether the text of messages may spell them.
        self._probes: dict[str, TemplateProbe] = {}
        self._controls: dict[str, ControlTokens] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. `add_special_tokens` adds those, such as BOS, that the model expects around it."""
        if not isinstance(text, str):
            raise InputError(f"The text to encode must be a string, not {type(text).__name__}.")
        if found := _SURROGATE.search(text):
            raise InputError(
                f"The text is not valid Unicode: character {found.start() + 1} is the lone surrogate "
                f"U+{ord(found.group()):04X}. Check that its source is UTF-8."
            )
        with failing_as(InputError, _CANNOT_ENCODE):
            if self._sentencepiece:
                before, after = self._ids_around if add_special_tokens else ([], [])
                return [*before, *self._sentencepiece.encode(text), *after]
            # Unlike `encode`, the batch call releases the GIL and skips the offsets.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    @cached_property
    def _ids_around(self) -> tuple[list[int], list[int]]:
        """The ids, such as BOS, that `add_special_tokens` puts before and after a text."""
        with failing_as(InputError, _CANNOT_ENCODE):
            sample = self._backend.encode("a")
        before, after = (len(list(takewhile(bool, sample.special_tokens_mask[::step]))) for step in (1, -1))
        return sample.ids[:before], sample.ids[max(before, len(sample.ids) - after) :]

    def frame(self, pair: bool) -> Frame:
        """What `add_special_tokens` makes of a text, or of a pair."""
        with failing_as(InputError, _CANNOT_ENCODE):
            sample = self._backend.encode("a", "a" if pair else None)
        frame: Frame = []
        texts: set[int | None] = {None}
        for token, token_type, text in zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True):
            if text is None or text not in texts:
                frame.append((token if text is None else None, token_type))
            texts.add(text)
        if len(texts) != 2 + pair:
            raise ModelFileError(f"The model's tokenizer leaves out the text that it is given. {_CONVERT_AGAIN}")
        return frame

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation in the model's chat template, by default up to where the reply starts."""
        return self.encode_rendered(lambda chat, _: self.chat_text(chat, add_generation_prompt), messages)

    def encode_rendered(
        self,
        render: Callable[[Any, Any], str],
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] = (),
        placeholders: Collection[str] = (),
        check: Callable[[str], None] | None = None,
        template: str = "",
    ) -> list[int]:
        """The ids of `render(messages, tools)`, which goes through `chat_text`. `check` sees that text first.

        Only `render` makes control tokens. What the messages and tools hold stays text, but for `placeholders`.
        `template` is the one that `render` uses, if that is not the model's.
        """
        text, bos = render(messages, tools), self._special_tokens.get("bos_token")
        if check:
            check(text)
        # A tokenizer's chat template writes BOS itself if the model wants one. A processor's may leave that to us.
        adds_tokens = self._chat_adds_tokens and not (bos and text.startswith(bos))
        ids = self._encode_guarded(text, adds_tokens, render, messages, tools, placeholders, template)
        if self._chat_starts_with_bos and self.bos_token_id is not None and ids[:1] != [self.bos_token_id]:
            ids.insert(0, self.bos_token_id)
        return ids

    def encode_template(self, render: Callable[[Any, Any], str], messages: Messages, template: str) -> list[int]:
        """Like `encode_rendered`, for a template that is not a chat's and writes every special token itself."""
        return self._encode_guarded(render(messages, ()), False, render, messages, (), (), template)

    def _encode_guarded(
        self,
        text: str,
        adds_tokens: bool,
        render: Callable[[Any, Any], str],
        messages: Messages,
        tools: Sequence[Mapping[str, Any]],
        placeholders: Collection[str],
        template: str,
    ) -> list[int]:
        ids = self.encode(text, adds_tokens)
        if not self.allow_special_tokens:
            controls = _kept(self._controls, template, self._control_tokens)
            marked = [[controls.marked(one, placeholders) for one in given] for given in (messages, tools)]
            if marked != [list(messages), list(tools)]:
                spelled = controls.others_spell(messages, placeholders)
                marked_text, around = render(*marked), self._ids_around if adds_tokens else ([], [])
                with failing_as(InputError, _CANNOT_ENCODE):
                    ids = controls.keep_only_templates(ids, marked_text, around, spelled)
        return ids

    def _control_tokens(self, template: str) -> ControlTokens:
        encode = self._sentencepiece.encode if self._sentencepiece else None
        return ControlTokens(self._backend, encode, f"{self.chat_template} {self._tool_template} {template}")

    def chat_text(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: list[dict[str, Any]] | None = None,
        today: date | None = None,
    ) -> str:
        """What the chat template makes of a conversation. Some models have a second template for `tools`.

        `today` stands in for the clock, which some templates read.
        """
        clock = {"fixed_date": today.isoformat()} if today else {}
        return self.rendered(self.template_for(bool(tools)), messages, add_generation_prompt, tools, clock)

    def template_for(self, with_tools: bool) -> str:
        template = (self._tool_template if with_tools else None) or self.chat_template
        if template is None:
            raise InputError(
                "This model has no chat template. If it is a chat model, as Ollama's files often are, take the "
                "original's with --tokenizer HUB_ID (tokenizer= in Python). Otherwise give it plain text."
            )
        return template

    def rendered(
        self,
        template: str,
        messages: Messages,
        prompted: bool,
        tools: list[dict[str, Any]] | None,
        variables: Mapping[str, Any],
    ) -> str:
        """Like `chat_text`, for any template."""
        return render_chat(template, messages, self._special_tokens, prompted, tools, variables)

    def probe(self, template: str) -> "TemplateProbe":
        """What is known of a template. It learns each thing when it is first asked."""
        from nspeed.runtime.chat.probe import TemplateProbe

        def new(template: str) -> TemplateProbe:
            tokens = [token.content for token in self.added_tokens.values()]
            eos_tokens = [self.added_tokens[one].content for one in self.eos_token_ids if one in self.added_tokens]
            # A closed model must be freed at once, so the probe does not hold the tokenizer that holds it.
            return TemplateProbe(template, partial(_render, template, self._special_tokens), tokens, eos_tokens)

        return _kept(self._probes, template, new)

    @cached_property
    def response_template(self) -> "ResponseTemplate | None":
        from nspeed.runtime.chat.response_template import ResponseTemplate

        if keys.RESPONSE_TEMPLATE not in self._metadata:
            return None
        try:
            return ResponseTemplate(get_json(self._metadata, keys.RESPONSE_TEMPLATE, {}))
        except (ModelFileError, ImportError, ValueError, TypeError, AttributeError, RecursionError) as error:
            log.warning(
                f"The model's response_template cannot be used: {str(error)[:200]!r}. "
                "Replies are read by its chat template alone."
            )
            return None

    def special_text(self, token_id: int) -> str:
        """How a special token is spelled. Any other gives nothing."""
        return self.added_tokens[token_id].content if token_id in self._special_ids else ""

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`. A spare row of the embedding, which has no token, adds nothing."""
        return self.clean_up(self.raw_text(self.with_text(ids, skip_special_tokens)))

    def with_text(self, ids: Iterable[int], skip_special_tokens: bool) -> list[int]:
        """Check the ids and keep those that have text. Embeddings often have spare rows, whose ids have none."""
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise InputError(f"Token ids must be a list of whole numbers, not {type(ids).__name__}.")
        kept = []
        for token_id in map(_whole_number, ids):
            if not 0 <= token_id < 2**32 or self._backend.id_to_token(token_id) is None:
                self._check_spare(token_id)
            elif not (skip_special_tokens and token_id in self._special_ids):
                kept.append(token_id)
        return kept

    def _check_spare(self, token_id: int) -> None:
        tokens = self._metadata.get(keys.TOKENS)
        rows = len(tokens) if isinstance(tokens, list) else 0
        if not 0 <= token_id < rows:
            size = max(rows, self._backend.get_vocab_size())
            raise InputError(f"Token id {token_id} is outside the vocabulary, which runs from 0 to {size - 1}.")

    def raw_text(self, ids: list[int]) -> str:
        """The text, before `clean_up`, of ids that came from `with_text`."""
        with failing_as(ModelFileError, "The model's tokenizer cannot decode", _CONVERT_AGAIN):
            if self._added_words.keys().isdisjoint(ids):
                return str(self._backend.decode(ids, skip_special_tokens=False))
            return "".join(
                "".join(map(self._added_words.__getitem__, run))
                if is_word
                else self._backend.decode(list(run), skip_special_tokens=False)
                for is_word, run in groupby(ids, self._added_words.__contains__)
            )

    @cached_property
    def _added_words(self) -> dict[int, str]:
        """Added tokens are plain text, but a byte-level decoder takes their letters, such as \u00f6, for bytes."""
        decoder, model = self._backend.decoder, self._backend.model
        if decoder is None or decoder.decode(["\u00c3\u00b6"]) != "\u00f6":
            return {}

        def is_piece(token_id: int, text: str) -> bool:
            """Whether merges lead to it too, so that it does stand for bytes."""
            if model.token_to_id(text) != token_id:
                return False
            halves = ((model.token_to_id(text[:cut]), model.token_to_id(text[cut:])) for cut in range(1, len(text)))
            return len(text) == 1 or any(None not in pair for pair in halves)

        words = {i: token.content for i, token in self.added_tokens.items()}
        return {i: text for i, text in words.items() if decoder.decode([text]) != text and not is_piece(i, text)}

    def is_byte(self, token_id: int) -> bool:
        """Whether this is one of the tokens with which a SentencePiece model spells out an unknown character."""
        return _BYTE_TOKEN.fullmatch(self._backend.id_to_token(token_id) or "") is not None

    def clean_up(self, text: str) -> str:
        if self._cleans_up:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    def settled_length(self, text: str) -> int:
        """How much of `text` is cleaned up in the same way whatever follows it."""
        return len(text.rstrip(_UNFINISHED_SPACED) if self._cleans_up else text)

    def id_of(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def own_token_id(self, role: str) -> int | None:
        """The id that the tokenizer itself gives a role such as "bos". `bos_token_id` may be the config's."""
        token = self._special_tokens.get(f"{role}_token")
        return self.id_of(token) if token else None

    def to_json(self) -> str:
        # The library walks through every id up to the highest, and whoever reads the result makes a table of them.
        vocabulary = self._backend.get_vocab()
        check_limit(max(vocabulary.values(), default=0), MOST_IDS, "token ids")
        check_limit(max(map(len, vocabulary), default=0), LONGEST_TOKEN, "characters in a token")
        return str(self._backend.to_str())


def _kept(kept: dict[str, T], template: str, make: Callable[[str], T]) -> T:
    """What `make` gives for a template. Callers may bring any number of their own, so only a few are kept."""
    if (found := kept.get(template)) is None:
        if len(kept) >= _KEPT_TEMPLATES:
            kept.clear()
        found = kept[template] = make(template)
    return found


def _render(template: str, special_tokens: Mapping[str, str], messages: Messages, *others: Any) -> str:
    return render_chat(template, messages, special_tokens, *others)


def eos_token_ids(metadata: Metadata) -> tuple[int, ...]:
    """Every id that ends generation: those that the configs list, and the tokenizer's own."""
    check_limit(np.size(metadata.get(keys.EOS_IDS, ())), MOST_EOS_IDS, "EOS ids")
    ids, own = tuple(get_ints(metadata, keys.EOS_IDS, ())), _token_id(metadata, keys.EOS_ID)
    if not all(0 <= one < 2**32 for one in ids):
        raise damaged_key(keys.EOS_IDS)
    return ids if own is None or own in ids else (*ids, own)


def _token_id(metadata: Metadata, key: str) -> int | None:
    """Converters have written -1, signed or not, for "none"."""
    token_id = get_int(metadata, key, -1)
    if not -1 <= token_id < 2**32:
        raise damaged_key(key)
    return None if token_id in (-1, 2**32 - 1) else token_id


def _special_tokens(metadata: Metadata) -> dict[str, str]:
    tokens = get_json(metadata, keys.SPECIAL_TOKENS, {})
    if not all(isinstance(text, str) for text in tokens.values()):
        raise damaged_key(keys.SPECIAL_TOKENS)
    return tokens


def _whole_number(value: int) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise InputError(f"A token id must be a whole number, not {value!r:.60}.")
