"""Constrained decoding, or structured output: holds the text to a JSON schema or a regex, through llguidance."""

import copy
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import tokenizers

from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.decoding.json_spelling import FINISHING_BYTES, Spelled, can_go_on, respell
from nspeed.runtime.decoding.sampling import ranked
from nspeed.runtime.options import Options
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.extras import how_to_install
from nspeed.utils.validation import failing_as

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Another spelling is checked token by token, so only the likeliest tokens get that check.
_SECOND_CHANCES = 8

_MOST_ITEMS = 20_000  # Of the parser, at one place. Any key of any object in an anyOf may come first.

_END = "<|end of the grammar|>"


def _reason(matcher: "LLMatcher") -> str:
    error = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if error.startswith("NoExtension"):
        return (
            "no token can continue it. A $ref that leads only back to itself does that: "
            "let it end in a type, or offer one beside it with anyOf"
        )
    return repr(error[:300])


class _Alphabet:
    """llguidance's index of a vocabulary, and the bytes of its tokens."""

    def __init__(self, tokens: "LLTokenizer", tokenizer: Tokenizer) -> None:
        self.tokens = tokens
        self.size = tokens.eos_token  # The ids from here on are llguidance's own EOS, and spare rows of the head.
        self._special = {token for token, added in tokenizer.added_tokens.items() if added.special}
        self._of_byte = {data[0]: token for token in range(self.size) if len(data := self.text(token)) == 1}

    def text(self, token: int) -> bytes:
        return b"" if token >= self.size or token in self._special else self.tokens.decode_bytes([token])

    def spell(self, text: bytes) -> list[int]:
        """A token for each byte, as far as there are such tokens."""
        return [self._of_byte[byte] for byte in takewhile(self._of_byte.__contains__, text)]


class Constraint:
    """How far one sequence has come in the grammar.

    `in_string` says where JSON begins, whose values may then have any spelling. It is None for other grammars.
    """

    is_unmet = True  # Until `completed_by` says otherwise, or an EOS is allowed.

    def __init__(
        self, matcher: "LLMatcher", alphabet: _Alphabet, eos_token_ids: tuple[int, ...], in_string: bool | None
    ) -> None:
        self._matcher, self._alphabet, self._eos = matcher, alphabet, eos_token_ids
        self._in_string = in_string
        # The matcher stays behind tokens that end inside an escape or a number, until their plain spelling is known.
        self._waiting: tuple[int, ...] = ()

    def fork(self) -> Self:
        child = copy.copy(self)
        child._matcher = self._matcher.deep_copy()
        return child

    def restrict(self, scores: Floats) -> None:
        allowed, candidates = np.zeros(len(scores), np.uint8), ranked(scores, _SECOND_CHANCES).tolist()
        with self._caught_up() as is_followed:
            if is_followed:
                bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
                allowed = np.unpackbits(bits, count=len(scores), bitorder="little")
            else:
                candidates += self._alphabet.spell(FINISHING_BYTES)
            may_end = is_followed and self._matcher.is_accepting()
        allowed[self._alphabet.size :] = 0
        for token in candidates:
            if token < len(scores) and not allowed[token]:
                allowed[token] = self._fits_respelled(token, is_followed)
        if self._waiting and not may_end:
            may_end = self.may_end(self._respelled(self._waiting).closed)
        allowed[[token for token in self._eos if token < len(scores)]] = may_end
        np.putmask(scores, allowed == 0, -np.inf)

    def allows(self, token: int) -> bool:
        scores = np.full(max(token + 1, self._alphabet.size), -np.inf, np.float32)
        scores[token] = 0
        self.restrict(scores)
        return bool(scores[token] == 0)

    def completed_by(self, token: int) -> bool:
        """Take the token, and tell whether nothing may follow it."""
        self._advance(token)
        with self._caught_up() as is_followed:
            if is_followed:
                return self._matcher.is_stopped()
        return not any(self._fits_respelled(one, False) for one in self._alphabet.spell(FINISHING_BYTES))

    def take(self, tokens: list[int]) -> int:
        """Take the first tokens, as far as the grammar allows them, and return their number."""
        count = self._matcher.validate_tokens([*self._waiting, *tokens]) - len(self._waiting)
        for token in tokens[:count]:
            self._advance(token)
        return count

    def length_taken(self, text: bytes) -> int:
        return self._matcher.validate_tokens(self._alphabet.spell(text))

    def may_end(self, text: bytes) -> bool:
        return self._matcher.validate_tokens([*self._alphabet.spell(text), self._alphabet.size]) > len(text)

    def _text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._alphabet.text, tokens))

    def _respelled(self, tokens: Sequence[int]) -> Spelled:
        text = self._text(tokens)
        return Spelled(text, b"", False) if self._in_string is None else respell(text, self._in_string)

    def _fits_respelled(self, token: int, is_followed: bool) -> bool:
        """Whether a token that the mask lacks is another spelling of something that the grammar allows."""
        if not self._alphabet.text(token):
            return False
        tokens = (*self._waiting, token)
        spelled = self._respelled(tokens)
        # llguidance takes an added word that looks like a tag, such as <b>, for a special token.
        if is_followed and not self._alphabet.tokens.is_special_token(token):
            # Text that the grammar dictates keeps its usual tokens.
            is_plain = not spelled.unfinished and spelled.plain == self._text(tokens)
            if is_plain or self._matcher.validate_tokens(list(tokens)) == len(tokens):
                return False
        return can_go_on(spelled, self)

    def _advance(self, token: int) -> None:
        tokens = [*self._waiting, token]
        spelled = self._respelled(tokens)
        is_followed = self._matcher.validate_tokens(tokens) == len(tokens)
        # The text of a token that the grammar names by id is no part of a value.
        is_named = is_followed and self._alphabet.tokens.is_special_token(token)
        if spelled.unfinished and not is_named:
            self._waiting = tuple(tokens)
            return
        is_respelled = not is_followed or spelled.plain != self._text(tokens)
        if is_respelled and not is_named and self.length_taken(spelled.plain) == len(spelled.plain):
            tokens = self._alphabet.spell(spelled.plain)
        self._matcher.consume_tokens(tokens)
        self._check()
        self._waiting = ()
        self._in_string = None if self._in_string is None else spelled.in_string

    @contextmanager
    def _caught_up(self) -> Iterator[bool]:
        """Lends the matcher the waiting tokens, and gives whether it knows their spelling."""
        waiting = list(self._waiting)
        is_followed = not waiting or self._matcher.validate_tokens(waiting) == len(waiting)
        if waiting and is_followed:
            self._matcher.consume_tokens(waiting)
        yield is_followed
        self._check()
        if waiting and is_followed:
            self._matcher.rollback(len(waiting))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OptionError(f"The json_schema or regex cannot be followed: {_reason(self._matcher)}.")


