"""Reads prompts from flags, files and pipes. prompt_tables.py parses CSV, prompt_json.py JSON, and this file arrays."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import click
import numpy as np
from numpy.typing import NDArray

from nspeed.cli.flags import at_most_one
from nspeed.cli.run.prompt_json import json_records
from nspeed.cli.run.prompt_tables import table_records
from nspeed.cli.run.records import FilledTemplate, PromptTemplate, Record, UnpaddedIds
from nspeed.datasets.text import detect_encoding, line_parts, whole_characters, whole_lines
from nspeed.errors import InputError, OptionError
from nspeed.formats.source import Floats
from nspeed.runtime.model import Model
from nspeed.runtime.padding import without_padding

log = logging.getLogger("nspeed")

Message: TypeAlias = dict[str, Any]
GivenPrompt: TypeAlias = str | list[int] | list[Message]

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".prompt")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TORCH_SUFFIXES = (".pt", ".pth")
_EMBEDDING_SUFFIXES = (".npy", *_TORCH_SUFFIXES)
_SAMPLE_BYTES = 2**18


def prompts_from_flags(flags: Mapping[str, Any]) -> Sequence[Any]:
    records = records_from_flags(flags)
    if flags["inputs_embeds"] is not None:
        return read_embeddings(Path(flags["inputs_embeds"]))
    prompts = list(_prompts(records, flags["file"]))
    if flags["interactive"] and not all(isinstance(prompt, str) for prompt in prompts):
        raise click.UsageError(f"-i takes its first messages as plain text, which {flags['file']} does not hold.")
    check_flags_for_ids(flags, any(map(is_ids, prompts)))
    return prompts


def records_from_flags(flags: Mapping[str, Any]) -> Iterable[Record]:
    at_most_one(flags, "prompt", "file", "inputs_embeds")
    for other in ("chat", "system", "interactive", "pad_token_id", "prompt_logprobs", "allow_special_tokens"):
        at_most_one(flags, "inputs_embeds", other)
    for other in ("num_return_sequences", "batch_size", "pad_token_id"):
        at_most_one(flags, "interactive", other)
    check_file_flags(flags)
    template = None if flags["prompt_template"] is None else PromptTemplate(flags["prompt_template"])
    if template and (flags["file"] is None or flags["prompt_field"] is not None or flags["header"] is False):
        raise click.UsageError(
            "--prompt_template names the columns of a file. Give it with -f, and without --prompt_field or --no_header."
        )
    if flags["file"] is not None:
        return each_record(Path(flags["file"]), flags["encoding"], flags["prompt_field"], flags["header"], template)
    prompts = flags["prompt"]
    if not (prompts or flags["interactive"] or flags["audio"] or flags["inputs_embeds"] is not None):
        prompts = piped_prompt(flags["encoding"])
        if not (prompts or flags["images"]):
            raise click.UsageError(
                'Give a prompt: -p "some text", -f prompt.txt, or through a pipe. For a chat, use -i.'
            )
    return map(Record.of, prompts)


def check_flags_for_ids(flags: Mapping[str, Any], has_ids: bool) -> None:
    if has_ids and (flags["chat"] or flags["system"] is not None):
        raise click.UsageError(
            f"A chat template takes text, and {flags['file']} holds token ids. They run as they are."
        )
    if not has_ids and flags["pad_token_id"] is not None:
        raise click.UsageError("--pad_token_id applies only to a file of token ids. Leave it out.")


def check_file_flags(flags: Mapping[str, Any]) -> None:
    if flags["file"] is None and (flags["prompt_field"] is not None or flags["header"] is not None):
        raise click.UsageError("--prompt_field, --header and --no_header apply only to a file of prompts. Add -f.")
    if flags["prompt_field"] is not None and not flags["prompt_field"].strip():
        raise click.UsageError("--prompt_field needs the name of a column or a field.")
    if flags["prompt_field"] is not None and flags["header"] is False:
        raise click.UsageError("Give --prompt_field or --no_header, not both.")
    given = flags.get("inputs_embeds") is not None or (flags["prompt"] and not flags.get("interactive"))
    piped = not given and sys.stdin is not None and not sys.stdin.isatty()
    if flags["encoding"] is not None and flags["file"] is None and not piped:
        raise click.UsageError("--encoding applies only to prompts from -f or a pipe. Leave it out.")


def is_ids(prompt: GivenPrompt) -> bool:
    return isinstance(prompt, list) and isinstance(prompt[0], int)


def is_chat(prompt: GivenPrompt) -> bool:
    return isinstance(prompt, list) and isinstance(prompt[0], dict)


def prepare_prompts(
    prompts: Sequence[Any],
    model: Model,
    system_messages: list[Message] | None,
    pad_id: int | None,
    has_media: bool = False,
) -> list[Any]:
    """Token ids lose their padding. With `system_messages`, which may be empty, text becomes a chat."""

    def may_be_padded(prompt: Any) -> bool:
        return is_ids(prompt) and (pad_id is not None or not isinstance(prompt, UnpaddedIds))

    rows = iter(without_padding(list(filter(may_be_padded, prompts)), model, pad_id))

    def prepared(prompt: Any) -> Any:
        if may_be_padded(prompt):
            return next(rows)
        if isinstance(prompt, FilledTemplate):
            is_message = system_messages is not None or (has_media and model.tokenizer.chat_template is not None)
            prompt = str(prompt) if is_message else prompt.as_plain_prompt(model.tokenizer)
        if system_messages is None or is_ids(prompt):
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return messages if messages[0]["role"] == "system" else [*system_messages, *messages]

    return [prepared(prompt) for prompt in prompts]


def piped_prompt(encoding: str | None) -> list[str]:
    """The one prompt on stdin, or none."""
    if sys.stdin is None or sys.stdin.isatty():
        return []
    return _one_prompt(_lines(sys.stdin.buffer.read(), encoding, "The piped prompt"))


def each_prompt(
    path: Path,
    *,
    encoding: str | None = None,
    field: str | None = None,
    header: bool | None = None,
    every_row: bool = False,
) -> Iterator[GivenPrompt]:
    """A fault may be found at any row, so read them all before acting on any.

    With `every_row`, a row that lacks its prompt is an error. Otherwise it is left out.
    """
    return _prompts(each_record(path, encoding, field, header), path, every_row)


def _prompts(records: Iterable[Record], path: Path | None, every_row: bool = False) -> Iterator[GivenPrompt]:
    is_empty = True
    for record in records:
        if record.error is None:
            is_empty = False
            yield record.prompt
        elif not record.is_blank:
            raise InputError(record.error)
        elif every_row:
            raise InputError(f"{record.error} Later results would not match their rows, so fill it in or delete it.")
        else:
            log.warning("%s It is left out.", record.error)
    if is_empty and path is not None:
        raise empty_file(path)


def empty_file(path: object) -> InputError:
    return InputError(f"{path} is empty: it holds no prompt. Write one in it.")


def each_record(
    path: Path, encoding: str | None, field: str | None, header: bool | None, template: PromptTemplate | None = None
) -> Iterator[Record]:
    """In the file's order. Rows of token ids keep their padding, since only the model can tell what that is."""
    suffix = path.suffix.lower()
    if (field is not None or template) and suffix not in (*_TABLE_SUFFIXES, *_JSON_SUFFIXES):
        flag = "--prompt_template" if template else "--prompt_field"
        raise OptionError(f"{flag} applies to .csv, .tsv and JSON files, not to {path}. Leave it out.")
    if header is not None and suffix not in _TABLE_SUFFIXES:
        raise OptionError(f"--header and --no_header apply to .csv and .tsv files, not to {path}. Leave it out.")
    if encoding is not None and suffix == ".npy":
        raise OptionError(f"--encoding applies to text files, not to {path}. Leave it out.")
    if suffix == ".npy":
        for number, prompt in enumerate(_array_prompts(path), 1):
            is_blank = isinstance(prompt, str) and not prompt.strip()
            yield Record.blank({"prompt": prompt}, f"Row {number} of {path}", "text") if is_blank else Record.of(prompt)
    elif suffix in _TABLE_SUFFIXES:
        yield from table_records(file_lines(path, encoding), str(path), field, header, template)
    elif suffix in _JSON_SUFFIXES:
        yield from json_records(file_lines(path, encoding), str(path), field, template)
    elif suffix in _TEXT_SUFFIXES:
        yield from map(Record.of, _one_prompt(read_lines(path, encoding)))
    else:
        raise InputError(f"-f cannot read {suffix} files such as {path}. Save it as .txt, .jsonl, .csv or .npy.")


