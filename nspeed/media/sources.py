"""The bytes of a file that is named by a path or a URL, within limits of size and time."""

import base64
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote_to_bytes

from nspeed.errors import InputError

MAX_BYTES = 200 * 10**6
SILENCE_S = 15.0  # How long a server may send nothing.
DOWNLOAD_S = 120.0
_BLOCK_BYTES = 1 << 20


def is_data_url(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def is_web_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def name_of(source: object, otherwise: str) -> str:
    """What a message calls the source. A URL loses its query and its password, which may be secret."""
    if not isinstance(source, str | os.PathLike) or is_data_url(source):
        return otherwise
    name = os.fsdecode(source)
    if is_web_url(name):
        scheme, _, rest = name.partition("?")[0].partition("://")
        host, slash, path = rest.partition("/")
        name = f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
    return name[:300] if name.isprintable() and name else ascii(name[:300])


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_bytes(source: Any, name: str) -> bytes:
    """`source` is a path, an http, https or data URL, bytes, or a file that is open."""
    with reading(name):
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        elif is_data_url(source):
            data = _decoded(source, name)
        elif is_web_url(source):
            data = _download(source, name)
        elif isinstance(source, str | os.PathLike):
            if isinstance(source, str) and "://" in source and not Path(source).exists():
                raise InputError(f"{name} cannot be fetched. Give a path, or a URL that starts with http or https.")
            with Path(source).open("rb") as file:
                _check_size(os.fstat(file.fileno()).st_size, name)
                data = _read(file, name)
        else:
            data = _read(source, name)
    _check_size(len(data), name)
    if not data:
        raise InputError(f"{name} is empty.")
    return data


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} is too large: the limit is {MAX_BYTES / 1e6:g} MB. Save a smaller copy.")


def _read(file: IO[bytes], name: str, deadline: float | None = None) -> bytes:
    read = getattr(file, "read1", file.read)  # It returns what has come, so a trickle cannot outlast the deadline.
    data = bytearray()
    while block := read(_BLOCK_BYTES):
        if isinstance(block, str):
            raise InputError(f"{name} is open as text. Open it with the mode 'rb'.")
        data += block
        _check_size(len(data), name)
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError
    return bytes(data)


def _decoded(url: str, name: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    try:
        return base64.b64decode(data + b"==") if header.lower().endswith(";base64") else data
    except ValueError:
        raise InputError(f"{name} is a data URL whose base64 is damaged.") from None


def _download(url: str, name: str) -> bytes:
    from http.client import HTTPException
    from urllib import request
    from urllib.error import HTTPError
    from urllib.parse import quote

    # Without the other usual handlers, a redirect cannot lead to FTP or to a file.
    opener = request.OpenerDirector()
    for kind in ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPDefaultError", "HTTPRedirect"):
        opener.add_handler(getattr(request, f"{kind}Handler")())
    opener.add_handler(request.HTTPErrorProcessor())
    deadline = time.monotonic() + DOWNLOAD_S
    try:
        asked = request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "nspeed"})
        with opener.open(asked, timeout=SILENCE_S) as response:
            _check_size(response.length or 0, name)
            return _read(response, name, deadline)
    except HTTPError as error:
        error.close()
        problem = f"the server answered with status {error.code}"
    except InputError:
        raise
    except (HTTPException, ValueError):
        problem = "the address or the server's answer is not valid"
    except OSError as error:
        cause = getattr(error, "reason", None) or error
        problem = "it took too long" if isinstance(cause, TimeoutError) else str(getattr(cause, "strerror", cause))
    raise InputError(f"{name} cannot be fetched: {problem}. Check the address, or download the file first.")
