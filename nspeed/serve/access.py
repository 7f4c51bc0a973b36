"""Who may use the server: the API key, and the web pages (CORS) and host names that may reach it.

A browser lets any page send requests to this machine, but names the page in `Origin`. A page can also point its own
name at this machine (DNS rebinding). Then its origin looks like ours, and only `Host` gives it away.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Mapping

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nspeed.errors import OptionError
from nspeed.serve.errors import ApiError
from nspeed.serve.service import Service
from nspeed.serve.settings import ServerSettings
from nspeed.serve.transport import error_response

_ANY = "*"
_NAME = r"(?P<name>[a-z0-9_.-]+|\[[0-9a-f:.]+\])"
_HOST = re.compile(rf"{_NAME}(:(?P<port>[0-9]{{1,5}}))?")
_ORIGIN = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_HOST.pattern}/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


class AccessMiddleware:
    """Checks who is asking before a route is chosen or a body is read, and counts the responses."""

    def __init__(self, app: ASGIApp, service: Service, paths: Collection[str], public: Collection[str]) -> None:
        """The `public` paths need no key. They must give nothing away."""
        self._app, self._requests, key = app, service.metrics.requests, service.settings.api_key
        # Digests have one length, so the time that a comparison takes does not tell the key's either.
        self._digest = None if key is None else hashlib.sha256(key.encode()).digest()
        self._settings, self._paths, self._public = service.settings, paths, public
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
                path = scope["path"] if scope["path"] in self._paths else "other"
                self._requests.labels(path, message["status"]).inc()
            await send(message)

        error = refusal(Headers(scope=scope), self._settings)
        await (error_response(error, scope) if error else self._with_cors)(scope, receive, counting)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._public or self._admits(dict(scope["headers"])):
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            await error_response(ApiError(message, status=401, code="invalid_api_key"), scope)(scope, receive, send)

    def _admits(self, headers: Mapping[bytes, bytes]) -> bool:
        """Either header will do, since a client may fill the other with a stand-in."""
        if self._digest is None:
            return True
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return any(hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest) for key in keys)


def checked_origin(url: str) -> str:
    """The origin as a browser spells it."""
    if url in (_ANY, "null"):
        return url
    if not (found := _ORIGIN.fullmatch(url.lower())):
        raise OptionError(
            f"--allow_origin cannot be {url!r}. Give a scheme, an ASCII host and any port, but no path: "
            "http://localhost:3000, say."
        )
    port = "" if found["port"] in (None, _DEFAULT_PORTS.get(found["scheme"])) else f":{found['port']}"
    return f"{found['scheme']}://{found['name']}{port}"


def checked_host(name: str) -> str:
    """The name as it stands in a `Host` header, before the port."""
    spelled = f"[{name.lower()}]" if ":" in name and _address(name) else name.lower()
    if name != _ANY and not re.fullmatch(_NAME, spelled):
        raise OptionError(f"--allow_host cannot be {name!r}. Give an ASCII name or an address, with no scheme or port.")
    return spelled


def refusal(headers: Headers, settings: ServerSettings) -> ApiError | None:
    """A client that sends neither header is no browser. Starlette's host check would not say how to allow a host."""
    host = headers.get("host", "").lower()
    if host and not _is_own_host(host, settings):
        message = (
            f"This server does not answer to the host {host!r:.100}. Start it with --allow_host NAME to allow one."
        )
        return ApiError(message, status=403, code="host_not_allowed")
    for origin in headers.getlist("origin"):
        if origin != f"http://{host}" and {origin, _ANY}.isdisjoint(settings.allow_origin):
            message = (
                f"Pages from {origin!r:.100} may not use this server. Start it with --allow_origin URL to allow one."
            )
            return ApiError(message, status=403, code="origin_not_allowed")
    return None


def _is_own_host(host: str, settings: ServerSettings) -> bool:
    # A server on a network has names that it cannot know, unless it is told them.
    if _ANY in settings.allow_host or not (settings.on_loopback or settings.allow_host):
        return True
    if not (found := _HOST.fullmatch(host)):
        return False
    if found["name"] in ("localhost", settings.host.lower(), *settings.allow_host):
        return True
    address = _address(found["name"].strip("[]"))
    return address is not None and (address.is_loopback or not settings.on_loopback)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
