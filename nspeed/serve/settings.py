"""The settings of a server. Those with help are flags of ns-serve."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nspeed.utils.validation import Number, WholeNumber, option

MB = 10**6


@dataclass(frozen=True)
class ServerSettings:
    any_name: bool = True  # Whether a request for another model gets the only one.
    # Options of `generate`, for the chats that do not set them.
    chat_defaults: Mapping[str, Any] = field(default_factory=dict)
    draft: Any = "auto"  # As in `generate`, for every request.
    api_key: str | None = field(default=None, repr=False)
    host: str = option("127.0.0.1", help="The address to listen on.  [default: {default}]")
    on_loopback: bool = True
    allow_origin: tuple[str, ...] = option((), help="Let web pages from this origin in. Repeatable.", metavar="URL")
    allow_host: tuple[str, ...] = option((), help="Answer to this host name too. Repeatable.", metavar="NAME")
    batch_size: int = option(16, WholeNumber(1, 1024), "Sequences that run at a time.  [default: {default}]")
    max_queue: int = option(128, WholeNumber(0, 10**6), "Sequences that may wait beyond those.  [default: {default}]")
    # Room for 25 MB of audio, or for a phone's photo in base64 and the chat around it.
    max_body_mb: float = option(40, Number(0), "The largest request body.  [default: {default}]")
    cache_mb: float = option(
        4000, Number(0), "The most memory for a model's KV cache, kept prefixes included.  [default: {default}]"
    )
    shutdown_seconds: float = option(
        10, Number(0), "How long replies may go on after Ctrl-C or SIGTERM.  [default: {default}]"
    )
