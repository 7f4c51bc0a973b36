"""The Jinja that chat templates are written in, which is transformers', and what its failures mean."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser

from nspeed.errors import InputError, ModelFileError
from nspeed.runtime.chat.budget import Budget, OverBudgetError
from nspeed.runtime.chat.sandbox import BoundedEnvironment, render

_WAY_OUT = "Give it plain text."
# From here on, a sound template that compares all messages with all may run out.
_LONG_CHAT_CHARACTERS, _LONG_CHAT_MESSAGES = 100_000, 500
_LONGEST_DATE_FORMAT = 1000


def render_template(source: str, variables: Mapping[str, Any]) -> str:
    """`variables` hold only JSON data, and among it the "messages"."""
    template, messages = _compile(source), len(variables["messages"])
    try:
        budget = Budget(variables, messages)
    except (RecursionError, OverBudgetError):
        raise InputError("The chat's data is nested too deeply.") from None
    try:
        return render(template, variables, budget)
    except InputError:
        raise
    except OverBudgetError as error:
        stopped = f"The model's chat template {error}, and was stopped."
        if budget.given_size > _LONG_CHAT_CHARACTERS or messages > _LONG_CHAT_MESSAGES:
            raise InputError(f"{stopped} Shorten the chat.") from None
        raise ModelFileError(f"{stopped} {_WAY_OUT}") from None
    except SecurityError as error:
        raise ModelFileError(
            f"The model's chat template tried something unsafe and was stopped: {_quoted(error)}. {_WAY_OUT}"
        ) from None
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(f"The model's chat template cannot render these messages: {_quoted(error)}.") from None


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    extensions = [LoopControlExtension, _GenerationTag]
    environment = BoundedEnvironment(extensions, {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    try:
        return environment.compiled(source)
    except OverBudgetError as error:
        raise ModelFileError(f"The model's chat template {error}. {_WAY_OUT}") from None
    except Exception as error:  # Python may refuse the code that Jinja makes, so this is not only Jinja's syntax.
        raise ModelFileError(f"The model's chat template is damaged: {_quoted(error)}. {_WAY_OUT}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only has to render what it encloses."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _now(pattern: str) -> str:
    if len(pattern) > _LONGEST_DATE_FORMAT:
        raise OverBudgetError(f"has a date format of more than {_LONGEST_DATE_FORMAT:,} characters")
    return datetime.now().strftime(pattern)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {_quoted(reason)}.")


def _quoted(reason: object) -> str:
    """Words from the file, with their control characters made harmless."""
    return repr(str(reason)[:300])
