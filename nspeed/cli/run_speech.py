"""What ns-run prints for a speech model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from nspeed.cli.common import note
from nspeed.cli.run_media import SUBTITLES
from nspeed.errors import InputError, OptionError
from nspeed.model import Model, Result

if TYPE_CHECKING:
    from nspeed.runtime.transcript import Segment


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
            result = _printed(model, prompts[0] if prompts else None, audio, options, flags)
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


def _printed(model: Model, prompt: Any, audio: Any, options: Mapping[str, Any], flags: Mapping[str, Any]) -> Result:
    """The transcript, whose text is printed as it becomes final, unless it goes to JSON."""
    from nspeed.runtime.transcript import VTT_HEADER

    form, numbers = flags["output_format"], count(1)

    def show(segment: "Segment") -> None:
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
