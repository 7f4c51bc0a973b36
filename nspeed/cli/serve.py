"""ns-serve."""

import ipaddress
import math
import os
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from click import option

from nspeed.api.load import load
from nspeed.cli.common import note, progress_bar
from nspeed.cli.flags import declared_flags, model_option, with_flags
from nspeed.cli.loading import ParallelCommand, load_flag, load_flags, take_load_options
from nspeed.paths import is_checkpoint
from nspeed.serve.settings import MB, ServerSettings
from nspeed.utils.extras import require
from nspeed.utils.validation import Number, WholeNumber, declarations

KEY_VARIABLE = "NSPEED_API_KEY"
# A step with a chunk in it is a pause in every stream, and larger chunks read a prompt only a little faster.
_PROMPT_CHUNK = 128


def _finite(ctx: click.Context, flag: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value * MB):
        raise click.BadParameter("It must be a finite number.")
    return value


def _range(name: str, bounds: Number) -> dict[str, Any]:
    """click checks these, and shows their bounds in the help. A size in MB cannot be 0."""
    kind: Any = click.IntRange if isinstance(bounds, WholeNumber) else click.FloatRange
    return {"type": kind(bounds.least, bounds.most, min_open=name.endswith("_mb")), "callback": _finite, "metavar": "N"}


_checks = {name: one.check for name, one in declarations(ServerSettings).items()}
_settings = declared_flags(
    ServerSettings,
    host={"default": ServerSettings.host},
    **{name: _range(name, check) for name, check in _checks.items() if isinstance(check, Number)},
)


@click.command("serve", cls=ParallelCommand)
@model_option(required=True, help="A GGUF file, a hub id or a checkpoint folder.")
@_settings.pop("host")
@option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="The port; 0 is any free one.")
@option("--api_key", metavar="KEY", help=f"Demand this key of clients.  [default: ${KEY_VARIABLE}, or none]")
@_settings.pop("allow_origin")
@_settings.pop("allow_host")
@load_flag(
    "allow_special_tokens", help="Let the text of messages spell special tokens. Only for clients that you trust."
)
@option("--served_model_name", metavar="NAME", help="The model's name in the API. Other names are then refused.")
@with_flags(*_settings.values())
@load_flag("context_length")
@load_flag("prompt_chunk", default=_PROMPT_CHUNK, show_default=True, metavar=None)
@load_flags("threads", "pin_threads", "numa", "memory_dtype", "tokenizer")
def command(model: str, host: str, port: int, api_key: str | None, served_model_name: str | None, **flags: Any) -> None:
    """Serve a model over HTTP, with OpenAI's API for text: completions, chat, tool calls and JSON output."""
    key = _checked_key(api_key)
    if not host or served_model_name == "":
        raise click.UsageError("--host and --served_model_name cannot be empty.")
    loading = take_load_options(flags)
    flags = {name: value for name, value in flags.items() if value is not None}
    require("serve", "fastapi", "uvicorn", "llguidance", "prometheus_client")
    from nspeed.serve.access import checked_host, checked_origin
    from nspeed.serve.server import Server, listen, url
    from nspeed.serve.service import Service

    # A file's name need not be valid Unicode, which JSON and Prometheus both demand.
    name = (served_model_name or _default_name(model)).encode(errors="replace").decode()
    flags["allow_origin"] = tuple(map(checked_origin, flags["allow_origin"]))
    flags["allow_host"] = tuple(map(checked_host, flags["allow_host"]))
    with listen(host, port) as listener:
        on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        settings = ServerSettings(name, served_model_name is None, key, host=host, on_loopback=on_loopback, **flags)
        if key is None and not on_loopback:
            note(f"Warning: Anyone who can reach {host} can use the model. Set --api_key or {KEY_VARIABLE}.")
        with progress_bar("Preparing the model") as progress:
            loaded = load(model, progress=progress, **loading)
        with loaded, closing(Service(loaded, settings)) as service:
            if service.most_tokens < loaded.context_length:
                note(f"--cache_mb holds {service.most_tokens} tokens, which is less than the model's context.")
            server = Server(service)
            note(f"Serving {name} at {url(listener)}/v1")
            server.run([listener])


def _checked_key(given: str | None) -> str | None:
    """An empty key is most likely a variable that was not set, and must not turn the check off."""
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        source = KEY_VARIABLE if given is None else "--api_key"
        raise click.UsageError(f"{source} must be printable ASCII, not empty, and with no space at either end.")
    return key


def _default_name(model: str) -> str:
    """Clients are not told where the file is."""
    path = Path(model)
    if not is_checkpoint(model):
        return path.stem
    return path.resolve().name if path.is_dir() else model
