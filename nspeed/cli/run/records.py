"""A data row of a file of prompts, and the template that makes a prompt from its fields."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Self

from nspeed.errors import InputError, OptionError
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

TEXT_FIELDS = ("prompt", "text")
ID_FIELDS = ("input_ids", "prompt_token_ids", "token_ids")

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
_DOUBLE = "Write a brace that is plain text twice, as in {{ and }}."


class Record(NamedTuple):
    """It has either a prompt, which is text, token ids or a list of messages, or an error."""

    fields: dict[str, Any]
    prompt: Any = None
    error: str | None = None
    is_blank: bool = False  # Whether its only fault is that the prompt is empty.

    @classmethod
    def of(cls, prompt: Any) -> Self:
        """For a row that is nothing but its prompt."""
        return cls({"prompt": prompt}, prompt)

    @classmethod
    def blank(cls, fields: dict[str, Any], place: str, what: str) -> Self:
        return cls(fields, error=f"{place} has no {what}.", is_blank=True)


def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def unique_names(header: Iterable[str]) -> list[str]:
    """A spreadsheet's columns may share a name or have none, and the fields of an object cannot."""
    given = [cell.strip() for cell in header]
    names: list[str] = []
    for position, name in enumerate(given, 1):
        if not name or name in names:
            numbered = (f"{name or 'column'}_{number}" for number in count(2 if name else position))
            name = next(other for other in numbered if other not in given and other not in names)
        names.append(name)
    return names


class UnpaddedIds(list[int]):
    """Token ids whose attention mask has said what is padding, so that nothing more is taken for it."""


def unmasked(prompt: Any, mask: Any, place: str) -> Any:
    if mask is None or not isinstance(prompt, list) or not all(type(item) is int for item in prompt):
        return prompt
    if not isinstance(mask, list) or len(mask) != len(prompt) or any(one not in (0, 1) for one in mask):
        raise InputError(f"{place} has an attention_mask that is not a 0 or a 1 for each token id. Correct it.")
    if not any(mask):
        raise InputError(f"{place} has an attention_mask that leaves no token. Correct it, or remove that row.")
    return UnpaddedIds(token for token, attended in zip(prompt, mask, strict=True) if attended)


class FilledTemplate(str):
    """A prompt that knows which of its `parts` came from cells: every second one."""

    parts: Sequence[str]

    def as_plain_prompt(self, tokenizer: Tokenizer) -> str | list[int]:
        """The template may spell special tokens, and a cell may not. If one does, this gives ids that keep it text."""

        def render(cells: Sequence[Mapping[str, str]], _: object) -> str:
            parts = list(self.parts)
            parts[1::2] = (cell["content"] for cell in cells)
            return "".join(parts)

        cells = [{"role": "user", "content": cell} for cell in self.parts[1::2]]
        ids = tokenizer.encode_template(render, cells, "".join(self.parts[::2]))
        if ids == tokenizer.encode(self, False):
            return str(self)
        return [one for token, _ in tokenizer.frame(pair=False) for one in (ids if token is None else [token])]


class PromptTemplate:
    """Text with {names} of columns in it. Unlike in `str.format`, a name may hold any character but a brace."""

    def __init__(self, source: str) -> None:
        self._parts = [""]  # Text and names by turns.
        for index, piece in enumerate(_BRACES.split(source)):
            if index % 2 == 0 or piece in ("{{", "}}"):
                self._parts[-1] += piece[0] if index % 2 else piece
            elif piece[1:-1].strip():
                self._parts += [piece[1:-1], ""]
            else:
                raise OptionError(f"--prompt_template has {piece!r}, which names no column. {_DOUBLE}")
        self.names = {field_name(name): name for name in self._parts[1::2]}
        if not self.names:
            raise OptionError("--prompt_template names no column. Put one in braces, as in 'Classify: {Body}'.")

    def missing(self, names: Collection[str], place: str, listed: str) -> str | None:
        """The error for a header or a row with only these `field_name`s. `listed` tells the user what it has."""
        lacked = next((typed for name, typed in self.names.items() if name not in names), None)
        return lacked and f"{place} has no {lacked!r} for --prompt_template: {listed}. Correct the name. {_DOUBLE}"

    def record(self, fields: dict[str, Any], cells: Mapping[str, str], place: str) -> Record:
        """`cells` has the text for each of `names`. Some may be empty, but not all."""
        if not "".join(cells.values()).strip():
            return Record.blank(fields, place, " or ".join(self.names.values()))
        parts = [cells[field_name(part)] if index % 2 else part for index, part in enumerate(self._parts)]
        prompt = FilledTemplate("".join(parts))
        prompt.parts = parts
        return Record(fields, prompt)
