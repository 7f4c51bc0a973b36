"""The flags of ns-run, and the options of `load` and `generate` that they stand for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from click import option

from nspeed.cli.common import encoding_option, heading, json_option, note, unneeded_option
from nspeed.cli.flags import (
    PATH,
    Flag,
    at_most_one,
    count_option,
    declared_flags,
    file_option,
    model_option,
    output_option,
    switch,
    with_flags,
)
from nspeed.cli.loading import load_flag, load_flags, take_load_options
from nspeed.cli.run.prompts import read_lines
from nspeed.errors import InputError, OptionError
from nspeed.runtime.generate import LONG_REPLY_TOKENS
from nspeed.runtime.options import CHAT_OPTIONS, DECLARATIONS, Options, checked_value, parse_options, with_sampling_mode

_OR_MINUS_ONE = click.IntRange(min=-1)
_N_PREDICT_HELP = (
    "The most new tokens; -1 is until the end.  [default: until the end for a chat's reply. Plain text and batches "
    f"have the model's limit, or {Options.max_new_tokens}, or {LONG_REPLY_TOKENS} with thoughts or tools]"
)


def _id_lists(ctx: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[list[int]]:
    try:
        return [[int(word) for word in value.replace(",", " ").split()] for value in values]
    except ValueError:
        raise click.BadParameter("Give token ids with commas between them, such as 198,198.") from None


_generation = declared_flags(
    Options,
    max_new_tokens={"type": _OR_MINUS_ONE, "help": "The same as -n."},
    seed={"type": _OR_MINUS_ONE},
    stop_token_ids={"callback": _id_lists},
    eos_token_id={"callback": _id_lists},
)


def _declared(*names: str) -> Flag:
    return with_flags(*(_generation.pop(name) for name in names if name in _generation))


run_flags = with_flags(
    click.argument("first", metavar="[MODEL]", type=PATH, required=False),
    click.argument("second", metavar="[MESSAGE]", required=False),
    model_option(
        help="A file, a folder or a hub name, such as owner/name:int4 or owner/name-GGUF:Q4_K_M.  "
        "[default: the newest .gguf here]"
    ),
    option(
        "-p",
        "--prompt",
        metavar="TEXT",
        multiple=True,
        help="Text to continue, as it is typed. Repeat it for several.  [default: what is piped in]",
    ),
    switch("--chat", help="Send the prompt as a user's message, in the model's chat template."),
    switch("-i", "--interactive", help="Hold a conversation."),
    option("--system", metavar="TEXT", help="A system message. Implies --chat."),
    file_option("-f", "--file", help="A prompt (.txt), many (.csv, .tsv, .jsonl, .json), token ids (.npy), or audio."),
    output_option(
        help="Write each row's result, with its input's fields, to this .jsonl or .csv file. "
        "If the run is stopped, the same command goes on from there."
    ),
    count_option("-n", "--n_predict", type=_OR_MINUS_ONE, help=_N_PREDICT_HELP),
    _declared("temperature"),
    load_flags("context_length", "threads"),
    heading("Files of prompts"),
    option("--prompt_field", metavar="NAME", help="The column or field of -f.  [default: prompt or text]"),
    option(
        "--prompt_template",
        metavar="TEXT",
        help="Make each prompt from the row's columns, as in 'Classify: {Body}'. Double a brace that is plain text.",
    ),
    option("--header/--no_header", default=None, help="Whether a table's first row is a header.  [default: detected]"),
    encoding_option,
    _declared("batch_size"),
    count_option(
        "--pad_token_id",
        type=int,
        help="The id that pads the rows of token ids in -f.  [default: the model's, EOS or a negative one]",
    ),
    option("--inputs_embeds", type=PATH, help="Embeddings as prompts: a .npy or .pt file, or a folder of them."),
    heading("Reasoning, tools and the template (these imply --chat)"),
    option(
        "--reasoning",
        type=click.Choice(["on", "off"]),
        help="Whether the model thinks before it answers. Thoughts go to stderr.  [default: the template's]",
    ),
    _declared("reasoning_effort", "thinking_budget", *CHAT_OPTIONS),
    heading("Structured output"),
    _declared("json_schema", "regex"),
    heading("Sampling"),
    _declared("do_sample", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "no_repeat_ngram_size"),
    _declared("ignore_generation_config"),
    heading("Length and stopping"),
    _declared("max_new_tokens", "max_length", "min_new_tokens", "min_length"),
    _declared("stop_strings", "stop_token_ids", "eos_token_id", "keep"),
    heading("Other searches"),
    _declared("num_beams", "length_penalty", "early_stopping", "num_return_sequences", "penalty_alpha"),
    heading("Images and speech"),
    option(
        "--image",
        "images",
        type=PATH,
        metavar="PATH|URL",
        multiple=True,
        help="An image for each prompt. May be repeated.",
    ),
    count_option("--image_size", help="The longest edge of an image before it is cut into tiles. Less is faster."),
    load_flag("mmproj"),
    file_option("--audio", multiple=True, help="A recording, or - for one from a pipe. May be repeated."),
    _declared("language", "task"),
    switch("--translate", help="The same as --task translate."),
    _declared("return_timestamps"),
    option(
        "--output_format",
        type=click.Choice(["txt", "srt", "vtt"], case_sensitive=False),
        help="A transcript as text or as subtitles.  [default: txt]",
    ),
    heading("What is printed"),
    json_option,
    _declared("logprobs", "prompt_logprobs", "skip_special_tokens"),
    switch("--color", help="Show the prompt in colour on a terminal."),
    switch("-v", "--verbose", help="Print the settings in use and the timings on stderr."),
    heading("Speed and memory"),
    _declared("draft"),
    load_flags("prompt_cache", "prompt_cache_mb", "memory_dtype"),
    load_flag("prompt_chunk", "--batch_size_truncate"),
    load_flags("pin_threads", "numa", "provider", "provider_options"),
    heading("Other"),
    load_flags("tokenizer", "allow_special_tokens"),
    _declared(*_generation),
    heading("From neural-speed"),
    *(switch(f"--memory-{kind}", help=f"The same as --memory_dtype {kind}.") for kind in ("f16", "f32", "auto")),
    switch("--shift-roped-k", help="The same as --keep 0, unless that is given."),
    unneeded_option("--model_name", "a model file describes its own architecture", metavar="NAME"),
)


def take_arguments(flags: dict[str, Any]) -> None:
    """Turn MODEL and MESSAGE into the flags that they stand for. After -m, the only argument is the message."""
    words = [word for word in (flags.pop("first"), flags.pop("second")) if word is not None]
    if not words:
        return
    if flags["model"] is None:
        flags["model"] = words.pop(0)
    elif len(words) > 1:
        raise click.UsageError("Give the model once: as MODEL or with -m. Put a message of several words in quotes.")
    has_prompts = bool(flags["prompt"]) or flags["file"] is not None or flags["inputs_embeds"] is not None
    if words and has_prompts:
        raise click.UsageError("Give either MESSAGE, which is a chat, or -p or -f. Put several words in quotes.")
    if words:
        flags["prompt"], flags["chat"] = tuple(words), not flags["interactive"]
    elif not (has_prompts or flags["audio"] or flags["output"]):
        flags["interactive"] = True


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
    if options.keys() & {"top_p", "min_p"} and not options.get("penalty_alpha"):
        options["do_sample"] = True  # Also at the values that filter nothing, which would otherwise be ignored.
    if options.get("seed") == -1:
        del options["seed"]
    elif "seed" in options and not with_sampling_mode(options).get("do_sample"):
        # Scripts give a seed to get the same text each time, and they do get that.
        note("--seed is not needed: without sampling, the output is the same each time.")
        del options["seed"]
    if options.keys() & {"logprobs", "prompt_logprobs"} and not (flags["as_json"] or flags["output"]):
        raise click.UsageError("Log-probabilities are printed only with --json, or written with -o. Add one.")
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
