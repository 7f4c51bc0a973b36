"""`ns-run -o`: runs a file's rows into a file of results, in memory that does not grow with their number."""

import hashlib
import json
import pickle
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from itertools import islice, tee
from pathlib import Path
from typing import IO, Any

import click

from nspeed.cli.common import note, progress_bar
from nspeed.cli.flags import at_most_one
from nspeed.cli.run.output import note_limits, note_repeats, result_fields
from nspeed.cli.run.prompts import (
    Message,
    check_flags_for_ids,
    empty_file,
    is_ids,
    prepare_prompts,
    records_from_flags,
)
from nspeed.cli.run.records import Record
from nspeed.cli.run.result_file import ResultFile, refuse_foreign_file, result_file
from nspeed.cli.run.result_formats import JSON_SUFFIXES, Csv, JsonLines, ResultFormat
from nspeed.errors import Error, InputError, OptionError
from nspeed.formats.gguf.reader import part_paths
from nspeed.paths import checked_output
from nspeed.runtime.model import Model
from nspeed.runtime.multimodal.options import split_media
from nspeed.runtime.options import Options
from nspeed.runtime.results import Result
from nspeed.utils.files import write_errors

# They change only the speed, so a run may go on with others.
_FOR_SPEED = ("batch_size", "draft")
_MOST_ERRORS_SHOWN = 5


class Batch:
    """The rows wait in a temporary file, so that a fault late in the input wastes no work, and a change to the input
    during the run does no harm. Rows of token ids stay in memory, since their padding is told from all of them."""

    def __init__(self, flags: Mapping[str, Any], path: Path, waiting: IO[bytes]) -> None:
        self._flags, self._path, self._waiting = flags, path, waiting
        self._columns: dict[str, None] = {}
        self._id_rows: list[list[int]] = []
        self.size, self.first_prompt = 0, None
        digest, first_error = hashlib.sha256(), None
        for record in records_from_flags(flags):
            digest.update(json.dumps([record.fields, record.prompt]).encode())
            with write_errors(path):
                pickle.dump(record, waiting)
            self.size += 1
            if not _is_json(path):
                self._columns |= dict.fromkeys(record.fields)
            if is_ids(record.prompt):
                self._id_rows.append(record.prompt)
            self.first_prompt = record.prompt if self.first_prompt is None else self.first_prompt
            first_error = first_error or record.error
        if self.first_prompt is None:
            raise InputError(first_error) if first_error else empty_file(flags["file"] or "The input")
        check_flags_for_ids(flags, bool(self._id_rows))
        self._digest = digest.hexdigest()

    def run(self, model: Model, system_messages: list[Message] | None, options: Mapping[str, Any]) -> None:
        """Raises, once every row has its line, if some have an error."""
        settings, form = self._settings(model, system_messages, options), self._format(options)
        self._refuse_flags_that_fail_every_row(model, system_messages, options)
        unpadded = prepare_prompts(self._id_rows, model, None, self._flags["pad_token_id"])
        note_repeats((record.prompt for _, record in self._rows(unpadded) if not record.error), options)
        starts = (form.start(row, record.fields) for row, record in self._rows(unpadded))
        with result_file(self._path, settings, starts, form.is_whole) as output, ExitStack() as stack:
            if 0 < (kept := output.endings.total()) < self.size:
                note(f"Going on after row {kept:,} of {self.size:,} in {self._path}.")
            rows, ahead = tee(islice(self._rows(unpadded), kept, None))
            prompts = (self._prompt(record, model, system_messages) for _, record in ahead)
            stack.enter_context(_noting_a_stop(output, self.size))
            progress = stack.enter_context(progress_bar(f"Running {self.size - kept:,} rows"))
            began, tokens, errors = time.perf_counter(), 0, 0
            if progress:
                progress(0, self.size - kept)
            for results in stack.enter_context(closing(model.generator.in_order(prompts, options))):
                lines = []
                for result, (row, record) in zip(results, rows, strict=False):
                    lines.append((form.start(row, record.fields) + form.end(_outcome(result)), _ending(result)))
                    if isinstance(result, Result):
                        tokens += sum(len(one.token_ids) for one in result.sequences)
                    elif (errors := errors + 1) <= _MOST_ERRORS_SHOWN:
                        note(f"Row {row:,}: {result}")
                output.append(lines)
                if progress:
                    progress(output.endings.total() - kept, self.size - kept)
            seconds = time.perf_counter() - began
        counted = f"{self.size:,} row{'s' * (self.size > 1)}"
        note(f"Wrote {self._path}: {counted}." if kept < self.size else f"{self._path} already has its {counted}.")
        if self._flags["verbose"] and tokens:
            note(f"generate: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s")
        note_limits(output.endings, model.context_length)
        self._check_complete(output.endings)

    def _check_complete(self, endings: Mapping[str, int]) -> None:
        faults = {
            "error": f"could not run. Each has its error in {self._path}",
            "cut_short": "did not reach the end of the schema, regex or call. See their finish_reason, and raise -n",
        }
        found = [f"{endings[kind]:,} of {self.size:,} rows {what}." for kind, what in faults.items() if endings[kind]]
        if found:
            raise Error(" ".join(found))

    def _rows(self, unpadded: Iterable[list[int]]) -> Iterator[tuple[int, Record]]:
        ids = iter(unpadded)
        with write_errors(self._path):
            self._waiting.seek(0)
        for row in range(1, self.size + 1):
            record = pickle.load(self._waiting)
            yield row, record._replace(prompt=next(ids)) if is_ids(record.prompt) else record

    def _prompt(self, record: Record, model: Model, system_messages: list[Message] | None) -> Any:
        """Or the `InputError` that says why there is none."""
        if record.error or is_ids(record.prompt):
            return InputError(record.error) if record.error else record.prompt
        try:
            return prepare_prompts([record.prompt], model, system_messages, None, bool(self._flags["images"]))[0]
        except InputError as error:
            return error

    def _format(self, options: Mapping[str, Any]) -> ResultFormat:
        outputs = ["text", *["tool_calls"] * ("tools" in options), "finish_reason", "error"]
        return JsonLines() if _is_json(self._path) else Csv(list(self._columns), outputs)

    def _refuse_flags_that_fail_every_row(
        self, model: Model, system_messages: list[Message] | None, options: Mapping[str, Any]
    ) -> None:
        """Such as --chat for a model that has no template. The first row then fails just as any other text does."""
        errors: list[Error] = []
        for prompt in (self.first_prompt, "Hi"):
            try:
                model.stream(self._prompt(Record.of(prompt), model, system_messages), **options).close()
                return
            except (InputError, OptionError) as error:
                errors.append(error)
        if str(errors[0]) == str(errors[1]):
            raise errors[0]

    def _settings(
        self, model: Model, system_messages: list[Message] | None, options: Mapping[str, Any]
    ) -> dict[str, str]:
        """A digest of each thing that decides the results, under the name that an error gives it."""
        flags, call = self._flags, model.generator.prepare(split_media(options, None)[0])
        chosen = {one.name: getattr(call.options, one.name) for one in fields(Options) if one.name not in _FOR_SPEED}
        files = part_paths(model.path)
        if model.path.suffix == ".onnx":  # Its weights lie beside it.
            files += sorted(model.path.parent.glob("*.data"))
        settings = {
            "its rows or their prompts": self._digest,
            "the model": [_file_digest(file) for file in [*files, *filter(None, [flags["mmproj"]])]],
            "--chat or --system": system_messages,
            "--tokenizer": flags["tokenizer"] and (model.tokenizer.to_json(), model.tokenizer.chat_template),
            "--ctx_size": model.context_length,
            "--memory_dtype": model.engine.memory_dtype,
            "--image": [(one.size, hashlib.sha256(one.tobytes()).digest()) for one in options.get("images", ())],
            **{f"--{name}": flags[name] for name in ("image_size", "pad_token_id", "allow_special_tokens", "provider")},
            **{f"--{name}": value for name, value in chosen.items() if value != getattr(Options, name)},
            "--max_new_tokens": (call.options.max_new_tokens, call.has_own_limit),
        }
        return {name: hashlib.sha256(ascii(value).encode()).hexdigest()[:32] for name, value in settings.items()}


