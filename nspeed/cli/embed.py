"""ns-embed."""

import io
import json
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import groupby, tee
from pathlib import Path
from typing import IO, Any

import click
import numpy as np
from click import option

from nspeed import ir
from nspeed.api.load import load
from nspeed.cli.common import Command, encoding_option, heading, note, progress_bar
from nspeed.cli.flags import at_most_one, count_option, file_option, model_option, output_option, switch
from nspeed.cli.loading import load_flag, load_flags, take_load_options
from nspeed.cli.run.prompts import (
    GivenPrompt,
    check_file_flags,
    each_prompt,
    file_lines,
    is_chat,
    piped_lines,
    piped_prompt,
    prepare_prompts,
)
from nspeed.errors import InputError, TooLongError
from nspeed.formats.source import Floats
from nspeed.paths import checked_output
from nspeed.runtime.model import Model
from nspeed.runtime.retrieval.texts import Encoded
from nspeed.utils.files import atomic_file, write_errors

_JSON_SUFFIXES = (".jsonl", ".ndjson")


@click.command("embed", cls=Command, examples=["ns-embed -m minilm.gguf -f passages.csv -o vectors.npy"])
@model_option(required=True, help="An embedder: a GGUF file, hub id or checkpoint folder.")
@option("-p", "--prompt", "--text", "prompt", metavar="TEXT", multiple=True, help="A text. Repeat it for several.")
@file_option("-f", "--file", help="One text (.txt), many (.jsonl, .csv), or token ids (.npy).")
@output_option(help="A .npy or .jsonl file.  [default: JSON Lines on stdout]")
@load_flag("threads")
@heading("Input")
@switch("--lines", help="Take each line of -f or of the pipe as a text.")
@option("--prompt_field", metavar="NAME", help="The column or field of -f.  [default: prompt or text]")
@option("--header/--no_header", default=None, help="Say whether a .csv file's first row is a header.")
@encoding_option
@count_option("--pad_token_id", type=int, help="The id that pads rows of token ids.  [default: the model's]")
@heading("Vectors")
@option(
    "--prompt_name", metavar="NAME", help="One of the model's prompts, such as query, to put in front of each text."
)
@count_option("--dimensions", help="Keep only this many numbers of each vector.")
@switch("--truncate", help="Cut off a text that is too long. Otherwise it is an error.")
@load_flag("context_length", help="The most tokens of a text.  [default: the model's]")
@heading("Loading")
@load_flags("pin_threads", "tokenizer")
def command(**flags: Any) -> None:
    """Turn texts into vectors, with an embedder."""
    loading, output = take_load_options(flags), _output(flags)
    is_array = output is not None and output.suffix.lower() == ".npy"
    texts = _texts(flags)
    with ExitStack() as stack:
        with progress_bar("Preparing the model") as progress:
            model = stack.enter_context(load(flags["model"], progress=progress, **loading))
        retriever = model.retriever(ir.EMBEDDING)
        width = retriever.dimensions(flags["dimensions"])
        # Every text is checked before any runs, and waits on the disk, so that a late fault wastes no work.
        folder = output.parent if output else Path(tempfile.gettempdir())
        with write_errors(folder):
            waiting = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        count = tokens = 0
        for text, encoded in _encoded(model, texts, flags):
            with write_errors(folder):
                pickle.dump((None if is_array else text, encoded), waiting)
            count, tokens = count + 1, tokens + len(encoded.ids)
        if not count:
            raise InputError("There is no text to embed: the input is empty.")

        write: Callable[[bytes], object] = sys.stdout.buffer.write
        if output:
            write = stack.enter_context(atomic_file(output, count * width * 4))
        if is_array:
            write(_npy_header(count, width))
        # A bar would tear the lines of results on the same terminal.
        shows_results = output is None and sys.stdout.isatty()
        progress = None if shows_results else stack.enter_context(progress_bar(f"Embedding {count:,} texts"))
        done, (entries, ahead) = 0, tee(_waiting(waiting, count))
        rows = retriever.rows((encoded for _, encoded in ahead), width)
        for index, ((text, encoded), row) in enumerate(zip(entries, rows, strict=True)):
            write(row.tobytes() if is_array else _json_line(index, text, row))
            if progress:
                progress(done := done + len(encoded.ids), tokens)
    if output:
        note(f"Wrote {output}: {count:,} vector{'s' * (count > 1)} of {width} numbers.")


