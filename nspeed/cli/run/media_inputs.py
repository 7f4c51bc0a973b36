"""The images and recordings of ns-run: their flags, and the prompt that goes with them if none is given."""

import sys
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import click

from nspeed.cli.common import note
from nspeed.cli.run.prompts import GivenPrompt, piped_prompt
from nspeed.errors import InputError, OptionError
from nspeed.media.images import read_image
from nspeed.media.sources import name_of, read_bytes
from nspeed.runtime.model import Model

SUBTITLES = ("srt", "vtt")

_SUFFIXES: tuple[str, ...] = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".aifc")
_SUFFIXES += (".m4a", ".m4b", ".mp4", ".mov", ".aac", ".webm", ".mka", ".mkv", ".wma", ".amr", ".caf", ".au", ".w64")
_SIGNATURES = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM\0", b"ID3\2", b"ID3\3", b"ID3\4", b"\x1aE\xdf\xa3")


def _is_sound(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not path.is_file():  # What is read from a pipe would be lost.
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return (start.startswith(_SIGNATURES) or start[4:8] == b"ftyp") and b"\0" in start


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
            raise InputError(f"{name_of(name, 'The audio')} cannot be read: there is no such file.")
    piped = sys.stdin.buffer if sys.stdin else b""
    flags["audio"] = tuple(piped if name == "-" else name for name in flags["audio"])


def read_images(flags: Mapping[str, Any]) -> list[Any]:
    """Read each once, and before the model, which may take long to fetch."""
    if flags["images"] and flags["inputs_embeds"] is not None:
        raise click.UsageError("Give --image or --inputs_embeds, not both.")
    if flags["image_size"] is not None and not flags["images"] and not flags["interactive"]:
        raise click.UsageError("--image_size applies only with --image. Leave it out.")
    return [read_image(source) for source in flags["images"]]


def sounds_for_prompts(model: Model, flags: Mapping[str, Any]) -> list[Any]:
    """The audio for a multimodal model. Every prompt reads it, so what comes from a pipe is kept in memory."""
    if flags["audio"]:
        model.media.require("audio")
    if flags["output_format"] in SUBTITLES:
        raise OptionError("Subtitles need the timestamps of a speech model such as Whisper.")
    return [
        one if isinstance(one, str) and Path(one).is_file() else read_bytes(one, name_of(one, "The audio"))
        for one in flags["audio"]
    ]


def prompts_for_media(model: Model, flags: Mapping[str, Any]) -> Sequence[GivenPrompt]:
    """The prompt if no flag gives one. Beside audio a pipe is read only now, since a speech model ignores it."""
    if flags["audio"] and (piped := piped_prompt(flags["encoding"])):
        return piped
    # A captioning model needs none, and a sound beside an image is the question about it.
    if flags["images"] and (flags["audio"] or model.media.require("image").flag("leads")):
        return [""]
    usual = "Describe this image." if flags["images"] else "Transcribe this audio."
    note(f'Using the prompt "{usual}" -p gives another.')
    return [usual]
