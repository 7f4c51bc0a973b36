"""The settings of a server, with the defaults of ns-serve."""

from dataclasses import dataclass, field

MB = 10**6


@dataclass(frozen=True)
class ServerSettings:
    name: str
    any_name: bool = True  # Whether a request for another model gets this one.
    api_key: str | None = field(default=None, repr=False)
    batch_size: int = 16
    max_queue: int = 128  # Sequences beyond the batch.
    max_body_mb: float = 2.0
    cache_mb: float = 4000.0
    shutdown_seconds: float = 10.0
    host: str = "127.0.0.1"  # The name or address that it was told to listen on.
    on_loopback: bool = True
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
