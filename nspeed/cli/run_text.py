"""What ns-run prints for prompts that a model continues or answers."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from nspeed.errors import InputError
from nspeed.model import Model, Result
from nspeed.runtime.options import Options

# Results are printed after this many batches' worth of prompts. With fewer, a batch would often run half empty.
_BATCHES_PER_CALL = 8


def generate(
    model: Model,
    prompts: Sequence[Any],
    options: Mapping[str, Any],
    flags: Mapping[str, Any],
    media: Mapping[str, list[Any]],
) -> Iterator[list[Result]]:
    """Print the outputs, unless they go to JSON, and give the results of each call."""

    def arguments(given: Any, *, batch: bool = False) -> dict[str, Any]:
        own = {name: [items] * len(given) if batch else items for name, items in media.items()}
        return {"prompt" if flags["inputs_embeds"] is None else "inputs_embeds": given, **options, **own}

    if len(prompts) == 1 and not flags["as_json"]:
        with model.stream(**arguments(prompts[0])) as stream:
            _echo(prompts[0], model, flags)
            for piece in stream:
                print(piece, end="", flush=True)
        assert stream.result is not None
        print("", *(other.text for other in stream.result.sequences[1:]), sep="\n\n", flush=True)
        yield [stream.result]
        return
    for number, prompt in enumerate(prompts if len(prompts) > 1 else [], 1):
        try:
            model.stream(**arguments(prompt)).close()  # This refuses a bad prompt before any work is done.
        except InputError as error:
            raise InputError(f"Prompt {number} of {len(prompts)}: {error}") from None
    count = _BATCHES_PER_CALL * options.get("batch_size", Options.batch_size)
    for start in range(0, len(prompts), count):
        results: list[Result] = model.generate(**arguments(prompts[start : start + count], batch=True))
        for index, result in enumerate([] if flags["as_json"] else results, start):
            print("\n" if index else "", end="", flush=True)
            _echo(prompts[index], model, flags)
            print(*(one.text for one in result.sequences), sep="\n\n", flush=True)
        yield results


def _echo(prompt: object, model: Model, flags: Mapping[str, Any]) -> None:
    """A person reads the continuation after its prompt. A program gets only what was generated."""
    if isinstance(prompt, str) and (flags["prompt"] or flags["color"]) and sys.stdout.isatty() and sys.stderr.isatty():
        # An answer gets a line of its own.
        color, answers = flags["color"], model.engine.encoder is not None or bool(flags["images"] or flags["audio"])
        click.secho(prompt, fg="yellow" if color else None, dim=not color, nl=answers, err=True)
