"""What a route gives the server: a `Body` that starts jobs, a `Reply` that reads them, and a `Dialect` of events."""

import json
import math
import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import PrivateAttr
from starlette.responses import Response

from nspeed.runtime.scheduler_thread import ThreadJob
from nspeed.serve.errors import ApiError, Document
from nspeed.serve.fields import Fields, json_object, validated
from nspeed.serve.preprocess import Preprocessor


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _encoded(document: Mapping[str, Any]) -> bytes:
    """In ASCII, since some clients also split events at Unicode's line separators."""
    dump = partial(json.dumps, separators=(",", ":"), allow_nan=False)
    try:
        return dump(document).encode()
    except ValueError:  # A number such as 1e999 is echoed, and JSON has no infinity.
        largest = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}
        return dump(json.loads(json.dumps(document), parse_constant=lambda name: largest.get(name, math.nan))).encode()


def json_response(document: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encoded(document), status, headers, "application/json")


class Reply(ABC):
    """It keeps little of the body, which may be large and would wait in the queue."""

    jobs: Sequence[ThreadJob] = ()
    audio_seconds = 0.0  # Of a recording, whose features wait in a temporary file.
    finished = False  # Whether `events` has given the last one.

    @abstractmethod
    def whole(self) -> Response:
        """Once every job has its result."""

    def events(self) -> Iterable[Document]:
        """What is new since the last call. The first call comes before the prompt is read."""
        raise NotImplementedError

    def waiting(self) -> list[Document]:
        """What to repeat while there is no news, beside the dialect's keep-alive."""
        return []


class Dialect:
    """The server-sent events of one stream. These are OpenAI's, for completions."""

    keep_alive = b": keep-alive\n\n"
    ending = b"data: [DONE]\n\n"
    streamed_errors: tuple[str, ...] = ()  # The codes of refusals that are events of a stream, and have no status.

    def frame(self, event: Document) -> bytes:
        return b"data: %b\n\n" % _encoded(event)

    def error_events(self, error: ApiError) -> list[Document]:
        return [error.for_openai()]


class NamedEvents(Dialect):
    """Each event is named for its type, and the last one ends the stream."""

    ending = b""

    def frame(self, event: Document) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event))


class Body(Fields):
    """The body of a request that needs a model."""

    DIALECT: ClassVar[type[Dialect]] = Dialect
    IS_JSON: ClassVar[bool] = True

    model: str | None = None
    stream: bool = False
    _ignored: set[str] = PrivateAttr(default_factory=set)
    _abandoned: bool = PrivateAttr(False)

    @classmethod
    def parse(cls, data: bytes, content_type: str) -> Self:
        ignored: set[str] = set()
        body = validated(cls, cls.document(data, content_type), ignored)
        body._ignored = ignored
        return body

    @classmethod
    def document(cls, data: bytes, content_type: str) -> Document:
        return json_object(data)

    @property
    def ignored(self) -> set[str]:
        """The names of what has no effect. `start` may add more."""
        return self._ignored

    @property
    def sequences(self) -> int:
        return 1

    @property
    def has_media(self) -> bool:
        """Whether `start` decodes images or sound."""
        return False

    def abandon(self) -> None:
        """Nobody waits for `start` any longer, so it may give up."""
        self._abandoned = True

    @abstractmethod
    def start(self, preprocessor: Preprocessor, model_name: str) -> Reply:
        """Check the body against the model and make its jobs. This runs in one of several threads."""