class _LargeFile(Iterable[str]):
    """Its lines, which are read anew each time."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        with path.open("rb") as file:
            first = file.read(_SAMPLE_BYTES)
            # ASCII fits most encodings, so the first part with anything else decides.
            parts = chain([first], iter(partial(file.read, _SAMPLE_BYTES), b""))
            sample = next((part + file.read(_SAMPLE_BYTES) for part in parts if not part.isascii()), first)
            sample = whole_characters(sample) if file.peek() else sample
        self._encoding = encoding or detect_encoding(sample, str(path))

    def __iter__(self) -> Iterator[str]:
        with self._path.open("rb") as file:
            yield from whole_lines(line_parts(file, self._encoding, str(self._path)))


def file_lines(path: Path, encoding: str | None) -> Iterable[str]:
    """Lines that can be gone through several times, and that take no memory if there are many."""
    is_large = path.is_file() and path.stat().st_size > _SAMPLE_BYTES
    return _LargeFile(path, encoding) if is_large else read_lines(path, encoding)


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    return _lines(path.read_bytes(), encoding, str(path))


def piped_lines(encoding: str | None = None, origin: str = "The piped chat") -> Iterator[str]:
    """Each line of stdin as soon as it comes, so that a program can wait for a reply before it writes the next."""
    if sys.stdin is not None:
        pipe = sys.stdin.buffer
        head = pipe.peek() if isinstance(pipe, io.BufferedReader) else b""
        yield from whole_lines(line_parts(pipe, encoding or detect_encoding(whole_characters(head), origin), origin))


def _lines(data: bytes, encoding: str | None, origin: str) -> list[str]:
    return list(whole_lines(line_parts(io.BytesIO(data), encoding or detect_encoding(data, origin), origin)))


def _one_prompt(lines: list[str]) -> list[str]:
    """Editors and `echo` add line ends unasked, and the model would take them as the end of a paragraph."""
    while lines and not lines[-1].strip():
        lines.pop()
    return ["\n".join(lines)] if lines else []


def _array_prompts(path: Path) -> list[str] | list[list[int]]:
    """One prompt from [tokens], or one from each row of [prompts, tokens]."""
    array = _read_npy(path)
    if array.dtype.kind == "U" and array.squeeze().ndim <= 1:
        return list(map(str, array.ravel()))
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.round(array))).all():
        raise InputError(f"{path} holds fractions, not token ids. If they are embeddings, use --inputs_embeds.")
    if array.ndim == 3 and array.shape[1] == 1:  # What stacking a tokenizer's outputs gives.
        array = array[:, 0]
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2):
        raise InputError(
            f"{path} holds {array.dtype} of shape {list(array.shape)}. "
            "Save token ids as whole numbers, in the shape [tokens] or [prompts, tokens]."
        )
    return [list(map(int, row)) for row in np.atleast_2d(array).tolist() if row]


def read_embeddings(path: Path) -> list[Floats]:
    """[tokens, width] for each prompt in a file, or in a folder's files in the order of their numbers."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a .npy or .pt file of embeddings, or a folder of them.")
    files = sorted(path.iterdir(), key=_natural_order) if path.is_dir() else [path]
    files = [file for file in files if file.suffix.lower() in _EMBEDDING_SUFFIXES and not file.name.startswith("._")]
    if not files:
        raise InputError(f"{path} is not a .npy or .pt file, or a folder that holds some. Save the embeddings so.")
    return [prompt for file in files for prompt in _embeddings(file)]


