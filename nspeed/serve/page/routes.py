"""The routes of the chat page. Its files need no key, since they hold nothing of the server's."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from nspeed.serve.page.markdown import markdown_tree
from nspeed.serve.protocol import json_response
from nspeed.serve.service import Service
from nspeed.serve.transport import CLIENT_LEFT, read_body

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/chat.css": ("chat.css", "text/css"),
    "/page/chat.js": ("chat.js", "text/javascript"),
}
_MOST_MARKDOWN_BYTES = 200_000  # The page shows a longer reply as plain text.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A browser would look up the host of each link that a model writes.
}


def add_page(app: FastAPI, service: Service) -> None:
    def endpoint(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
        data = files("nspeed.serve.page").joinpath(name).read_bytes()

        async def file() -> Response:
            return Response(data, headers=_HEADERS, media_type=media_type)

        return file

    for path, (name, media_type) in PAGE_FILES.items():
        app.api_route(path, methods=["GET", "HEAD"])(endpoint(name, media_type))

    @app.post("/page/markdown")
    async def markdown(request: Request) -> Response:
        run = service.open()
        try:
            data = await read_body(request, service, run, _MOST_MARKDOWN_BYTES, is_json=False)
            # It takes no place in the queue, where the reply itself may hold the last one.
            nodes = await service.in_thread(markdown_tree, data.decode(errors="replace"))
            return json_response({"nodes": nodes})
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        finally:
            service.close_run(run)
