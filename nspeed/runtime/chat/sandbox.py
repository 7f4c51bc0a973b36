"""The program of the worker process: it renders chat templates in Jinja's sandbox, under the system's limits.

The sandbox keeps a template away from Python's internals, but not from looping or allocating without end. This module
imports nothing of nspeed, so that the worker starts quickly. Requests and replies are lines of JSON.
"""

import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LONGEST_REASON = 300


class _RefusalError(Exception):
    """The template called `raise_exception`."""


def serve(limited: Callable[[float, int], AbstractContextManager[None]]) -> None:
    """Answer requests on standard input until it closes, which it does when the host ends in any way."""
    with open(0, "rb") as requests, open(1, "wb") as replies:
        for line in requests:
            source, variables, (seconds, memory, characters) = json.loads(line)
            with limited(seconds, memory):
                reply = _render(source, variables, characters)
            replies.write(json.dumps(reply, ensure_ascii=False).encode(errors="surrogatepass") + b"\n")
            replies.flush()


def _render(source: str, variables: dict[str, Any] | None, most_characters: int) -> tuple[str, str]:
    """The outcome, and the text or the reason for a failure. Without `variables` the template is only compiled."""
    template = None
    try:
        template = _compile(source)
        text = "" if variables is None else template.render(variables)
    except MemoryError:
        return "memory", ""
    except Exception as error:  # A template is a program, and can fail in any way. Python may even refuse its code.
        outcome = {_RefusalError: "refused", SecurityError: "unsafe"}.get(type(error), "failed")
        return outcome if template else "damaged", _reason(error)
    return ("text", text) if len(text) <= most_characters else ("output", "")


def _reason(error: Exception) -> str:
    try:
        return str(error)[:_LONGEST_REASON]
    except (MemoryError, RecursionError):  # The template chose the value that the error prints.
        return type(error).__name__


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    """The dialect is that of transformers, for which chat templates are written."""
    extensions = [LoopControlExtension, _GenerationTag]
    environment = ImmutableSandboxedEnvironment(
        extensions=extensions, trim_blocks=True, lstrip_blocks=True, optimized=False
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
    return environment.from_string(source)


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


@pass_context
def _strftime_now(context: Context, pattern: str) -> str:
    fixed = context.get("fixed_date")
    now = datetime.fromisoformat(fixed) if fixed else datetime.now()

    def unpadded(field: re.Match[str]) -> str:
        """Windows refuses fields such as %-d."""
        return str(int(now.strftime(f"%{field[1]}"))) if field[1] else field[0]

    return now.strftime(re.sub(r"%%|%-([dmHIMSjy])", unpadded, pattern) if "%-" in pattern else pattern)


def _refuse(reason: object) -> NoReturn:
    raise _RefusalError(reason)
