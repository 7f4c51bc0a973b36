"""Prompts from flags, files and pipes, in the forms and encodings that people save."""

import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click

from nspeed.cli.prompt_arrays import array_prompts
from nspeed.cli.prompt_json import json_prompts
from nspeed.cli.prompt_tables import table_prompts
from nspeed.datasets.text import text_lines
from nspeed.errors import InputError

Message: TypeAlias = dict[str, Any]
GivenPrompt: TypeAlias = str | list[int] | list[Message]

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".prompt")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def gather_prompts(typed: Sequence[str], file: str | None, required: bool = True) -> Sequence[GivenPrompt]:
    if typed:
        return typed
    if file is not None:
        return read_prompts(Path(file))
    if sys.stdin is not None and not sys.stdin.isatty():
        piped = _one_prompt(_lines(sys.stdin.buffer.read(), "The piped prompt"))
        if piped:
            return [piped]
    if not required:
        return []
    raise click.UsageError('Give a prompt: -p "some text", -f prompt.txt, or through a pipe. For a chat, use -i.')


def read_prompts(path: Path) -> Sequence[GivenPrompt]:
    """In the file's order. Rows of token ids keep their padding, since only the model can tell what that is."""
    suffix = path.suffix.lower()
    prompts: Sequence[GivenPrompt]
    if suffix == ".npy":
        prompts = array_prompts(path)
    elif suffix in _TABLE_SUFFIXES:
        prompts = table_prompts(read_lines(path), str(path))
    elif suffix in _JSON_SUFFIXES:
        prompts = json_prompts(read_lines(path), str(path))
    elif suffix in _TEXT_SUFFIXES:
        text = _one_prompt(read_lines(path))
        prompts = [text] if text else []
    else:
        raise InputError(f"-f cannot read {suffix} files such as {path}. Save it as .txt, .jsonl, .csv or .npy.")
    if not prompts:
        raise InputError(f"{path} is empty: it holds no prompt. Write one in it.")
    return prompts


def read_lines(path: Path) -> list[str]:
    return _lines(path.read_bytes(), str(path))


def piped_lines() -> Iterator[str]:
    """Each line of stdin as soon as it comes, so that a program can wait for a reply before it writes the next."""
    if sys.stdin is not None:
        pipe = sys.stdin.buffer
        yield from text_lines(pipe, pipe.peek() if isinstance(pipe, io.BufferedReader) else b"", "The piped chat")


def _lines(data: bytes, origin: str) -> list[str]:
    return list(text_lines(io.BytesIO(data), data, origin))


def _one_prompt(lines: list[str]) -> str:
    """Editors and `echo` add line ends unasked, and the model would take them as the end of a paragraph."""
    while lines and not lines[-1].strip():
        lines.pop()
    return "\n".join(lines)
