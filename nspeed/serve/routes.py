"""The server's HTTP routes. One that needs a model is a `Body` in apis/, and a line of `_MODEL_ROUTES`."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from nspeed.serve.access import AccessMiddleware
from nspeed.serve.apis.completions import ChatBody, CompletionBody
from nspeed.serve.apis.messages import CountBody, MessagesBody
from nspeed.serve.apis.responses import ResponsesBody
from nspeed.serve.apis.retrieval import EmbeddingBody, RerankBody
from nspeed.serve.apis.transcriptions import TranscriptionBody
from nspeed.serve.errors import ApiError, Document
from nspeed.serve.models import Slot
from nspeed.serve.page.routes import PAGE_FILES, add_page
from nspeed.serve.protocol import Body, json_response
from nspeed.serve.service import Service
from nspeed.serve.transport import ModelResponse, error_response, is_anthropic

_MODEL_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
    "/v1/audio/transcriptions": TranscriptionBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/rerank": RerankBody,
}


def create_app(service: Service) -> ASGIApp:
    # The pages that FastAPI would add load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    started = datetime.now(UTC).replace(microsecond=0)

    def endpoint(kind: type[Body]) -> Callable[[], Awaitable[Response]]:
        async def answer() -> Response:
            return ModelResponse(service, kind)

        return answer

    for path, kind in _MODEL_ROUTES.items():
        app.post(path)(endpoint(kind))

    def card(slot: Slot, request: Request) -> Document:
        name = slot.entry.name
        if is_anthropic(request.scope):
            fields = {"type": "model", "display_name": name, "created_at": started.isoformat(), "lifecycle": "active"}
            return {"id": name, **fields, "max_input_tokens": slot.most_tokens}
        return {
            "id": name,
            "object": "model",
            "created": int(started.timestamp()),
            "owned_by": "nspeed",
            "max_model_len": slot.most_tokens,
            "task": slot.task,
            "loaded": slot.loaded is not None,
        }

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        cards = [card(slot, request) for slot in service.models.slots.values()]
        paging = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response((paging if is_anthropic(request.scope) else {"object": "list"}) | {"data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return json_response(card(service.models.find(name), request))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_page(app, service)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, cause: HTTPException) -> Response:
        asked, listed = (
            f"{request.method} {request.scope['path']}",
            [*_MODEL_ROUTES, "/v1/models", "/health", "/metrics"],
        )
        error = ApiError(
            f"This server has no {asked!r:.100}. Its paths are {', '.join(listed)}.", status=cause.status_code
        )
        error.headers |= cause.headers or {}
        return error_response(error, request.scope)

    paths = [route.path for route in app.routes if isinstance(route, APIRoute) and not route.param_convertors]
    return AccessMiddleware(app, service, paths, public=("/health", *PAGE_FILES))
