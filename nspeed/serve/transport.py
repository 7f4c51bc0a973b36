"""Reads a request's body, sends its reply whole or as events, and cancels the work of a client that has hung up."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nspeed.serve.errors import ApiError, Document, api_error
from nspeed.serve.protocol import Body, Dialect, Reply, json_response
from nspeed.serve.service import Run, Service
from nspeed.serve.settings import MB

BODY_SECONDS = 60
KEEP_ALIVE_SECONDS = 5.0  # Clients and proxies give up on a silent stream, and a long prompt can take minutes.
CLIENT_LEFT = 499  # Nobody receives it, but the metrics count it.

# A parsed value takes about this many bytes, however short its JSON. So a body's size alone would be a weak limit.
_VALUE_BYTES = 64
_LEAST_VALUES = 10**6
# Without the last, nginx holds the events back.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def is_anthropic(scope: Scope) -> bool:
    """Anthropic's clients also name their version on the paths that both APIs have."""
    return bool(scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope))


def error_response(cause: BaseException, scope: Scope) -> Response:
    error = api_error(cause)
    document = error.for_anthropic() if is_anthropic(scope) else error.for_openai()
    return json_response(document, error.status, error.headers)


async def read_body(request: Request, service: Service, run: Run, most: int, is_json: bool = True) -> bytes:
    """A body that comes in chunks states no length, so the bytes are counted too."""

    def too_large(limit: str) -> ApiError:
        return ApiError(f"The body is larger than this server's limit of {limit}.", status=413, code="too_large")

    if int(request.headers.get("content-length", 0)) > most:
        raise too_large(f"{most} bytes")
    data, values, most_values = bytearray(), 0, max(_LEAST_VALUES, most // _VALUE_BYTES)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                new_values = sum(map(chunk.count, (b",", b"[", b"{"))) if is_json else 0
                if len(data) + len(chunk) > most:
                    raise too_large(f"{most} bytes")
                if (values := values + new_values) > most_values:
                    raise too_large(f"{most_values} commas and brackets")
                service.hold(run, len(chunk) + new_values * _VALUE_BYTES)
                data += chunk
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {BODY_SECONDS} seconds.", status=408) from None
    return bytes(data)


class ModelResponse(Response):
    """Answers a request that needs a model. Starlette would notice a hang-up only at a stream's next write."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind = service, kind
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        run, response = self._service.open(), None
        try:
            response = await self._until_hang_up(run, Request(scope, receive), send)
        except ClientDisconnect:
            response = Response(status_code=CLIENT_LEFT)
        except Exception as error:
            response = error_response(error, scope)
        finally:
            self._service.close_run(run)
        if response and not self._begun:
            await response(scope, receive, send)

    async def _until_hang_up(self, run: Run, request: Request, send: Send) -> Response | None:
        starting = asyncio.create_task(self._service.start(run, await self._parsed(run, request)))
        answering, watching = (
            asyncio.create_task(self._answer(run, starting, send)),
            asyncio.create_task(_hang_up(request)),
        )
        tasks = (starting, answering, watching)
        try:
            await asyncio.wait((answering, watching), return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
            return answering.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _parsed(self, run: Run, request: Request) -> Body:
        service, kind = self._service, self._kind
        data = await read_body(request, service, run, int(service.settings.max_body_mb * MB), kind.IS_JSON)
        return await service.parse(run, kind, data, request.headers.get("content-type", ""))

    async def _answer(self, run: Run, starting: asyncio.Task[Reply], send: Send) -> Response | None:
        if not run.stream:
            reply = await starting
            while any(job.result is None for job in reply.jobs):
                await run.wait()
            # With logprobs, a long reply takes a while to write out.
            return await asyncio.to_thread(reply.whole)
        # A refusal gets its status, unless the wait for a model is so long that the stream has to begin.
        await asyncio.wait([starting], timeout=KEEP_ALIVE_SECONDS)
        error = starting.exception() if starting.done() else None
        if error and not (isinstance(error, ApiError) and error.code in self._kind.DIALECT.streamed_errors):
            raise error
        self._begun = True
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _Stream(self._kind.DIALECT(), send).run(run, starting)
        return None


async def _hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class _Stream:
    def __init__(self, dialect: Dialect, send: Send) -> None:
        self._dialect, self._send = dialect, send
        self._loop = asyncio.get_running_loop()
        self._due = self._loop.time()  # When the next keep-alive is.

    async def run(self, run: Run, starting: asyncio.Task[Reply]) -> None:
        dialect = self._dialect
        try:
            while not starting.done():
                await self._write([], dialect.keep_alive)
                await asyncio.wait([starting], timeout=KEEP_ALIVE_SECONDS)
            reply, self._due = starting.result(), self._loop.time() + KEEP_ALIVE_SECONDS
            events = list(reply.events())
            while not reply.finished:
                if events:
                    await self._write(events)
                elif self._loop.time() >= self._due:
                    await self._write(reply.waiting(), dialect.keep_alive)
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._due):
                        await run.wait()
                events = list(reply.events())
        except Exception as cause:
            events = dialect.error_events(api_error(cause))
        await self._write(events, dialect.ending, is_last=True)

    async def _write(self, events: Iterable[Document], after: bytes = b"", is_last: bool = False) -> None:
        data = b"".join(map(self._dialect.frame, events)) + after
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._due = self._loop.time() + KEEP_ALIVE_SECONDS
