"""Holds the output to a JSON schema or a regular expression, through llguidance."""

import copy
from typing import TYPE_CHECKING, Self

import numpy as np
import tokenizers

from nspeed.errors import ModelFileError, OptionError
from nspeed.extras import how_to_install
from nspeed.formats.source import Floats
from nspeed.runtime.library_errors import failing_as
from nspeed.runtime.options import Options
from nspeed.runtime.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from llguidance._lib import JsonCompileOptions

# With free white space, a small model can write blank lines until its tokens run out.
JSON_LAYOUT: "JsonCompileOptions" = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_END = "<|end of the grammar|>"


def _reason(matcher: "LLMatcher") -> str:
    error = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if error.startswith("NoExtension"):
        return (
            "no token can continue it. A $ref that leads only back to itself does that: "
            "let it end in a type, or offer one beside it with anyOf"
        )
    return repr(error[:300])


class Constraint:
    """How far one sequence has come in the grammar."""

    def __init__(self, matcher: "LLMatcher", tokens: int, eos_token_ids: tuple[int, ...]) -> None:
        self._matcher = matcher
        self._tokens = tokens  # The ids from here on are llguidance's own EOS, and spare rows of the head.
        self._eos = eos_token_ids

    def fork(self) -> Self:
        child = copy.copy(self)
        child._matcher = self._matcher.deep_copy()
        return child

    def restrict(self, scores: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(scores), bitorder="little")
        allowed[self._tokens :] = 0
        allowed[[token for token in self._eos if token < len(scores)]] = self._matcher.is_accepting()
        np.putmask(scores, allowed == 0, -np.inf)

    def completed_by(self, token: int) -> bool:
        """Take the token, and tell whether nothing may follow it."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def take(self, tokens: list[int]) -> int:
        """Take the first tokens, as far as the grammar allows them, and return their number."""
        return self._matcher.try_consume_tokens(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OptionError(f"The json_schema or regex cannot be followed: {_reason(self._matcher)}.")


class Grammars:
    """Compiles constraints for one model. Indexing the vocabulary takes a moment, so it is done on first use."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None

    def compile(self, options: Options) -> Constraint | None:
        if options.json_schema is None and options.regex is None:
            return None
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise OptionError(f"json_schema and regex need llguidance. {how_to_install('constraints')}") from None
        name = "json_schema" if options.regex is None else "regex"
        with failing_as(OptionError, f"The {name} cannot be used"):
            if options.regex is not None:
                grammar = LLMatcher.grammar_from_regex(options.regex)
            else:
                grammar = LLMatcher.grammar_from_json_schema(options.json_schema or "", defaults=JSON_LAYOUT)
        return self.constraint(grammar, name, options.eos_token_id)

    def constraint(self, grammar: str, name: str, eos_token_ids: tuple[int, ...]) -> Constraint:
        """For any grammar in llguidance's own forms. An error calls it by `name`."""
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self.indexed(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise OptionError(f"The {name} cannot be used: {_reason(matcher)}.")
        return Constraint(matcher, self.indexed().eos_token, eos_token_ids)

    def clear(self) -> None:
        self._tokenizer = None

    def indexed(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if self._tokenizer is None:
            # The EOS ids differ from call to call, and there may be none, so llguidance gets a token of its own.
            with failing_as(ModelFileError, "llguidance cannot read the model's tokenizer"):
                extended = tokenizers.Tokenizer.from_str(self._vocabulary.to_json())
                extended.add_special_tokens([_END])
                self._tokenizer = LLTokenizer(extended.to_str(), eos_token=extended.token_to_id(_END))
        return self._tokenizer
