"""ns-run."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from nspeed.cli.common import Command, json_option, note, print_json, profile_lines, progress_bar
from nspeed.cli.prompts import gather_prompts
from nspeed.model import FALLBACK_MODEL, Model, Result, fallback_path, load
from nspeed.paths import newest_first

COUNT = click.IntRange(min=1)


@click.command("run", cls=Command)
@click.option("-m", "--model", "name", metavar="MODEL", help="A GGUF file, a hub id or a checkpoint folder.")
@click.option("-p", "--prompt", "typed", metavar="TEXT", multiple=True, help="A prompt. Repeat it for several.")
@click.option("-f", "--file", metavar="FILE", help="Read the prompt from a .txt file.")
@click.option(
    "-n",
    "--n_predict",
    type=click.IntRange(min=-1),
    metavar="N",
    default=256,
    help="The most new tokens; -1 is until the end.  [default: 256]",
)
@click.option("-c", "--ctx_size", type=COUNT, metavar="N", help="The context in tokens.  [default: the model's]")
@click.option("-b", "--prompt_chunk", type=COUNT, metavar="N", help="Prompt tokens per step.")
@click.option("-t", "--threads", type=COUNT, metavar="N", help="Threads.  [default: the physical cores]")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, in the model's chat template.")
@click.option("--system", metavar="TEXT", help="A system message. Implies --chat.")
@click.option("--stop", metavar="TEXT", multiple=True, help="Stop before this text. Repeat it for several.")
@click.option(
    "--memory_dtype", metavar="auto|f32|f16", help="The KV cache's type. auto is f32 for f32 models, else f16."
)
@click.option("--memory-f16", is_flag=True, help="The same as --memory_dtype f16.")
@json_option
@click.option("-v", "--verbose", is_flag=True, help="Print the settings in use and the timings on stderr.")
def command(
    name: str | None,
    typed: tuple[str, ...],
    file: str | None,
    n_predict: int,
    ctx_size: int | None,
    prompt_chunk: int | None,
    threads: int | None,
    chat: bool,
    system: str | None,
    stop: tuple[str, ...],
    memory_dtype: str | None,
    memory_f16: bool,
    as_json: bool,
    verbose: bool,
) -> None:
    """Generate text from a prompt.

    With no model named, this runs the newest .gguf in the current folder, or else fetches a small chat model.
    """
    if memory_f16 and memory_dtype is not None:
        raise click.UsageError("Give --memory-f16 or --memory_dtype, not both.")
    if memory_dtype is None:
        memory_dtype = "f16" if memory_f16 else "auto"
    texts = gather_prompts(typed, file)
    profiled = os.environ.get("NEURAL_SPEED_VERBOSE") in ("0", "1", "2")

    started = time.perf_counter()
    with progress_bar("Preparing the model") as progress:
        if name is None and (files := newest_first(Path())):
            name = str(files[0])
            note(f"Using {name}, the newest model in this folder.")
        elif name is None:
            note(f"Using {FALLBACK_MODEL} as a chat, since this folder has no .gguf file. -m names another model.")
            name, chat = str(fallback_path(progress)), True
        model = load(
            name,
            threads=threads,
            context_length=ctx_size,
            prompt_chunk=prompt_chunk,
            memory_dtype=memory_dtype,
            progress=progress,
        )
    load_s = time.perf_counter() - started

    chat = chat or system is not None
    with model, model.engine.profile() if profiled else nullcontext(None) as seconds:
        engine = model.engine
        if verbose or profiled:
            note(f"{name}: {engine.isa} kernels, {engine.threads} threads, a context of {engine.context_length} tokens")
        prompts = [_messages(text, system) if chat else text for text in texts]
        results = _generate(
            model, prompts, quiet=as_json, echo=bool(typed), max_new_tokens=n_predict, stop_strings=stop
        )

    timings = _timings(load_s, results)
    if as_json:
        print_json({"results": [_fields(result) for result in results], "timings": timings})
    if verbose or profiled:
        note("\n".join(_timing_lines(timings, len(results)) + profile_lines(seconds or {})))


def _messages(text: str, system: str | None) -> list[dict[str, str]]:
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, {"role": "user", "content": text}]


def _generate(
    model: Model, prompts: Sequence[str | list[dict[str, str]]], *, quiet: bool, echo: bool, **options: Any
) -> list[Result]:
    for prompt in prompts[1:]:
        model.stream(prompt, **options).close()  # This refuses a bad prompt before any text is printed.
    results: list[Result] = []
    for prompt in prompts:
        stream = model.stream(prompt, **options)
        if results and not quiet:
            print()
        if echo and not quiet and isinstance(prompt, str) and sys.stdout.isatty() and sys.stderr.isatty():
            # A person reads the continuation after its prompt. A program gets only what was generated.
            click.secho(prompt, dim=True, nl=False, err=True)
        for piece in stream:
            if not quiet:
                print(piece, end="", flush=True)
        if not quiet:
            print(flush=True)
        assert stream.result is not None
        results.append(stream.result)
        if stream.result.finish_reason == "context":
            note(f"Stopped because the context of {model.engine.context_length} tokens is full.")
    return results


def _fields(result: Result) -> dict[str, object]:
    return {
        "text": result.text,
        "token_ids": list(result.token_ids),
        "prompt_token_ids": list(result.prompt_token_ids),
        "finish_reason": result.finish_reason,
    }


def _timings(load_s: float, results: Sequence[Result]) -> dict[str, float]:
    return {
        "load_s": load_s,
        "prefill_s": sum(result.timings.prefill_s for result in results),
        "decode_s": sum(result.timings.decode_s for result in results),
        "prompt_tokens": sum(len(result.prompt_token_ids) for result in results),
        "new_tokens": sum(len(result.token_ids) for result in results),
    }


def _timing_lines(timings: dict[str, float], prompts: int) -> list[str]:
    # Each prompt's first new token comes out of its prefill.
    work = {"prefill": timings["prompt_tokens"], "decode": timings["new_tokens"] - prompts}
    lines = [f"load: {timings['load_s']:.2f} s"]
    for phase, tokens in work.items():
        seconds = timings[f"{phase}_s"]
        if tokens > 0 and seconds > 0:
            lines.append(f"{phase}: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s")
    return lines
