"""ns-serve."""

import ipaddress
import math
import os
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from click import option

from nspeed.api.load import load
from nspeed.cli.common import heading, note, progress_bar
from nspeed.cli.flags import declared_flags, model_option, with_flags
from nspeed.cli.loading import ParallelCommand, load_flag, load_flags, take_load_options
from nspeed.cli.run.prompts import read_lines
from nspeed.paths import is_checkpoint
from nspeed.runtime.options import DRAFT_MODES, Options, checked_value
from nspeed.runtime.parallel.launch import launch
from nspeed.serve.settings import MB, ServerSettings
from nspeed.utils.extras import require
from nspeed.utils.validation import Number, WholeNumber, declarations

KEY_VARIABLE = "NSPEED_API_KEY"
# A step with a chunk in it is a pause in every stream, and larger chunks read a prompt only a little faster.
_PROMPT_CHUNK = 128
_CHAT_DEFAULTS = ("chat_template", "chat_template_kwargs")
_FOR_ONE_MODEL = ("chat_template", "mmproj", "tokenizer")


def _finite(ctx: click.Context, flag: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value * MB):
        raise click.BadParameter("It must be a finite number.")
    return value


def _range(name: str, bounds: Number) -> dict[str, Any]:
    """click checks these, and shows their bounds in the help. A size in MB cannot be 0."""
    kind: Any = click.IntRange if isinstance(bounds, WholeNumber) else click.FloatRange
    return {"type": kind(bounds.least, bounds.most, min_open=name.endswith("_mb")), "callback": _finite, "metavar": "N"}


_generation = declared_flags(Options)
_checks = {name: one.check for name, one in declarations(ServerSettings).items()}
_settings = declared_flags(
    ServerSettings,
    host={"default": ServerSettings.host},
    **{name: _range(name, check) for name, check in _checks.items() if isinstance(check, Number)},
)


@click.command(
    "serve",
    cls=ParallelCommand,
    examples=["ns-serve -m model.gguf", "ns-serve -m chat.gguf -m embedder.gguf --host 0.0.0.0 --api_key KEY"],
)
@model_option(
    required=True,
    multiple=True,
    help="A file, a folder or a hub name, such as owner/name:int4 or owner/name-GGUF:Q4_K_M. May be repeated.",
)
@option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="The port; 0 is any free one.")
@_settings.pop("host")
@option("--api_key", metavar="KEY", help=f"Demand this key of clients.  [default: ${KEY_VARIABLE}, or none]")
@load_flags("context_length", "threads")
@heading("Access")
@_settings.pop("allow_origin")
@_settings.pop("allow_host")
@load_flag(
    "allow_special_tokens", help="Let the text of messages spell special tokens. Only for clients that you trust."
)
@heading("The model")
@option(
    "--served_model_name",
    metavar="NAME",
    multiple=True,
    help="The model's name in the API; give one for each -m. Other names are then refused.",
)
@with_flags(*(_generation[name] for name in _CHAT_DEFAULTS))
@load_flags("tokenizer", "mmproj")
@heading("Limits")
@with_flags(*_settings.values())
@heading("Speed and memory")
@_generation["draft"]
@load_flag(
    "prompt_chunk", default=_PROMPT_CHUNK, show_default=True, help="Prompt tokens per step. Streams pause for a step."
)
@load_flags("memory_dtype", "prompt_cache", "prompt_cache_mb", "pin_threads", "numa")
def command(
    model: tuple[str, ...], host: str, port: int, api_key: str | None, served_model_name: tuple[str, ...], **flags: Any
) -> None:
    """Serve models over HTTP, with OpenAI's and Anthropic's APIs and a chat page."""
    key = _checked_key(api_key)
    if not host or "" in served_model_name:
        raise click.UsageError("--host and --served_model_name cannot be empty.")
    loading = take_load_options(flags)
    flags = {name: value for name, value in flags.items() if value is not None}
    if len(model) > 1:
        _check_several(loading.keys() | flags.keys())
    draft = flags.pop("draft", "auto")
    if len(model) > 1 and draft not in DRAFT_MODES:
        raise click.UsageError("A draft model belongs to one model, so it needs a server with one -m.")
    if "chat_template" in flags:
        flags["chat_template"] = "\n".join(read_lines(Path(flags["chat_template"])))
    flags["chat_defaults"] = {name: checked_value(name, flags.pop(name)) for name in _CHAT_DEFAULTS if name in flags}
    require("serve", "fastapi", "uvicorn", "llguidance", "prometheus_client", "python_multipart")
    from nspeed.serve.access import checked_host, checked_origin
    from nspeed.serve.models import ModelEntry, model_entry
    from nspeed.serve.server import Server, listen, url
    from nspeed.serve.service import Service

    names = _names(model, served_model_name)
    flags["allow_origin"] = tuple(map(checked_origin, flags["allow_origin"]))
    flags["allow_host"] = tuple(map(checked_host, flags["allow_host"]))
    with listen(host, port) as listener, ExitStack() as stack:
        on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        settings = ServerSettings(
            any_name=not served_model_name, api_key=key, host=host, on_loopback=on_loopback, **flags
        )
        if key is None and not on_loopback:
            note(f"Warning: Anyone who can reach {host} can use the model. Set --api_key or {KEY_VARIABLE}.")
        with progress_bar("Preparing the model") as progress:
            if draft not in DRAFT_MODES:
                shared = {name: loading[name] for name in ("threads", "tokenizer") if name in loading}
                draft = stack.enter_context(load(draft, progress=progress, **shared))
            if len(model) == 1:  # It is loaded once, and stays.
                entries = [ModelEntry(names[0], partial(load, model[0], progress=progress, **loading))]
            else:
                entries = [model_entry(*pair, loading, progress) for pair in zip(names, model, strict=True)]
            service = Service(entries, replace(settings, draft=draft))
        with closing(service):
            server = Server(service)
            note(f"Serving {', '.join(names)} at {url(listener)}/v1")
            if sys.stderr.isatty():  # A script that starts the server reads only the line above.
                note(f"The chat page is {url(listener)}/")
            server.run([listener])


def _check_several(given: set[str]) -> None:
    if launch().ranks > 1:
        raise click.UsageError("Under mpiexec, a server has one model. Give -m once.")
    for name in given.intersection(_FOR_ONE_MODEL):
        raise click.UsageError(f"--{name} belongs to one model, so it needs a server with one -m.")


def _names(models: tuple[str, ...], given: tuple[str, ...]) -> list[str]:
    if given and len(given) != len(models):
        raise click.UsageError("Give --served_model_name once for each -m, or not at all.")
    # A file's name need not be valid Unicode, which JSON and Prometheus both demand.
    names = [name.encode(errors="replace").decode() for name in given or map(_default_name, models)]
    for name in names:
        if names.count(name) > 1:
            raise click.UsageError(f"Two models are named {name!r}. Give each its own --served_model_name.")
    return names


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
    folder, _, tag = model.rpartition(":")
    if not path.exists() and folder and Path(folder).is_dir():
        return f"{Path(folder).resolve().name}:{tag}"
    return path.resolve().name if path.is_dir() else model