def _output(flags: Mapping[str, Any]) -> Path | None:
    if flags["output"] is None:
        return None
    if Path(flags["output"]).suffix.lower() not in (".npy", *_JSON_SUFFIXES):
        raise click.UsageError(f"-o cannot write {flags['output']}. Name a .npy or a .jsonl file.")
    return checked_output(flags["output"], flags["file"], flags["model"])


def _texts(flags: Mapping[str, Any]) -> Iterable[GivenPrompt]:
    for first, second in (("prompt", "file"), ("prompt", "lines"), ("lines", "prompt_field")):
        at_most_one(flags, first, second)
    if flags["lines"] and flags["header"] is not None:
        raise click.UsageError("--lines takes every line as a text, so there is no header. Leave one of them out.")
    check_file_flags(flags)
    encoding = flags["encoding"]
    if flags["prompt"]:
        return list(flags["prompt"])
    if flags["file"] is not None:
        path = Path(flags["file"])
        path.stat()  # A missing file is reported before the model is fetched.
        if flags["lines"]:
            return file_lines(path, encoding)
        field, header = flags["prompt_field"], flags["header"]
        return each_prompt(path, encoding=encoding, field=field, header=header, every_row=True)
    if sys.stdin is None or sys.stdin.isatty():
        raise click.UsageError('Give texts: -p "some text", -f texts.jsonl, or through a pipe.')
    return piped_lines(encoding, "The piped text") if flags["lines"] else piped_prompt(encoding)


def _unpadded(model: Model, texts: Iterable[GivenPrompt], pad_id: int | None) -> Iterator[GivenPrompt]:
    """Only all rows of token ids together tell what pads them, so those are read at once."""
    for are_strings, run in groupby(texts, lambda text: isinstance(text, str)):
        if are_strings and pad_id is not None:
            raise click.UsageError("--pad_token_id applies only to a file of token ids. Leave it out.")
        rows = iter(run)
        yield from rows if are_strings else prepare_prompts(list(rows), model, None, pad_id)


def _encoded(model: Model, texts: Iterable[GivenPrompt], flags: Mapping[str, Any]) -> Iterator[tuple[Any, Encoded]]:
    encode = model.retriever(ir.EMBEDDING).text_encoder(flags["prompt_name"], flags["truncate"])
    kind, origin = "Line" if flags["lines"] else "Text", f" of {flags['file']}" if flags["file"] else ""
    for number, text in enumerate(_unpadded(model, texts, flags["pad_token_id"]), 1):
        name = f"{kind} {number:,}{origin}"
        if is_chat(text):
            raise InputError(f"{name} is a chat. Give text, or name its field with --prompt_field.")
        try:
            yield text, encode(text, name)
        except TooLongError as error:
            may_be_lines = isinstance(text, str) and "\n" in text and number == 1 and not flags["prompt"]
            hint = " If each line is a text, add --lines." * may_be_lines
            raise TooLongError(str(error).replace("or set truncate to", "or add --truncate to") + hint) from None


def _waiting(file: IO[bytes], count: int) -> Iterator[tuple[Any, Encoded]]:
    file.seek(0)
    return (pickle.load(file) for _ in range(count))


def _npy_header(count: int, width: int) -> bytes:
    header = io.BytesIO()
    fields = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (count, width)}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _json_line(index: int, text: str | list[int], row: Floats) -> bytes:
    """Each number has the fewest digits that give the same float32."""
    given = json.dumps({"index": index, "text" if isinstance(text, str) else "token_ids": text})
    return f'{given[:-1]}, "embedding": [{", ".join(row.astype(str))}]}}\n'.encode()
