"""OpenAI's transcriptions of audio."""

import logging
import statistics
import time
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from python_multipart import create_form_parser
from python_multipart.multipart import Field as FormField
from python_multipart.multipart import File as FormFile
from starlette.responses import PlainTextResponse, Response

from nspeed.runtime.scheduler_thread import ThreadJob
from nspeed.runtime.whisper.transcript import Transcript
from nspeed.runtime.whisper.transcription import Transcriber, Transcription
from nspeed.serve.errors import ApiError, Document
from nspeed.serve.fields import unsupported
from nspeed.serve.preprocess import Preprocessor
from nspeed.serve.protocol import Body, Dialect, Reply, json_response

_MOST_PARTS = 200
# Silence compresses to next to nothing, so a file's size limits neither its length nor the work of decoding it.
_MOST_HOURS = 4
_MOST_CPU_SECONDS = 120
_TIMED_FORMATS = ("verbose_json", "srt", "vtt")

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # It would log parts of a malformed form.


class _Events(Dialect):
    ending = b""


class TranscriptionBody(Body):
    model_config = ConfigDict(strict=False)  # A form holds only text.

    DIALECT = _Events
    IS_JSON = False
    REFUSED = {
        **dict.fromkeys(("known_speaker_names", "known_speaker_references"), "no model here tells speakers apart"),
        **dict.fromkeys(("task", "translate"), "this route writes the language that is spoken"),
    }
    USUAL = {"task": "transcribe", "translate": "false"}

    file: bytes
    language: str | None = None
    prompt: Annotated[str, Field(max_length=10**4)] | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    seed: int | None = Field(None, ge=0)
    timestamp_granularities: list[str] = []
    include: list[str] = []

    @classmethod
    def document(cls, data: bytes, content_type: str) -> Document:
        form: Document = {}
        lists: dict[str, list[str]] = {}
        count = 0

        def add(part: FormField | FormFile) -> None:
            nonlocal count
            if (count := count + 1) > _MOST_PARTS:
                raise ValueError(f"it has more than {_MOST_PARTS} parts")
            name = (part.field_name or b"").decode()
            if isinstance(part, FormFile):
                part.file_object.seek(0)
                form[name] = part.file_object.read()
            elif name.endswith("[]"):
                lists.setdefault(name.removesuffix("[]"), []).append((part.value or b"").decode())
            else:
                # Only an upload is a file: text in its place could only be a path or an address.
                form[name] = None if name == "file" else (part.value or b"").decode() or None

        if not content_type.lower().startswith("multipart/form-data"):
            raise ApiError("The body must be multipart/form-data, with the recording as its file.")
        try:
            headers = {"Content-Type": content_type.encode("latin-1")}
            parser = create_form_parser(headers, add, add, {"MAX_MEMORY_FILE_SIZE": len(data)})
            parser.write(data)
            parser.finalize()
        except ValueError as error:
            raise ApiError(f"The body is not a valid form: {str(error)[:200]}.") from None
        return form | lists

    @property
    def has_media(self) -> bool:
        return True

    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        speech = preprocessor.model.speech
        if not isinstance(speech, Transcriber):
            raise ApiError(f"The model {model_name!r} cannot transcribe. Serve one such as Whisper.", "model")
        if set(self.timestamp_granularities) - {"segment"}:
            raise unsupported("timestamp_granularities", "only segments are timed")
        if self.include:
            raise unsupported("include", "verbose_json has the mean log-probability of each segment")
        if self.stream and self.response_format in _TIMED_FORMATS:
            raise unsupported("stream", "only the formats json and text stream")
        options: dict[str, Any] = {"audio": self.file, "language": self.language}
        if self.response_format in _TIMED_FORMATS:
            options |= {"return_timestamps": True, "logprobs": self.response_format == "verbose_json"}
        if self.temperature:
            options |= {"do_sample": True, "temperature": self.temperature, "seed": self.seed}
        check = partial(self._check, time.thread_time() + _MOST_CPU_SECONDS)
        return _Reply(speech.transcription(self.prompt, options, check), self.response_format, self.temperature)

    def _check(self, deadline: float, seconds: float) -> None:
        if seconds > _MOST_HOURS * 3600:
            raise ApiError(f"The recording in file lasts more than {_MOST_HOURS} hours. Cut it into parts.", "file")
        if self._abandoned or time.thread_time() > deadline:
            raise ApiError("The recording in file takes too long to decode. Save it as mono, at 16 kHz.", "file")


class _Reply(Reply):
    def __init__(self, transcription: Transcription, response_format: str, temperature: float) -> None:
        self.jobs, self._output = [ThreadJob(transcription.job())], transcription.output
        self._format, self._temperature = response_format, temperature
        self._sent, self.audio_seconds = 0, transcription.seconds

    def whole(self) -> Response:
        transcript = self.jobs[0].result
        assert isinstance(transcript, Transcript)
        if self._format in ("srt", "vtt", "text"):
            texts = {"srt": transcript.srt(), "vtt": transcript.vtt(), "text": f"{transcript.text}\n"}
            return PlainTextResponse(texts[self._format], headers={"X-Content-Type-Options": "nosniff"})
        document: Document = {"text": transcript.text, "usage": {"type": "duration", "seconds": transcript.duration}}
        if self._format == "verbose_json":
            document |= {"language": transcript.language or "", "duration": transcript.duration}
            document["segments"] = list(self._segments(transcript))
        return json_response(document)

    def _segments(self, transcript: Transcript) -> Iterator[Document]:
        for index, (segment, found) in enumerate(zip(transcript, self._output.evidence, strict=True)):
            data = segment.text.encode()
            yield {
                "id": index,
                "seek": found.first_frame,
                "start": segment.start,
                "end": segment.end,
                "text": segment.text,
                "tokens": segment.token_ids,
                "temperature": self._temperature,
                "avg_logprob": statistics.fmean(found.logprobs),
                "compression_ratio": len(data) / len(zlib.compress(data)),
                "no_speech_prob": found.no_speech,
            }

    def events(self) -> Iterator[Document]:
        result = self.jobs[0].result
        pieces = self._output.pieces[self._sent :]
        self._sent += len(pieces)
        if pieces:
            yield {"type": "transcript.text.delta", "delta": "".join(pieces)}
        if result is not None:
            self.finished = True
            yield {"type": "transcript.text.done", "text": result.text}
