"""The recordings of ns-run, and what it prints for a speech model."""

import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nspeed.cli.common import note
from nspeed.errors import InputError, OptionError
from nspeed.model import Model, Result

if TYPE_CHECKING:
    from nspeed.runtime.transcript import Segment

SUBTITLES = ("srt", "vtt")

# Those of the second line cannot be read, and the audio reader says what to do about it.
_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".aifc")
_SUFFIXES += (".m4a", ".mp4", ".aac", ".webm", ".wma")
_SIGNATURES = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM\0", b"ID3\2", b"ID3\3", b"ID3\4")


def _is_sound(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not path.is_file():  # What is read from a pipe would be lost.
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return start.startswith(_SIGNATURES) and b"\0" in start


def take_recordings(flags: MutableMapping[str, Any]) -> None:
    """Check the flags for sound. If -f names a recording, it moves to `audio`."""
    if flags["file"] is not None and _is_sound(Path(flags["file"])):
        flags["audio"], flags["file"] = (flags["file"], *flags["audio"]), None
    if not flags["audio"]:
        if flags["output_format"] in SUBTITLES:
            raise click.UsageError("Subtitles are made from audio. Give it with -f or --audio.")
        return
    for other in ("interactive", "inputs_embeds"):
        if flags[other]:
            raise click.UsageError(f"Give audio or --{other}, not both.")
    if flags["output_format"] in SUBTITLES and flags["as_json"]:
        raise click.UsageError(f"Give --output_format {flags['output_format']} or --json, not both.")
    if flags["output_format"] in SUBTITLES and len(flags["audio"]) > 1:
        raise click.UsageError("Subtitles belong to one recording. Run the command once for each.")
    for name in flags["audio"]:
        if name != "-" and not Path(name).exists():  # Before the model, which may take long to fetch.
            raise InputError(f"{name} cannot be read: there is no such file.")
    flags["audio"] = tuple(sys.stdin.buffer.read() if name == "-" else name for name in flags["audio"])


def require_hearing(model: Model, flags: Mapping[str, Any]) -> None:
    """For a model that is not a speech model, but may take sound as a part of its prompt."""
    model.media.require("audio")
    if flags["output_format"] in SUBTITLES:
        raise OptionError("Subtitles need the timestamps of a speech model such as Whisper.")


def transcribe(
    model: Model, prompts: Sequence[Any], options: Mapping[str, Any], flags: Mapping[str, Any]
) -> Iterator[list[Result]]:
    """Print each recording's text as it becomes final, unless it goes to JSON, and give its transcript."""
    from nspeed.runtime.transcript import VTT_HEADER

    if flags["chat"] or flags["system"] is not None or flags["interactive"]:
        raise OptionError("This model transcribes speech, and cannot chat. Give it audio with -f.")
    if len(prompts) > 1 and flags["audio"]:
        raise OptionError("A speech model takes at most one prompt beside its audio.")
    prompt, form, numbers = prompts[0] if prompts else None, flags["output_format"], count(1)

    def show(segment: "Segment") -> None:
        number = next(numbers)
        cue = segment.srt(number) if form == "srt" else segment.vtt() if form == "vtt" else segment.line()
        print(VTT_HEADER if form == "vtt" and number == 1 else "", cue, sep="", end="", flush=True)

    for index, audio in enumerate(flags["audio"] or [None]):
        result: Result | None
        if flags["as_json"]:
            result = model.generate(prompt, audio=audio, **options)
        elif form in SUBTITLES or flags["return_timestamps"]:
            print(end="\n" if index else "")
            result = model.transcribe(audio, prompt, each_segment=show, **options)
            print(end=VTT_HEADER if form == "vtt" and not result.segments else "")
        else:
            with model.stream(prompt, audio=audio, **options) as stream:
                for piece in stream:
                    print(piece, end="", flush=True)
            result = stream.result
            print(flush=True)
        assert result is not None
        if not result.text:
            note(f"No speech was heard in {audio if isinstance(audio, str) else 'the audio'}.")
        if result.finish_reason == "context":
            note("The text of a window filled the context, so the model may have repeated itself. Try --num_beams 5.")
        yield [result]
