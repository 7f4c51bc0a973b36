"""The server's HTTP routes. Add one in `create_app`, and the body of its request in protocol.py."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from nspeed.serve.access import AccessMiddleware
from nspeed.serve.protocol import ApiError, ChatBody, CompletionBody
from nspeed.serve.service import Service
from nspeed.serve.settings import MB
from nspeed.serve.transport import CLIENT_LEFT, RunResponse, error_response, json_response, read_body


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
            data = await read_body(request, int(service.settings.max_body_mb * MB))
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
            f"This server has no {asked!r:.100}. Its paths are {', '.join(paths)}.", status=cause.status_code
        )
        error.headers |= cause.headers or {}
        return error_response(error)

    paths = [route.path for route in app.routes if isinstance(route, APIRoute) and not route.param_convertors]
    return AccessMiddleware(app, service, paths)
