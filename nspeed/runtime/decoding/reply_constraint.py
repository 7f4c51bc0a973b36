"""Constrains a chat's reply. Thoughts are free, and so is text until it has named a tool and come to its arguments.

Where a schema, a regex or `tool_choice` demands something, the reply takes one of a few branches: each is some fixed
text, such as the opening of a thought or of a call, and then perhaps a grammar.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple, Self

import numpy as np

from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.chat.formats import CallFormat, Tags
from nspeed.runtime.chat.grammar import arguments_grammar
from nspeed.runtime.chat.prompt import Leads, ReplyPlan
from nspeed.runtime.chat.tools import ToolError
from nspeed.runtime.decoding.constraints import Constraint, Grammars
from nspeed.runtime.decoding.reply import ReplyStream, TokenReader
from nspeed.runtime.decoding.sampling import ranked
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.extras import how_to_install

_CANDIDATES = 8  # Only the likeliest tokens are tried against fixed text. Its own tokens are always allowed.
_LONGEST_TOKEN = 48  # In bytes, as far as fixed text is concerned.
_MOST_BLANKS = 4  # Before a branch's text.


class ReplyGrammars:
    """What the sequences of one chat share. A grammar is compiled when a reply first calls its tool."""

    def __init__(
        self, plan: ReplyPlan, answer: Constraint | None, grammars: Grammars, eos_token_ids: tuple[int, ...]
    ) -> None:
        """It refuses a tool that is strict and cannot be enforced. `answer` is what the reply's text must fit."""
        self.plan, self.answer, self.grammars, self.eos_token_ids = plan, answer, grammars, eos_token_ids
        self.first_token = cache(grammars.first_token)
        self._compiled: dict[tuple[str, CallFormat], Constraint | None] = {}
        syntax = plan.syntax
        strict = [name for name, tool in syntax.tools.items() if tool.strict]
        if syntax.must_call or strict:
            if not find_spec("llguidance"):
                raise ToolError(f"A tool_choice or strict tools need llguidance. {how_to_install('constraints')}")
            try:
                grammars.indexed()
            except ModelFileError as error:
                raise ToolError(f"A tool_choice or strict tools cannot be enforced. {error}") from None
        for name in strict:
            self.arguments(name, plan.call_formats[0])

    def for_sequence(
        self, tokenizer: Tokenizer, prompt_ids: list[int], stop: Sequence[str], skip_special_tokens: bool
    ) -> "tuple[ReplyStream, ReplyConstraint | None]":
        """Each reads the reply for itself, since the stream lags behind while a stop sequence may be beginning."""
        plan = self.plan
        stream = ReplyStream(TokenReader(tokenizer, prompt_ids, plan.syntax, skip_special_tokens), stop)
        is_free = not (self.answer or plan.syntax.tools) and plan.thinking_budget is None
        return stream, None if is_free else ReplyConstraint(self, tokenizer, prompt_ids)

    def arguments(self, name: str, form: CallFormat) -> Constraint | None:
        if (name, form) not in self._compiled:
            self._compiled[name, form] = self._compile(name, form)
        return self._compiled[name, form]

    def _compile(self, name: str, form: CallFormat) -> Constraint | None:
        syntax = self.plan.syntax
        tool = syntax.tools[name]
        is_needed = tool.strict or syntax.must_call or syntax.is_constrained
        # Where the template escapes no quotes, no grammar can tell the end of a string.
        if not is_needed and ((form.syntax == "python" and form.quote) or not find_spec("llguidance")):
            return None
        if isinstance(form.syntax, Tags) and form.syntax.nests and not tool.is_flat:
            if tool.strict:
                raise ToolError(f"{name}, in tools, is strict. Lists and objects cannot be enforced in this format.")
            return None
        in_string = False if form.syntax == "json" and not form.quote else None
        for candidate in (tool, tool.without_schema()):
            try:
                grammar = arguments_grammar(candidate, form, self.grammars.special_tokens, is_needed)
                return self.grammars.constraint(grammar, "schema", self.eos_token_ids, in_string)
            except (OptionError, ModelFileError, ValueError, RecursionError) as error:
                if tool.strict:
                    raise ToolError(f"{name}, in tools, is strict. {str(error).rstrip('.')}.") from None
        return None


class _Branch(NamedTuple):
    text: bytes  # What is still to be written of it.
    grammar: Callable[[], Constraint | None] | None = None  # For what follows. Its constraint is not to be changed.
    begun: Constraint | None = None  # That constraint's own copy, once it has taken some text.


