"""Runs ns-run's prompts or recordings through the model, and prints the text as it comes."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import click

from nspeed.cli.common import note
from nspeed.cli.run.media_inputs import SUBTITLES
from nspeed.errors import InputError, OptionError
from nspeed.runtime.model import Model
from nspeed.runtime.options import Options
from nspeed.runtime.results import Result
from nspeed.runtime.whisper.transcript import VTT_HEADER, Segment

# Results are printed after this many batches' worth of prompts. With fewer, a batch would often run half empty.
_BATCHES_PER_CALL = 8


def generate(
    model: Model,
    prompts: Sequence[Any],
    options: Mapping[str, Any],
    flags: Mapping[str, Any],
    media: Mapping[str, list[Any]],
) -> Iterator[list[Result]]:
    """Print the outputs, unless they go to JSON, and give the results of each call."""

    def arguments(given: Any, *, batch: bool = False) -> dict[str, Any]:
        own = {name: [items] * len(given) if batch else items for name, items in media.items()}
        return {"prompt" if flags["inputs_embeds"] is None else "inputs_embeds": given, **options, **own}

    if len(prompts) == 1 and not flags["as_json"]:
        with model.stream(**arguments(prompts[0])) as stream:
            _echo(prompts[0], model, flags)
            for piece in stream:
                print(piece, end="", flush=True)
        assert stream.result is not None
        print("", *(other.text for other in stream.result.sequences[1:]), sep="\n\n", flush=True)
        yield [stream.result]
        return
    for number, prompt in enumerate(prompts if len(prompts) > 1 else [], 1):
        try:
            model.stream(**arguments(prompt)).close()  # This refuses a bad prompt before any work is done.
        except InputError as error:
            raise InputError(f"Prompt {number} of {len(prompts)}: {error}") from None
    size = _BATCHES_PER_CALL * options.get("batch_size", Options.batch_size)
    for start in range(0, len(prompts), size):
        results: list[Result] = model.generate(**arguments(prompts[start : start + size], batch=True))
        for index, result in enumerate([] if flags["as_json"] else results, start):
            print("\n" if index else "", end="", flush=True)
            _echo(prompts[index], model, flags)
            print(*(one.text for one in result.sequences), sep="\n\n", flush=True)
        yield results


def _echo(prompt: object, model: Model, flags: Mapping[str, Any]) -> None:
    """A person reads the continuation after its prompt. A program gets only what was generated."""
    if isinstance(prompt, str) and (flags["prompt"] or flags["color"]) and sys.stdout.isatty() and sys.stderr.isatty():
        # An answer gets a line of its own.
        color, answers = flags["color"], model.engine.encoder is not None or bool(flags["images"] or flags["audio"])
        click.secho(prompt, fg="yellow" if color else None, dim=not color, nl=answers, err=True)


def transcribe(
    model: Model, prompts: Sequence[Any], options: Mapping[str, Any], flags: Mapping[str, Any]
) -> Iterator[list[Result] | InputError]:
    """Give each recording's transcript. One of several that cannot be read gives its error, and the rest go on."""
    if flags["chat"] or flags["system"] is not None or flags["interactive"]:
        raise OptionError("This model transcribes speech, and cannot chat. Give it audio with -f.")
    if len(prompts) > 1 and flags["audio"]:
        raise OptionError("A speech model takes at most one prompt beside its audio.")
    is_timed = flags["output_format"] in SUBTITLES or flags["return_timestamps"]
    for index, audio in enumerate(flags["audio"] or [None]):
        if index and is_timed and not flags["as_json"]:
            print()
        try:
            result = _print_transcript(model, prompts[0] if prompts else None, audio, options, flags)
        except InputError as error:
            if len(flags["audio"]) < 2:
                raise
            if not is_timed and not flags["as_json"]:
                print(flush=True)  # Each recording keeps its line.
            yield error
            continue
        if not result.text:
            note(f"No speech was heard in {audio if isinstance(audio, str) else 'the audio'}.")
        if result.finish_reason == "context":
            note("The text of a window filled the context, so the model may have repeated itself. Try --num_beams 5.")
        if result.finish_reason == "length" and options.get("max_new_tokens") is None:
            note("The text of a window reached the limit in the model's generation config. -n -1 lifts it.")
        yield [result]


def _print_transcript(
    model: Model, prompt: Any, audio: Any, options: Mapping[str, Any], flags: Mapping[str, Any]
) -> Result:
    """The transcript, whose text is printed as it becomes final, unless it goes to JSON."""
    form, numbers = flags["output_format"], count(1)

    def show(segment: Segment) -> None:
        number = next(numbers)
        cue = segment.srt(number) if form == "srt" else segment.vtt() if form == "vtt" else segment.line()
        print(VTT_HEADER if form == "vtt" and number == 1 else "", cue, sep="", end="", flush=True)

    result: Result | None
    if flags["as_json"]:
        result = model.generate(prompt, audio=audio, **options)
    elif form in SUBTITLES or flags["return_timestamps"]:
        result = model.transcribe(audio, prompt, each_segment=show, **options)
        print(end=VTT_HEADER if form == "vtt" and not result.segments else "")
    else:
        with model.stream(prompt, audio=audio, **options) as stream:
            for piece in stream:
                print(piece, end="", flush=True)
        result = stream.result
        print(flush=True)
    assert result is not None
    return result