def _natural_order(path: Path) -> list[str | int]:
    """So that 2.pt comes before 10.pt."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]


def _embeddings(path: Path) -> list[Floats]:
    prompts = []
    for array in _read_torch(path) if path.suffix.lower() in _TORCH_SUFFIXES else [_read_npy(path)]:
        if array.dtype.kind in "iu":
            raise InputError(f"{path} holds whole numbers, not embeddings. Token ids go in a .npy file, with -f.")
        if array.dtype.kind != "f" or array.ndim not in (2, 3) or not array.size:
            raise InputError(
                f"{path} holds {array.dtype} of shape {list(array.shape)}. "
                "Save embeddings as floats, in the shape [tokens, width] or [prompts, tokens, width]."
            )
        prompts += list(array.astype(np.float32).reshape(-1, *array.shape[-2:]))
    filled = [np.flatnonzero(prompt.any(axis=1)) for prompt in prompts]
    if not all(map(len, filled)):
        raise InputError(f"{path} has a prompt whose embeddings are all zeros. Remove that prompt.")
    trimmed = [prompt[rows[0] : rows[-1] + 1] for prompt, rows in zip(prompts, filled, strict=True)]
    if sum(map(len, trimmed)) < sum(map(len, prompts)):
        log.info("Taking the rows of zeros at the ends of the prompts in %s as padding.", path)
    return trimmed


def _read_npy(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        try:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # A damaged header fails in Python's own parser, with whatever that raises.
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{path} holds Python objects, such as rows of unequal length, and reading those could run code. "
                    "Pad the rows to one length, with -1 for ids and 0 for embeddings."
                ) from None
            raise InputError(f"{path} is not a .npy file, or is cut short. Save it again with numpy.save.") from None
    return array


def _read_torch(path: Path) -> list[NDArray[Any]]:
    from nspeed.convert.readers.torch_file import import_torch

    torch = import_torch(f"Reading {path}")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # torch passes on whatever its zip and pickle readers raise.
            raise InputError(
                f"{path} is damaged, or holds objects that only running its code could load. "
                "Save a plain tensor with torch.save."
            ) from None
    tensors = saved if isinstance(saved, list | tuple) else [saved]
    if not tensors or not all(isinstance(one, torch.Tensor) and one.layout == torch.strided for one in tensors):
        raise InputError(f"{path} holds a {type(saved).__name__}. Save just the tensor of embeddings with torch.save.")
    return [(one.float() if one.is_floating_point() else one).detach().numpy() for one in tensors]
