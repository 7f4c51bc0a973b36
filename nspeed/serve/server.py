"""The listening socket, and uvicorn with a shutdown that ends every reply properly."""

import asyncio
import errno
import socket
import time
from types import FrameType

import uvicorn

from nspeed.errors import Error
from nspeed.serve.routes import create_app
from nspeed.serve.service import Service
from nspeed.utils.platform.processes import allow_rebinding

_DRAIN_S = 2.0  # For clients to read their 503, before their connections are cut.
# Longer than clients keep an idle connection, or they would now and then send on one that is being closed.
_KEEP_ALIVE_S = 75


def listen(host: str, port: int) -> socket.socket:
    """Call this before the model is loaded, so that a port in use is known at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's delay off only for a socket that was made with its protocol named.
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise Error(f"Cannot listen on {host!r}: {error}. Give --host an address of this machine.") from None
    try:
        allow_rebinding(listener)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise Error(f"Port {port} on {host} is in use. Stop what holds it, or give another --port.") from None
        raise Error(f"Cannot listen on {host}, port {port}: {error.strerror}. Give another --host or --port.") from None
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """On a signal, it takes no new request and gives those under way some time. A second signal ends them at once."""

    def __init__(self, service: Service) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(service),
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
            )
        )
        self._service = service
        self._hurried = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._hurried = True
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_replies())
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()

    async def _end_replies(self) -> None:
        deadline = time.monotonic() + self._service.settings.shutdown_seconds
        while time.monotonic() < deadline and not self._hurried:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._service.end_replies)
        await asyncio.sleep(_DRAIN_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
