"""What ns-run prints: the text or transcript of each prompt, why it ended, its timings, and the JSON."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count, islice
from typing import Any, TextIO

import click

from nspeed.cli.common import note
from nspeed.cli.run.media_inputs import SUBTITLES
from nspeed.errors import Error, InputError, OptionError
from nspeed.runtime.chat.events import Event
from nspeed.runtime.model import Model
from nspeed.runtime.options import Options
from nspeed.runtime.results import FinishReason, Result, Timings
from nspeed.runtime.whisper.transcript import VTT_HEADER, Segment, Transcript

# Results are printed after this many batches' worth of prompts. With fewer, a batch would often run half empty.
_BATCHES_PER_CALL = 8
_PROMPTS_COMPARED = 100
# What ended an output before its schema or regex was complete, by its finish reason.
_CUT_BY = {
    "length": "the length limit. Raise -n, or lift it with -n -1",
    "context": "the end of the context. Raise -c, or shorten the prompt",
    "stop": "--stop or --stop_token_ids. Leave that out",
    "eos": "the model, which broke off. Try again with other words",
}


class ReplyPrinter:
    """Prints a reply as it comes: its thoughts on stderr, and its text on `out`."""

    def __init__(self, out: TextIO) -> None:
        self._out, self._is_thinking = out, False

    def __call__(self, event: Event) -> None:
        if event.kind == "reasoning":
            self._is_thinking = True
            click.secho(event.text, dim=True, nl=False, err=True)
        elif event.kind == "text":
            self._end_thought()
            print(event.text, end="", file=self._out, flush=True)

    def end(self, result: Result) -> None:
        """Calls are printed once they are whole."""
        self._end_thought()
        print(_answer(result).removeprefix(result.text), end="", file=self._out, flush=True)
        if result.reasoning and not (result.text or result.tool_calls) and result.finish_reason == "length":
            note("The model was still thinking at its limit. Raise -n, or use --thinking_budget or --reasoning off.")

    def _end_thought(self) -> None:
        if self._is_thinking:
            self._is_thinking = False
            click.echo("\n", err=True)


def _calls(result: Result) -> list[dict[str, Any]]:
    return [{"name": call.name, "arguments": call.arguments} for call in result.tool_calls]


def _answer(result: Result) -> str:
    """Its text, and then a line of JSON for each call."""
    return "\n".join(filter(None, [result.text, *(json.dumps(call, ensure_ascii=False) for call in _calls(result))]))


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
            show = ReplyPrinter(sys.stdout)
            for event in stream.events():
                show(event)
        assert stream.result is not None
        show.end(stream.result)
        print("", *(_answer(other) for other in stream.result.sequences[1:]), sep="\n\n", flush=True)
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
            if result.reasoning:
                click.secho(f"{result.reasoning}\n", dim=True, err=True)
            print(*map(_answer, result.sequences), sep="\n\n", flush=True)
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


def note_repeats(prompts: Iterable[object], options: Mapping[str, Any]) -> None:
    """A seed gives a prompt the same text in any place, which surprises one who repeats it for several samples."""
    if "seed" in options:
        first = [repr(prompt) for prompt in islice(prompts, _PROMPTS_COMPARED)]
        if len(set(first)) < len(first):
            note("With --seed, equal prompts get equal texts. For different ones, leave it out.")


def note_limits(endings: Counter[Any], context_length: int) -> None:
    """Say which limits cut outputs short. `endings` counts the outputs by their finish reasons."""
    causes = {
        "length": "at the length limit. -n sets it, and -n -1 lifts it",
        "context": f"because the context of {context_length} tokens is full. --keep N goes on past that",
    }
    for reason, cause in causes.items():
        if endings[reason]:
            which = f" {endings[reason]:,} of {endings.total():,} outputs" if endings.total() > 1 else ""
            note(f"Stopped{which} {cause}.")


@dataclass
class Report:
    """Totals over a run. Only JSON keeps the results, since each turn of a chat has the ids of all earlier turns."""

    load_s: float
    as_json: bool
    prefill_s: float = 0.0
    decode_s: float = 0.0
    audio_s: float = 0.0
    prompt_tokens: int = 0
    new_tokens: int = 0
    sequences: int = 0
    finish_reasons: Counter[FinishReason] = field(default_factory=Counter)
    _timings: list[Timings | None] = field(default_factory=list)  # None for a recording that could not be read.
    _cut_short: list[FinishReason] = field(default_factory=list)
    _for_json: list[dict[str, object]] = field(default_factory=list)

    def add(self, batch: Sequence[Result] | InputError) -> None:
        """The results of one call, or why its recording has none. Their times overlap, and all count from its start."""
        if isinstance(batch, InputError):
            note(f"Error: {batch}")
            self._timings.append(None)
            self._for_json.append({"error": str(batch)})
            return
        prefill_s = max(result.timings.prefill_s for result in batch)
        self.prefill_s += prefill_s
        self.decode_s += max(result.timings.prefill_s + result.timings.decode_s for result in batch) - prefill_s
        for result in batch:
            self.audio_s += result.duration if isinstance(result, Transcript) else 0.0
            self.prompt_tokens += len(result.prompt_token_ids)
            self.new_tokens += sum(len(one.token_ids) for one in result.sequences)
            self.sequences += len(result.sequences)
            self.finish_reasons.update(one.finish_reason for one in result.sequences)
            self._timings.append(result.timings)
            self._cut_short += [one.finish_reason for one in result.sequences if one.cut_short]
        if self.as_json:
            self._for_json += map(result_fields, batch)

    def check_complete(self) -> None:
        """A script must not take half a JSON document for a whole one. Call this once all is printed."""
        if failed := self._timings.count(None):
            raise InputError(f"{failed} of {len(self._timings)} recordings could not be transcribed.")
        if self._cut_short:
            which = (
                f"{len(self._cut_short)} of {self.sequences} outputs did" if self.sequences > 1 else "The output did"
            )
            cause = _CUT_BY[self._cut_short[0]]
            raise Error(f"{which} not reach the end of the schema, regex or call, because of {cause}.")

    def document(self) -> dict[str, object]:
        """Times stay out of `results`, so that those of two runs can be compared."""
        totals = ("load_s", "prefill_s", "decode_s", "prompt_tokens", "new_tokens")
        return {
            "results": self._for_json,
            "timings": {name: getattr(self, name) for name in totals},
            "timings_by_prompt": [one and asdict(one) for one in self._timings],
        }

    def lines(self, queued: bool) -> list[str]:
        """If prompts were `queued`, some were read while others were continued, so the phases have no rates."""
        timings = [one for one in self._timings if one]
        reused = sum(one.reused_tokens for one in timings)
        # Each sequence's first new token comes out of its prefill.
        decoded = self.new_tokens - self.sequences
        phases = [("prefill", self.prompt_tokens - reused, self.prefill_s), ("decode", decoded, self.decode_s)]
        if queued:
            phases = [("generate", self.new_tokens, self.prefill_s + self.decode_s)]
        lines = [f"load: {self.load_s:.2f} s"]
        if audio_s := self.audio_s:
            seconds, phases = self.prefill_s + self.decode_s, phases[1:]
            lines.append(f"audio: {audio_s:.1f} s in {seconds:.2f} s, {audio_s / seconds:.1f} times real time")
        for phase, tokens, seconds in phases:
            if tokens > 0 and seconds > 0:
                lines.append(f"{phase}: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s")
        if reused:
            lines.append(f"cache: {reused} of {self.prompt_tokens} prompt tokens reused")
        if drafted := sum(one.drafted_tokens for one in timings):
            lines.append(f"draft: {sum(one.accepted_tokens for one in timings)} of {drafted} guesses accepted")
        return lines


def result_fields(result: Result) -> dict[str, object]:
    fields = _sequence_fields(result) | {"prompt_token_ids": result.prompt_token_ids}
    if result.prompt_logprobs is not None:
        fields["prompt_logprobs"] = result.prompt_logprobs
    if isinstance(result, Transcript):
        segments = [asdict(segment) for segment in result.segments]
        fields |= {"language": result.language, "duration": result.duration, "segments": segments}
    if len(result.sequences) > 1:
        fields["sequences"] = [_sequence_fields(one) for one in result.sequences]
    return fields


def _sequence_fields(result: Result) -> dict[str, object]:
    names = ("text", "reasoning", "token_ids", "finish_reason", "score", "logprobs")
    fields = {name: getattr(result, name) for name in names if getattr(result, name) is not None}
    fields |= {"tool_calls": _calls(result)} if result.tool_calls else {}
    return fields | ({"cut_short": True} if result.cut_short else {})