@contextmanager
def read_batch(flags: Mapping[str, Any]) -> Iterator[Batch]:
    """Check the output and read the input, before the model, which may take long to fetch."""
    for other in ("interactive", "inputs_embeds", "color"):
        at_most_one(flags, "output", other)
    if flags["as_json"] or flags["audio"]:
        what = "JSON document" if flags["as_json"] else "text for a recording"
        raise click.UsageError(f"-o writes the rows of a batch. To save the {what}, use > FILE.")
    path = Path(flags["output"])
    if not _is_json(path):
        if path.suffix.lower() != ".csv":
            raise click.UsageError(f"-o cannot write {path}. Name a .jsonl or a .csv file, or use > FILE for text.")
        for name in ("logprobs", "prompt_logprobs", "num_return_sequences"):
            if flags[name]:
                raise click.UsageError(f"A .csv file has no room for --{name}. Write a .jsonl file.")
    checked_output(flags["output"], flags["file"])
    refuse_foreign_file(path)
    with ExitStack() as stack:
        with write_errors(path):
            waiting = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
        yield Batch(flags, path, waiting)


@contextmanager
def _noting_a_stop(output: ResultFile, size: int) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        note(f"Stopped after row {output.endings.total():,} of {size:,}. The same command goes on from there.")
        raise


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES


def _file_digest(path: str | Path) -> bytes:
    """By its bytes, so that a model that was moved or made again is still the same."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _outcome(result: Result | InputError) -> dict[str, object]:
    if isinstance(result, InputError):
        return {"error": str(result)}
    # Token ids would only be in the way, unless there are log-probabilities to match them with.
    needless = {"token_ids": result.logprobs is None, "prompt_token_ids": result.prompt_logprobs is None}
    return {name: value for name, value in result_fields(result).items() if not needless.get(name)}


def _ending(result: Result | InputError) -> str:
    if isinstance(result, InputError):
        return "error"
    return "cut_short" if any(one.cut_short for one in result.sequences) else result.finish_reason
