"""Reads a request's body, sends JSON and server-sent events, and cancels the work of a client that has hung up."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nspeed.serve.protocol import ApiError, api_error
from nspeed.serve.service import Run

BODY_SECONDS = 60
CLIENT_LEFT = 499  # Nobody receives it, but the metrics count it.

# Without the last, nginx holds the events back.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def read_body(request: Request, most: int) -> bytes:
    """A body that comes in chunks states no length, so the bytes are counted too."""
    too_large = ApiError(f"The body is larger than this server's limit of {most} bytes.", status=413, code="too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > most:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {BODY_SECONDS} seconds.", status=408) from None
    return bytes(data)


def _encoded(document: Mapping[str, Any]) -> bytes:
    """In ASCII, since some clients also split events at Unicode's line separators."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def json_response(document: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encoded(document), status, headers, "application/json")


def error_response(cause: BaseException) -> Response:
    error = api_error(cause)
    return json_response(error.document(), error.status, error.headers)


class RunResponse(Response):
    """Starlette notices a hang-up only while it streams, and may do so only at the next write."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._run.body.stream:
                await self._stream(send)
            else:
                response = await self._whole()
                await response(scope, receive, send)
        finally:
            self._run.cancel()
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._run.cancel()

    async def _whole(self) -> Response:
        run = self._run
        try:
            while not run.has_all_results:
                await run.wait()
                if run.cancelled:
                    return Response(status_code=CLIENT_LEFT)
            # With logprobs, a long reply takes a while to write out.
            if getattr(run.body, "logprobs", None):
                return await asyncio.to_thread(lambda: json_response(run.reply.whole()))
            return json_response(run.reply.whole())
        except Exception as error:
            return error_response(error)

    async def _stream(self, send: Send) -> None:
        run, ended = self._run, False
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not ended:
            try:
                await run.wait()
                events = [_encoded(chunk) for chunk in run.reply.chunks()]
                ended = run.reply.finished or run.cancelled
            except Exception as error:
                events, ended = [_encoded(api_error(error).document())], True
            if data := b"".join(b"data: %b\n\n" % event for event in events + [b"[DONE]"] * ended):
                await send({"type": "http.response.body", "body": data, "more_body": not ended})
