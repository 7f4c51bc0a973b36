"""What ns-run reports about its results: why they ended, how long they took, and their JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from nspeed.cli.common import note
from nspeed.errors import Error, InputError
from nspeed.runtime.results import FinishReason, Result, Timings
from nspeed.runtime.whisper.transcript import Transcript

_CUT_BY = {
    "length": "the length limit. Raise -n, or lift it with -n -1",
    "context": "the end of the context. Raise -c, or shorten the prompt",
    "stop": "--stop or --stop_token_ids. Leave that out",
}


class Summary(NamedTuple):
    """A result without its ids. Each turn of a chat has those of all earlier turns, so they are too many to keep."""

    finish_reason: FinishReason
    timings: Timings
    prompt_tokens: int
    new_tokens: int
    sequences: int
    audio_s: float


def _summary(result: Result) -> Summary:
    counts = [len(one.token_ids) for one in result.sequences]
    seconds = result.duration if isinstance(result, Transcript) else 0.0
    return Summary(
        result.finish_reason, result.timings, len(result.prompt_token_ids), sum(counts), len(counts), seconds
    )


def note_full_context(results: Sequence[Result | Summary], context_length: int) -> None:
    if full := sum(result.finish_reason == "context" for result in results):
        which = f" {full} of {len(results)} outputs" if len(results) > 1 else ""
        note(f"Stopped{which} because the context of {context_length} tokens is full. --keep N goes on past that.")


@dataclass
class Report:
    load_s: float
    as_json: bool
    prefill_s: float = 0.0
    decode_s: float = 0.0
    embedded_tokens: int = 0  # Prompts that were given as embeddings have no ids to count.
    results: list[Summary] = field(default_factory=list)
    _failed: list[int] = field(default_factory=list)  # The places of the recordings that could not be read.
    _cut_short: list[FinishReason] = field(default_factory=list)
    _for_json: list[dict[str, object]] = field(default_factory=list)

    def add(self, batch: Sequence[Result] | InputError) -> None:
        """The results of one call, or why its recording has none. Their times overlap, and all count from its start."""
        if isinstance(batch, InputError):
            note(f"Error: {batch}")
            self._failed.append(len(self.results) + len(self._failed))
            self._for_json.append({"error": str(batch)})
            return
        prefill_s = max(result.timings.prefill_s for result in batch)
        self.prefill_s += prefill_s
        self.decode_s += max(result.timings.prefill_s + result.timings.decode_s for result in batch) - prefill_s
        self.results += map(_summary, batch)
        self._cut_short += [one.finish_reason for result in batch for one in result.sequences if one.cut_short]
        if self.as_json:
            self._for_json += map(_fields, batch)

    def check_complete(self) -> None:
        """A script must not take half a JSON document for a whole one. Call this once all is printed."""
        if failed := len(self._failed):
            raise InputError(f"{failed} of {failed + len(self.results)} recordings could not be transcribed.")
        if self._cut_short:
            total = sum(result.sequences for result in self.results)
            which = f"{len(self._cut_short)} of {total} outputs did" if total > 1 else "The output did"
            raise Error(f"{which} not reach the end of the schema or regex, because of {_CUT_BY[self._cut_short[0]]}.")

    @property
    def prompt_tokens(self) -> int:
        return self.embedded_tokens + sum(result.prompt_tokens for result in self.results)

    @property
    def new_tokens(self) -> int:
        return sum(result.new_tokens for result in self.results)

    def document(self) -> dict[str, object]:
        """Times stay out of `results`, so that those of two runs can be compared."""
        totals = ("load_s", "prefill_s", "decode_s", "prompt_tokens", "new_tokens")
        by_prompt: list[object] = [asdict(result.timings) for result in self.results]
        for place in self._failed:
            by_prompt.insert(place, None)
        return {
            "results": self._for_json,
            "timings": {name: getattr(self, name) for name in totals},
            "timings_by_prompt": by_prompt,
        }

    def lines(self, queued: bool) -> list[str]:
        """If prompts were `queued`, some were read while others were continued, so the phases have no rates."""
        timings = [result.timings for result in self.results]
        reused = sum(one.reused_tokens for one in timings)
        # Each sequence's first new token comes out of its prefill.
        decoded = self.new_tokens - sum(result.sequences for result in self.results)
        phases = [("prefill", self.prompt_tokens - reused, self.prefill_s), ("decode", decoded, self.decode_s)]
        if queued:
            phases = [("generate", self.new_tokens, self.prefill_s + self.decode_s)]
        lines = [f"load: {self.load_s:.2f} s"]
        if audio_s := sum(result.audio_s for result in self.results):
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


def _fields(result: Result) -> dict[str, object]:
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
    names = ("text", "token_ids", "finish_reason", "score", "logprobs")
    fields = {name: getattr(result, name) for name in names if getattr(result, name) is not None}
    return fields | ({"cut_short": True} if result.cut_short else {})
