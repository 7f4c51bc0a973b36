"""The routes, behind the checks of Host and Origin, the API key, and the limit on a body's size."""

import asyncio
import hashlib
import hmac
import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nspeed.serve.access import refusal
from nspeed.serve.errors import ApiError
from nspeed.serve.protocol import ChatBody, CompletionBody
from nspeed.serve.service import Service
from nspeed.serve.settings import MB
from nspeed.serve.transport import CLIENT_LEFT, RunResponse, error_response, json_response

BODY_SECONDS = 60
_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/health", "/metrics")


def create_app(service: Service) -> ASGIApp:
    # The pages that FastAPI would add load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {
        "id": service.settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "nspeed",
        "max_model_len": service.most_tokens,
    }

    async def complete(request: Request, kind: type[ChatBody] | type[CompletionBody]) -> Response:
        try:
            data = await _read_body(request, int(service.settings.max_body_mb * MB))
            return RunResponse(await service.start(kind, data))
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        except Exception as error:
            return error_response(error)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete(request, ChatBody)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, cause: HTTPException) -> Response:
        asked = f"{request.method} {request.scope['path']}"
        error = ApiError(
            f"This server has no {asked!r:.100}. Its paths are {', '.join(_PATHS)}.", status=cause.status_code
        )
        error.headers |= cause.headers or {}
        return error_response(error)

    return _Gate(app, service)


async def _read_body(request: Request, most: int) -> bytes:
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


class _Gate:
    """Checks who is asking before a route is chosen or a body is read, and counts the responses."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._requests, key = app, service.metrics.requests, service.settings.api_key
        # Digests have one length, so the time that a comparison takes does not tell the key's either.
        self._digest = None if key is None else hashlib.sha256(key.encode()).digest()
        self._settings = service.settings
        # Outside the key's check: a preflight has no key, and an allowed page must be able to read a 401.
        self._with_cors = CORSMiddleware(
            self._with_key,
            allow_origins=service.settings.allow_origin,
            allow_methods=("GET", "HEAD", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After", "WWW-Authenticate"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._requests.labels(scope["path"] if scope["path"] in _PATHS else "other", message["status"]).inc()
            await send(message)

        error = refusal(Headers(scope=scope), self._settings)
        await (error_response(error) if error else self._with_cors)(scope, receive, counting)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" or self._admits(dict(scope["headers"]).get(b"authorization", b"")):
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            await error_response(ApiError(message, status=401, code="invalid_api_key"))(scope, receive, send)

    def _admits(self, authorization: bytes) -> bool:
        if self._digest is None:
            return True
        scheme, _, key = authorization.partition(b" ")
        return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest) and scheme.lower() == b"bearer"
