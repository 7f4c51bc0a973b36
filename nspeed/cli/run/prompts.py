"""Reads prompts from flags, files and pipes. The files prompt_*.py beside this one parse the formats."""

import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click

from nspeed.cli.run.prompt_arrays import array_prompts
from nspeed.cli.run.prompt_csv import table_prompts
from nspeed.cli.run.prompt_json import json_prompts
from nspeed.datasets.text import detect_encoding, line_parts, whole_characters, whole_lines
from nspeed.errors import InputError, OptionError

Message: TypeAlias = dict[str, Any]
GivenPrompt: TypeAlias = str | list[int] | list[Message]

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".prompt")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def gather_prompts(
    typed: Sequence[str],
    file: str | None,
    required: bool = True,
    *,
    encoding: str | None = None,
    field: str | None = None,
    header: bool | None = None,
) -> Sequence[GivenPrompt]:
    if typed:
        return typed
    if file is not None:
        return read_prompts(Path(file), encoding=encoding, field=field, header=header)
    if sys.stdin is not None and not sys.stdin.isatty():
        piped = _one_prompt(_lines(sys.stdin.buffer.read(), encoding, "The piped prompt"))
        if piped:
            return [piped]
    if not required:
        return []
    raise click.UsageError('Give a prompt: -p "some text", -f prompt.txt, or through a pipe. For a chat, use -i.')


def read_prompts(
    path: Path, *, encoding: str | None = None, field: str | None = None, header: bool | None = None
) -> Sequence[GivenPrompt]:
    """In the file's order. Rows of token ids keep their padding, since only the model can tell what that is."""
    suffix = path.suffix.lower()
    if field is not None and suffix not in (*_TABLE_SUFFIXES, *_JSON_SUFFIXES):
        raise OptionError(f"--prompt_field applies to .csv, .tsv and JSON files, not to {path}. Leave it out.")
    if header is not None and suffix not in _TABLE_SUFFIXES:
        raise OptionError(f"--header and --no_header apply to .csv and .tsv files, not to {path}. Leave it out.")
    if encoding is not None and suffix == ".npy":
        raise OptionError(f"--encoding applies to text files, not to {path}. Leave it out.")
    prompts: Sequence[GivenPrompt]
    if suffix == ".npy":
        prompts = array_prompts(path)
    elif suffix in _TABLE_SUFFIXES:
        prompts = table_prompts(read_lines(path, encoding), str(path), field, header)
    elif suffix in _JSON_SUFFIXES:
        prompts = json_prompts(read_lines(path, encoding), str(path), field)
    elif suffix in _TEXT_SUFFIXES:
        text = _one_prompt(read_lines(path, encoding))
        prompts = [text] if text else []
    else:
        raise InputError(f"-f cannot read {suffix} files such as {path}. Save it as .txt, .jsonl, .csv or .npy.")
    if not prompts:
        raise InputError(f"{path} is empty: it holds no prompt. Write one in it.")
    return prompts


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    return _lines(path.read_bytes(), encoding, str(path))


def piped_lines(encoding: str | None = None) -> Iterator[str]:
    """Each line of stdin as soon as it comes, so that a program can wait for a reply before it writes the next."""
    if sys.stdin is not None:
        pipe, origin = sys.stdin.buffer, "The piped chat"
        head = pipe.peek() if isinstance(pipe, io.BufferedReader) else b""
        yield from whole_lines(line_parts(pipe, encoding or detect_encoding(whole_characters(head), origin), origin))


def _lines(data: bytes, encoding: str | None, origin: str) -> list[str]:
    return list(whole_lines(line_parts(io.BytesIO(data), encoding or detect_encoding(data, origin), origin)))


def _one_prompt(lines: list[str]) -> str:
    """Editors and `echo` add line ends unasked, and the model would take them as the end of a paragraph."""
    while lines and not lines[-1].strip():
        lines.pop()
    return "\n".join(lines)
