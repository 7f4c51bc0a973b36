"""What the commands that run a model share: the flags of `nspeed.load`, and the split over `mpiexec`'s ranks."""

from contextlib import suppress
from functools import partial
from typing import Any

import click
from click import option

from nspeed.cli.common import Command, note
from nspeed.cli.flags import PATH, Flag, Words, count_option, file_option, switch, with_flags
from nspeed.errors import Error
from nspeed.runtime.cache.cache_type import CACHE_TYPES
from nspeed.runtime.cache.prompt_folder import DEFAULT_MB
from nspeed.runtime.engine import DEFAULT_PROMPT_CHUNK, NUMA_MODES
from nspeed.runtime.parallel.job import run_parallel
from nspeed.runtime.parallel.launch import launch
from nspeed.utils.validation import choose

MEMORY_DTYPES = ("auto", *CACHE_TYPES)


def _pairs(ctx: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in value[1:] for value in values):
        raise click.BadParameter("Give NAME=VALUE, such as device_id=1.")
    return dict(value.split("=", 1) for value in values)


# By the parameter of `load`, which has the default.
_LOAD_FLAGS: dict[str, partial[Flag]] = {
    "context_length": partial(
        count_option,
        "-c",
        "--ctx_size",
        help="The context: the most tokens of a prompt and its reply.  [default: the model's]",
    ),
    "prompt_chunk": partial(
        count_option,
        "-b",
        "--prompt_chunk",
        help=f"Prompt tokens per step. It changes speed and memory, not the output.  [default: {DEFAULT_PROMPT_CHUNK}]",
    ),
    "threads": partial(count_option, "-t", "--threads", help="Threads.  [default: the physical cores]"),
    "pin_threads": partial(switch, "--pin_threads", help="Keep each thread on one core."),
    "numa": partial(
        option,
        "--numa",
        type=Words(*NUMA_MODES),
        help="interleave spreads the weights over the memory nodes.  [default: off]",
    ),
    "memory_dtype": partial(
        option,
        "--memory_dtype",
        type=Words(*MEMORY_DTYPES),
        metavar="TYPE",
        help=f"The KV cache's type: {', '.join(MEMORY_DTYPES)}.  [default: auto]",
    ),
    "prompt_cache": partial(
        option, "--prompt_cache", type=PATH, metavar="DIR", help="Keep long prompts in this folder, for later runs."
    ),
    "prompt_cache_mb": partial(
        option,
        "--prompt_cache_mb",
        type=float,
        metavar="MB",
        help=f"The most that --prompt_cache holds.  [default: {DEFAULT_MB}]",
    ),
    "tokenizer": partial(
        option,
        "--tokenizer",
        type=PATH,
        metavar="NAME",
        help="A hub id, folder or tokenizer.json, in place of the file's own.",
    ),
    "mmproj": partial(
        file_option, "--mmproj", help="llama.cpp's file with the model's vision tower.  [default: the one beside it]"
    ),
    "allow_special_tokens": partial(
        switch,
        "--allow_special_tokens",
        help="Let the text of messages spell special tokens. Only for text that you trust.",
    ),
    "provider": partial(
        option, "--provider", metavar="NAME", help="For an ONNX export: ONNX Runtime's provider.  [default: cpu]"
    ),
    "provider_options": partial(
        option,
        "--provider_option",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_pairs,
        help="A setting of --provider. May be repeated.",
    ),
}


def load_flag(name: str, *other_spellings: str, **overrides: Any) -> Flag:
    """The flag for this parameter of `load`. `overrides` are arguments of `click.option`."""
    return _LOAD_FLAGS[name](*other_spellings, name, **overrides)


def load_flags(*names: str) -> Flag:
    return with_flags(*map(load_flag, names))


def take_load_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of `load` from a command's flags, and check them before a model is fetched."""
    options = {name: value for name in _LOAD_FLAGS if (value := flags.pop(name, None)) is not None}
    for name, choices in (("memory_dtype", MEMORY_DTYPES), ("numa", NUMA_MODES)):
        if name in options:
            options[name] = choose(name, options[name], choices)
    return options


class ParallelCommand(Command):
    """Only rank 0 reads the flags and stdin, runs the command and prints."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if launch().rank:
            return []
        try:
            return super().parse_args(ctx, args)
        except (click.ClickException, click.exceptions.Exit):
            with suppress(Error):
                run_parallel(lambda: None)  # The other ranks are waiting to be dismissed.
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return run_parallel(partial(super().invoke, ctx))
        except Error as error:
            # The ranks could not meet, so each host speaks for itself.
            if launch().is_first_on_host:
                note(f"Error: {error}")
            ctx.exit(1)
