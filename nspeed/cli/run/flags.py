"""The flags of ns-run, and the options of `load` and `generate` that they stand for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from click import option

from nspeed.cli.common import encoding_option, json_option, note, unneeded_option
from nspeed.cli.flags import (
    PATH,
    at_most_one,
    count_option,
    declared_flags,
    file_option,
    model_option,
    switch,
    with_flags,
)
from nspeed.cli.loading import load_flag, load_flags, take_load_options
from nspeed.cli.run.prompts import read_lines
from nspeed.errors import InputError, OptionError
from nspeed.runtime.options import CHAT_OPTIONS, DECLARATIONS, Options, checked_value, parse_options

_OR_MINUS_ONE = click.IntRange(min=-1)


def _id_lists(ctx: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[list[int]]:
    try:
        return [[int(word) for word in value.replace(",", " ").split()] for value in values]
    except ValueError:
        raise click.BadParameter("Give token ids with commas between them, such as 198,198.") from None


# Some of these stand beside related flags below, and the rest follow in the order of their declarations.
_generation = declared_flags(
    Options,
    max_new_tokens={"type": _OR_MINUS_ONE, "help": "The same as -n."},
    seed={"type": _OR_MINUS_ONE},
    stop_token_ids={"callback": _id_lists},
    eos_token_id={"callback": _id_lists},
)
_logprobs = [_generation.pop("logprobs"), _generation.pop("prompt_logprobs")]
_N_PREDICT_HELP = DECLARATIONS["max_new_tokens"].help.format(default=Options.max_new_tokens)

run_flags = with_flags(
    model_option(help="A GGUF file, hub id, checkpoint folder or ONNX export."),
    option("-p", "--prompt", metavar="TEXT", multiple=True, help="A prompt. Repeat it for several."),
    file_option("-f", "--file", help="A prompt (.txt), many (.jsonl, .csv), token ids (.npy), or audio."),
    option("--prompt_field", metavar="NAME", help="The column or field of -f.  [default: prompt or text]"),
    option("--header/--no_header", default=None, help="Say whether a .csv file's first row is a header."),
    encoding_option,
    option("--inputs_embeds", type=PATH, help="Embeddings as prompts: a .npy or .pt file, or a folder of them."),
    option(
        "--image",
        "images",
        type=PATH,
        metavar="PATH|URL",
        multiple=True,
        help="An image for each prompt. May be repeated.",
    ),
    count_option("--image_size", help="The longest edge of an image before it is cut into tiles. Less is faster."),
    file_option("--audio", multiple=True, help="A recording, or - for one from a pipe. May be repeated."),
    count_option(
        "--pad_token_id",
        type=int,
        help="The id that pads the rows of -f.  [default: the model's, EOS or a negative one]",
    ),
    switch("--chat", help="Send the prompt as a user's message, in the model's chat template."),
    switch("-i", "--interactive", help="Hold a conversation."),
    option("--system", metavar="TEXT", help="A system message. Implies --chat."),
    option("--reasoning", type=click.Choice(["on", "off"]), help="Whether the model thinks before it answers."),
    *(_generation.pop(name) for name in CHAT_OPTIONS if name in _generation),
    load_flag("allow_special_tokens"),
    # For a speech model.
    _generation.pop("language"),
    _generation.pop("task"),
    switch("--translate", help="The same as --task translate."),
    _generation.pop("return_timestamps"),
    option(
        "--output_format", type=click.Choice(["txt", "srt", "vtt"], case_sensitive=False), help="Text or subtitles."
    ),
    # Generation and loading.
    count_option("-n", "--n_predict", type=_OR_MINUS_ONE, help=_N_PREDICT_HELP),
    *_generation.values(),
    load_flags("prompt_cache", "prompt_cache_mb"),
    load_flag("context_length"),
    load_flag("prompt_chunk", "--batch_size_truncate"),
    load_flags("threads", "pin_threads", "numa", "memory_dtype", "tokenizer", "mmproj", "provider", "provider_options"),
    # Output.
    json_option,
    *_logprobs,
    switch("--color", help="Show the prompt in colour on a terminal."),
    switch("-v", "--verbose", help="Print the settings in use and the timings on stderr."),
    # From neural-speed.
    *(switch(f"--memory-{kind}", help=f"The same as --memory_dtype {kind}.") for kind in ("f16", "f32", "auto")),
    switch("--shift-roped-k", help="The same as --keep 0, unless that is given."),
    unneeded_option("--model_name", "a model file describes its own architecture", metavar="NAME"),
)


def load_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    at_most_one(flags, "memory_dtype", "memory_f16", "memory_f32", "memory_auto")
    shorthand = next((kind for kind in ("f16", "f32") if flags[f"memory_{kind}"]), "auto")
    return {"memory_dtype": shorthand} | take_load_options(dict(flags))


def generation_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Checked as far as they can be without the model, which may take long to fetch. `draft` is still a name."""
    at_most_one(flags, "n_predict", "max_new_tokens", "max_length")
    options = {name: flags[name] for name in DECLARATIONS if flags.get(name) not in (None, (), [])}
    if flags["n_predict"] is not None:
        options["max_new_tokens"] = flags["n_predict"]
    at_most_one(flags, "task", "translate")
    if flags["translate"]:
        options["task"] = "translate"
    if flags["shift_roped_k"]:
        options.setdefault("keep", 0)
    if "eos_token_id" in options:
        options["eos_token_id"] = [token for ids in options["eos_token_id"] for token in ids]
    if "json_schema" in options:
        options["json_schema"] = _read_schema(options["json_schema"])
    if "tools" in options:
        options["tools"] = _read_tools(options["tools"])
    if "chat_template" in options:
        options["chat_template"] = "\n".join(read_lines(Path(options["chat_template"])))
    at_most_one(flags, "reasoning", "reasoning_effort")
    at_most_one(flags, "interactive", "continue_final_message")
    if flags["reasoning"]:
        options["reasoning_effort"] = "auto" if flags["reasoning"] == "on" else "none"
    if options.get("seed") == -1:
        del options["seed"]
    elif "seed" in options and "do_sample" not in options:
        # Scripts give a seed to get the same text each time, and they do get that.
        note("--seed is not needed: without --do_sample, the output is the same each time.")
        del options["seed"]
    if options.keys() & {"logprobs", "prompt_logprobs"} and not flags["as_json"]:
        raise click.UsageError("Log-probabilities are printed only with --json. Add that.")
    parse_options(options, (), {})
    return options


def _read_tools(name: str) -> Any:
    """The file holds a list of definitions, one alone, or a request that has them as its "tools"."""
    text = "\n".join(read_lines(Path(name)))
    try:
        found = json.loads(text)
        return checked_value("tools", found.get("tools", [found]) if isinstance(found, dict) else found)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be used as tools: {error}") from None


def _read_schema(name: str) -> Any:
    if name.lstrip().startswith("{"):
        return name
    try:
        return checked_value("json_schema", "\n".join(read_lines(Path(name))))
    except OptionError as error:
        raise InputError(f"{name} cannot be used: {error}") from None