class Grammars:
    """Compiles constraints for one model. Indexing the vocabulary takes a moment, so it is done on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._alphabet: _Alphabet | None = None

    def compile(self, options: Options) -> Constraint | None:
        if options.json_schema is None and options.regex is None:
            return None
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise OptionError(f"json_schema and regex need llguidance. {how_to_install('constraints')}") from None
        if options.json_schema is not None:
            return self._for_schema(json.loads(options.json_schema), options)
        with failing_as(OptionError, "The regex cannot be used"):
            grammar = LLMatcher.grammar_from_regex(options.regex or "")
        return self.constraint(grammar, "regex", options.eos_token_id, None)

    def _for_schema(self, schema: dict[str, Any], options: Options) -> Constraint:
        """llguidance's own grammar finds the schema's faults, and serves where ours cannot."""
        from llguidance import LLMatcher

        from nspeed.runtime.chat.json_grammar import JSON_LAYOUT, any_order_grammar, enforceable

        with failing_as(OptionError, "The json_schema cannot be used"):
            schema = schema if options.strict else enforceable(schema)
            settings = JSON_LAYOUT | {"lenient": not options.strict, "coerce_one_of": not options.strict}
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=cast(Any, settings))
            in_string = None if _limits_spelling(schema) else False
        in_order = self.constraint(grammar, "json_schema", options.eos_token_id, in_string)
        with suppress(OptionError, ValueError, RecursionError):
            if ours := any_order_grammar(schema, options.strict):
                return self.constraint(ours, "json_schema", options.eos_token_id, in_string)
        return in_order

    def constraint(self, grammar: str, name: str, eos_token_ids: tuple[int, ...], in_string: bool | None) -> Constraint:
        """For any grammar in llguidance's own forms. An error calls it by `name`."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_MOST_ITEMS, verbose_errors=False)
        matcher = LLMatcher(self.indexed(), grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise OptionError(f"The {name} cannot be used: {_reason(matcher)}.")
        return Constraint(matcher, self._indexed(), eos_token_ids, in_string)

    def clear(self) -> None:
        self._alphabet = None

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """By their spelling."""
        added = self._tokenizer.added_tokens
        return {token.content: token_id for token_id, token in added.items() if token.special and token.content}

    def text(self, token: int) -> bytes:
        """A token's own bytes, or the spelling of a special one."""
        return self._tokenizer.special_text(token).encode() or self._indexed().text(token)

    def spelled(self, text: bytes) -> list[int]:
        """Tokens for a text: the special ones that it spells, and between them one for each byte."""
        specials = {key: token for name, token in self.special_tokens.items() if (key := name.encode()) in text}
        pattern = b"|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        parts = re.split(b"(%b)" % pattern, text) if specials else [text]
        return [
            one for part in parts for one in ([specials[part]] if part in specials else self._indexed().spell(part))
        ]

    def first_token(self, text: bytes) -> int | None:
        """The one with which the model has seen this text begin."""
        whole = text.decode(errors="ignore")
        # The tokenizer may put a space before a text, and merge that with its start.
        candidates = [*self._tokenizer.encode(whole, False)[:2], *self._tokenizer.encode("\n" + whole, False)[1:3]]
        fitting = (token for token in candidates if (own := self.text(token)) and text.startswith(own))
        return next(fitting, next(iter(self._indexed().spell(text[:1])), None))

    def indexed(self) -> "LLTokenizer":
        return self._indexed().tokens

    def _indexed(self) -> _Alphabet:
        from llguidance import LLTokenizer

        if self._alphabet is None:
            # The EOS ids differ from call to call, and there may be none, so llguidance gets a token of its own.
            with failing_as(ModelFileError, "llguidance cannot read the model's tokenizer"):
                extended = tokenizers.Tokenizer.from_str(self._tokenizer.to_json())
                extended.add_special_tokens([_END])
                tokens = LLTokenizer(extended.to_str(), eos_token=extended.token_to_id(_END))
                self._alphabet = _Alphabet(tokens, self._tokenizer)
        return self._alphabet


def _limits_spelling(schema: dict[str, Any]) -> bool:
    """Whether the schema itself tells llguidance which escapes to allow."""
    settings = schema.get("x-guidance") or {}
    return "json_allowed_escapes" in settings or settings.get("json_allow_general_unicode_escapes") is False
