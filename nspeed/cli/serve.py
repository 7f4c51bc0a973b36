"""ns-serve."""

import ipaddress
import math
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from click import option

from nspeed.api.load import load
from nspeed.cli.common import note, progress_bar
from nspeed.cli.ranks import ParallelCommand
from nspeed.paths import is_checkpoint
from nspeed.runtime.engine import CACHE_TYPES, NUMA_MODES
from nspeed.serve.settings import ServerSettings
from nspeed.utils.extras import require
from nspeed.utils.validation import choose

KEY_VARIABLE = "NSPEED_API_KEY"
# A step with a chunk in it is a pause in every stream, and larger chunks read a prompt only a little faster.
_PROMPT_CHUNK = 128

_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(min=0, min_open=True)


def _limit(name: str, kind: click.IntRange | click.FloatRange, meaning: str) -> Callable[..., Any]:
    def finite(ctx: click.Context, flag: click.Parameter, value: float) -> float:
        if not math.isfinite(value * 1e6):
            raise click.BadParameter("It must be a finite number.")
        return value

    default = getattr(ServerSettings, name)
    return option(
        f"--{name}", type=kind, default=default, callback=finite, metavar="N", help=f"{meaning}  [default: {default:g}]"
    )


@click.command("serve", cls=ParallelCommand)
@option("-m", "--model", required=True, metavar="MODEL", help="A GGUF file, a hub id or a checkpoint folder.")
@option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="The port; 0 is any free one.")
@option("--api_key", metavar="KEY", help=f"Demand this key of clients.  [default: ${KEY_VARIABLE}, or none]")
@option("--allow_origin", multiple=True, metavar="URL", help="Let web pages from this origin in. Repeatable.")
@option("--allow_host", multiple=True, metavar="NAME", help="Answer to this host name too. Repeatable.")
@option(
    "--allow_special_tokens",
    is_flag=True,
    help="Let the text of messages spell special tokens. Only for clients that you trust.",
)
@option("--served_model_name", metavar="NAME", help="The model's name in the API. Other names are then refused.")
@_limit("batch_size", click.IntRange(1, 1024), "Sequences that run at a time.")
@_limit("max_queue", click.IntRange(0, 10**6), "Sequences that may wait beyond those.")
@_limit("max_body_mb", _POSITIVE, "The largest request body.")
@_limit("cache_mb", _POSITIVE, "The most memory for the KV cache, kept prefixes included.")
@_limit("shutdown_seconds", click.FloatRange(min=0), "How long replies may go on after Ctrl-C or SIGTERM.")
@option("-c", "--ctx_size", type=_COUNT, metavar="N", help="The context in tokens.  [default: the model's]")
@option("-b", "--prompt_chunk", type=_COUNT, default=_PROMPT_CHUNK, show_default=True, help="Prompt tokens per step.")
@option("-t", "--threads", type=_COUNT, metavar="N", help="Threads.  [default: the physical cores]")
@option("--pin_threads", is_flag=True, help="Keep each thread on one core.")
@option("--numa", metavar="off|interleave", default="off", help="Spread the weights over the memory nodes.")
@option("--memory_dtype", metavar="TYPE", default="auto", help=f"The KV cache's type: auto, {', '.join(CACHE_TYPES)}.")
@option("--tokenizer", metavar="NAME", help="A hub id, folder or tokenizer.json, in place of the file's own.")
def command(model: str, host: str, port: int, api_key: str | None, served_model_name: str | None, **flags: Any) -> None:
    """Serve a model over HTTP, with OpenAI's API for text: completions, chat, tool calls and JSON output."""
    key = _checked_key(api_key)
    if not host or served_model_name == "":
        raise click.UsageError("--host and --served_model_name cannot be empty.")
    as_given = ("prompt_chunk", "threads", "pin_threads", "tokenizer", "allow_special_tokens")
    loading = {name: flags.pop(name) for name in as_given}
    loading["context_length"] = flags.pop("ctx_size")
    loading["memory_dtype"] = choose("memory_dtype", flags.pop("memory_dtype"), ("auto", *CACHE_TYPES))
    loading["numa"] = choose("numa", flags.pop("numa"), NUMA_MODES)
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
            if service.most_tokens < loaded.engine.context_length:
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