class ReplyConstraint:
    """It stands where a `Constraint` would."""

    def __init__(self, shared: ReplyGrammars, tokenizer: Tokenizer, prompt_ids: list[int]) -> None:
        plan = shared.plan
        self._shared, self._tokenizer = shared, tokenizer
        self._reader = TokenReader(tokenizer, prompt_ids, plan.syntax)
        self._is_demanding = plan.syntax.must_call or shared.answer is not None
        self._has_strict_tools = any(tool.strict for tool in plan.syntax.tools.values())
        self._branches: list[_Branch] = []  # With none, any token may come.
        self._blanks = 0  # How many may yet come before the branches' texts.
        self._thought_tokens = 0
        self._closing: tuple[int, ...] = ()  # The tokens that end a thought whose budget is spent.
        if self._reader.parser.thought:
            self._check_budget()
        elif shared.answer and plan.begun:
            begun = self._taken(shared.answer, plan.begun.encode(errors="replace")) or shared.answer.fork()
            self._branches = [_Branch(b"", begun=begun)]
        else:
            self._branch(plan.at_start, 0)

    @property
    def is_unmet(self) -> bool:
        """Whether the reply still lacks what is demanded of it."""
        return self._is_demanding and not self._reader.parser.calls

    def fork(self) -> Self:
        child = copy.copy(self)
        child._reader = self._reader.fork()
        child._branches = [one._replace(begun=one.begun and one.begun.fork()) for one in self._branches]
        return child

    def restrict(self, scores: Floats) -> None:
        parser = self._reader.parser
        if self._closing:
            scores[:] = -np.inf
            scores[self._closing[0]] = 0
        elif parser.thought and (self._is_demanding or self._has_strict_tools):
            scores[[token for token in self._shared.eos_token_ids if token < len(scores)]] = -np.inf
        elif len(self._branches) == 1 and (only := self._branches[0].begun):
            if not self._ends_whole_call(scores):
                with self._unless_too_hard():
                    only.restrict(scores)
        elif self._branches:
            np.putmask(scores, ~self._allowed(scores), -np.inf)
        elif parser.is_undecided and self._has_strict_tools:
            # The token that comes to the arguments may also begin them, and is chosen before their grammar applies.
            for token in ranked(scores, _CANDIDATES).tolist():
                trial = self._reader.fork()
                trial.push(token)
                if (call := trial.parser.call) and call.tool.strict and not self._call_branches(trial):
                    scores[token] = -np.inf

    def completed_by(self, token: int) -> bool:
        """Take the token, and tell whether nothing may follow it."""
        parser = self._reader.parser
        thought, calls = parser.thought, parser.calls
        pieces = self._reader.push(token)
        if parser.thought:
            self._branches, self._closing = [], self._closing[1:]
            self._thought_tokens += thought is not None
            self._check_budget()
        elif parser.calls > calls or (calls and not parser.call):
            self._branches = self._call_branches(self._reader)
        elif thought:
            self._closing = ()
            self._branch(self._shared.plan.after_thought, _MOST_BLANKS)
            # The token that ended the thought may have gone on.
            if rest := "".join(text for kind, text in pieces if kind == "text").encode() + parser.unread().encode():
                self._branches = self._after(rest) or self._branches
        elif len(self._branches) == 1 and (only := self._branches[0].begun):
            with self._unless_too_hard():
                return only.completed_by(token)
        elif self._branches:
            return self._advance(token)
        return False

    def _ends_whole_call(self, scores: Floats) -> bool:
        """Whether the model ends a call from which it has left only a tag that the parser can do without."""
        call = self._reader.parser.call
        if not call or not isinstance(call.form.syntax, Tags) or scores.argmax() not in self._shared.eos_token_ids:
            return False
        trial = self._reader.fork()
        trial.finish(is_cut=False)
        if not trial.parser.is_broken:
            scores[np.arange(len(scores)) != scores.argmax()] = -np.inf
        return not trial.parser.is_broken

    @contextmanager
    def _unless_too_hard(self) -> Iterator[None]:
        """llguidance may give up on a grammar halfway. A call that is not strict then goes on without it."""
        try:
            yield
        except OptionError:
            if not (call := self._reader.parser.call) or call.tool.strict:
                raise
            self._branches = []

    def _check_budget(self) -> None:
        plan, thought = self._shared.plan, self._reader.parser.thought
        is_spent = plan.thinking_budget is not None and self._thought_tokens >= plan.thinking_budget
        if thought and is_spent and not self._closing and not self._reader.parser.is_undecided:
            closing = plan.closings[thought]
            # In the middle of a line, a model takes no notice of the tag, and thinks on in its answer.
            closing = f"\n{closing.lstrip()}" if closing and self._thought_tokens else closing
            self._closing = tuple(self._tokenizer.encode(closing, False))

    def _branch(self, leads: Leads, blanks: int) -> None:
        shared, syntax = self._shared, self._shared.plan.syntax
        if not self._is_demanding:
            return
        branches = [_Branch(text.encode()) for text in leads.thoughts]
        if not syntax.must_call:
            branches.append(_Branch(leads.answer.encode(), lambda: shared.answer))
        for form in shared.plan.call_formats:
            if form is shared.plan.call_formats[0] or form.is_usual:
                texts = {name: (leads.calls + form.lead(name)).encode() for name in syntax.tools}
                branches += [_Branch(text, partial(shared.arguments, name, form)) for name, text in texts.items()]
        # A model may write the template's blanks or not.
        indents = (len(one.text) - len(one.text.lstrip()) for one in branches)
        self._blanks = max(blanks, *indents)
        self._branches = [one._replace(text=one.text.lstrip()) for one in branches]

    def _call_branches(self, reader: TokenReader) -> list[_Branch]:
        """The grammar of the call that is under way, if that fits its arguments so far."""
        call = reader.parser.call
        grammar = call and not reader.detokenizer.peek() and self._shared.arguments(call.tool.name, call.form)
        begun = self._taken(grammar, reader.parser.arguments_so_far().encode()) if grammar else None
        self._blanks = 0
        return [_Branch(b"", begun=begun)] if begun else []

    def _taken(self, grammar: Constraint, text: bytes) -> Constraint | None:
        begun, tokens = grammar.fork(), self._shared.grammars.spelled(text)
        return begun if begun.take(tokens) == len(tokens) else None

    def _is_blank(self, text: bytes) -> bool:
        return text.isspace() and len(text) <= self._blanks

    def _after(self, text: bytes) -> list[_Branch]:
        """The branches whose own text can go on like this, each as it then stands."""
        if self._is_blank(text):
            return self._branches
        text, after = text.lstrip() if self._blanks else text, []
        for one in self._branches:
            if text and one.text.startswith(text):
                after.append(one._replace(text=one.text[len(text) :]))
            elif text and text.startswith(one.text) and not one.begun:
                grammar = one.grammar and one.grammar()
                if not grammar or (begun := self._taken(grammar, text[len(one.text) :])):
                    after.append(_Branch(b"", begun=grammar and begun))
        return after

    @staticmethod
    def _grammar(branch: _Branch) -> Constraint | None:
        return None if branch.text else branch.begun or (branch.grammar() if branch.grammar else None)

    def _allowed(self, scores: Floats) -> np.typing.NDArray[np.bool_]:
        allowed, grammars = np.zeros(len(scores), bool), self._shared.grammars
        for one in self._branches:
            if one.text:
                if (token := self._shared.first_token(one.text[:_LONGEST_TOKEN])) is not None and token < len(scores):
                    allowed[token] = True
            elif grammar := self._grammar(one):
                grammar.restrict(own := scores.copy())
                allowed |= own > -np.inf
            else:
                allowed[:] = True
        for token in ranked(scores, _CANDIDATES).tolist():
            if token not in self._shared.eos_token_ids:
                allowed[token] = allowed[token] or bool(self._after(grammars.text(token)))
        return allowed

    def _advance(self, token: int) -> bool:
        text = self._shared.grammars.text(token)
        if self._is_blank(text):
            self._blanks -= len(text)
            return False
        # A grammar that has begun judges the token itself, since that may be special, or one of several spellings.
        going_on, is_complete = [], False
        for one in self._branches:
            if (grammar := self._grammar(one)) and grammar.allows(token):
                begun = one.begun or grammar.fork()
                is_complete |= begun.completed_by(token)
                going_on.append(_Branch(b"", begun=begun))
        self._branches = [one for one in self._branches if one.text or not going_on]
        self._branches, self._blanks = going_on + self._after(text), 0
        return is_complete and len(self._branches) == 1
