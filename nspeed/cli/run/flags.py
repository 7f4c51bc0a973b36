"""The flags of ns-run, and the options of `load` and `generate` that they stand for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
from click import option

from nspeed.cli.common import encoding_option, json_option, note
from nspeed.cli.run.prompts import read_lines
from nspeed.errors import InputError, OptionError
from nspeed.runtime.engine import CACHE_TYPES, NUMA_MODES
from nspeed.runtime.options import GenerationOptions, checked_value, parse_options
from nspeed.utils.validation import choose

COUNT = click.IntRange(min=1)
OR_MINUS_ONE = click.IntRange(min=-1)


def _id_lists(ctx: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[list[int]]:
    try:
        return [[int(word) for word in value.replace(",", " ").split()] for value in values]
    except ValueError:
        raise click.BadParameter("Give token ids with commas between them, such as 198,198.") from None


def _pairs(ctx: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in value[1:] for value in values):
        raise click.BadParameter("Give NAME=VALUE, such as device_id=1.")
    return dict(value.split("=", 1) for value in values)


def _whole(*names: str, help: str, kind: Any = int) -> Any:
    return option(*names, type=kind, metavar="N", help=help)


def _number(*names: str, help: str) -> Any:
    return option(*names, type=float, metavar="X", help=help)


def _switch(*names: str, help: str) -> Any:
    return option(*names, is_flag=True, default=None, help=help)


_FLAGS = [
    option("-m", "--model", metavar="MODEL", help="A GGUF file, hub id, checkpoint folder or ONNX export."),
    option("-p", "--prompt", metavar="TEXT", multiple=True, help="A prompt. Repeat it for several."),
    option("-f", "--file", metavar="FILE", help="A prompt (.txt), many (.jsonl, .csv), token ids (.npy), or audio."),
    option("--prompt_field", metavar="NAME", help="The column or field of -f.  [default: prompt or text]"),
    option("--header/--no_header", default=None, help="Whether a .csv file's first row is a header, if that is open."),
    encoding_option,
    option("--inputs_embeds", metavar="PATH", help="Embeddings as prompts: a .npy or .pt file, or a folder of them."),
    option("--image", "images", metavar="PATH|URL", multiple=True, help="An image for each prompt. May be repeated."),
    _whole(
        "--image_size", kind=COUNT, help="The longest edge of an image before it is cut into tiles. Less is faster."
    ),
    option("--audio", metavar="FILE", multiple=True, help="A recording, or - for one from a pipe. May be repeated."),
    _whole("--pad_token_id", help="The id that pads the rows of -f.  [default: the model's, EOS or a negative one]"),
    _switch("--chat", help="Send the prompt as a user's message, in the model's chat template."),
    _switch("-i", "--interactive", help="Hold a conversation."),
    option("--system", metavar="TEXT", help="A system message. Implies --chat."),
    _switch(
        "--allow_special_tokens", help="Let the text of messages spell special tokens. Only for text that you trust."
    ),
    # For a speech model.
    option("--language", metavar="NAME", help="What is spoken, such as de or german.  [default: detected]"),
    option("--task", metavar="transcribe|translate", help="Write what is spoken, or its English translation."),
    _switch("--translate", help="The same as --task translate."),
    option("--timestamps/--no_timestamps", "return_timestamps", default=None, help="Give each segment's times."),
    option(
        "--output_format", type=click.Choice(["txt", "srt", "vtt"], case_sensitive=False), help="Text or subtitles."
    ),
    # When to stop.
    _whole(
        "-n",
        "--n_predict",
        kind=OR_MINUS_ONE,
        help="The most new tokens; -1 is until the end.  [default: the model's, or 256]",
    ),
    _whole("--max_new_tokens", kind=OR_MINUS_ONE, help="The same as -n."),
    _whole("--max_length", help="The most tokens, the prompt's included."),
    _whole("--min_new_tokens", help="The fewest new tokens before an EOS."),
    _whole("--min_length", help="The same, with the prompt's tokens included."),
    option("--stop", "stop_strings", metavar="TEXT", multiple=True, help="Stop before this text. May be repeated."),
    option("--stop_token_ids", metavar="N,...", multiple=True, callback=_id_lists, help="Stop at this run of ids."),
    option("--eos_token_id", metavar="N,...", multiple=True, callback=_id_lists, help="In place of the model's own."),
    _whole("--keep", help="Go on past a full context, keeping its first N tokens; -1 keeps the prompt."),
    # How to choose.
    _switch("--do_sample", help="Sample. The model's generation config fills in the settings left out."),
    _number("--temperature", help="Divide the logits by this before sampling."),
    _whole("--top_k", help="Choose among the N likeliest tokens; 0 is all."),
    _number("--top_p", help="Sample from the fewest tokens that hold this much probability."),
    _number("--min_p", help="Sample from the tokens at least this likely, relative to the likeliest."),
    _whole("-s", "--seed", kind=OR_MINUS_ONE, help="The seed for sampling.  [default: -1, a random one]"),
    _whole("--num_beams", help="Beam search with N beams."),
    _number("--length_penalty", help="Divide a beam's score by its length to this power."),
    _switch("--early_stopping", help="End beam search as soon as N beams have ended."),
    _whole("--num_return_sequences", help="Outputs per prompt, with --num_beams or --do_sample."),
    _number("--penalty_alpha", help="Contrastive search among --top_k candidates, with this weight."),
    _number("--repetition_penalty", "--repeat_penalty", help="Above 1, discourage the tokens that have appeared."),
    _whole("--no_repeat_ngram_size", help="Never repeat a run of N tokens."),
    option(
        "--ignore_generation_config",
        metavar="all|NAME",
        multiple=True,
        help="Turn off the model's own settings, or one such as suppress_tokens. May be repeated.",
    ),
    option("--json_schema", metavar="FILE", help="Write only JSON that fits the schema in this file."),
    option("--regex", metavar="PATTERN", help="Write only text that matches this."),
    # Speed and memory.
    option("--draft", metavar="MODEL|lookup", help="Guess ahead with a smaller model, or from the text so far."),
    _whole("--batch_size", help="Prompts that run at a time.  [default: 16]"),
    _whole("-c", "--ctx_size", kind=COUNT, help="The context in tokens.  [default: the model's]"),
    _whole("-b", "--prompt_chunk", "--batch_size_truncate", kind=COUNT, help="Prompt tokens per step."),
    _whole("-t", "--threads", kind=COUNT, help="Threads.  [default: the physical cores]"),
    _switch("--pin_threads", help="Keep each thread on one core."),
    option("--numa", metavar="off|interleave", default="off", help="Spread the weights over the memory nodes."),
    option("--memory_dtype", metavar="TYPE", help=f"The KV cache's type: auto, {', '.join(CACHE_TYPES)}."),
    option("--tokenizer", metavar="NAME", help="A hub id, folder or tokenizer.json, in place of the file's own."),
    option("--provider", metavar="NAME", help="For an ONNX export: ONNX Runtime's provider.  [default: cpu]"),
    option(
        "--provider_option", metavar="NAME=VALUE", multiple=True, callback=_pairs, help="A setting of that provider."
    ),
    # Output.
    json_option,
    _switch("--logprobs", help="With --json: the log-probability of each new token."),
    _switch("--prompt_logprobs", help="With --json: the log-probability of each token of the prompt."),
    _switch("--color", help="Show the prompt in colour on a terminal."),
    _switch("-v", "--verbose", help="Print the settings in use and the timings on stderr."),
    # From neural-speed.
    *(_switch(f"--memory-{kind}", help=f"The same as --memory_dtype {kind}.") for kind in ("f16", "f32", "auto")),
    _switch("--shift-roped-k", help="The same as --keep 0, unless that is given."),
    option("--model_name", metavar="NAME", help="Not needed: a model file describes its own architecture."),
]


def run_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def at_most_one(flags: Mapping[str, Any], *names: str) -> None:
    given = [name for name in names if flags[name] is not None and flags[name] != ()]
    if len(given) > 1:
        raise click.UsageError(f"Give --{given[0]} or --{given[1]}, not both.")


def load_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    at_most_one(flags, "memory_dtype", "memory_f16", "memory_f32", "memory_auto")
    if flags["model_name"] is not None:
        note("--model_name is not needed: a model file describes its own architecture.")
    shorthand = next((kind for kind in ("f16", "f32") if flags[f"memory_{kind}"]), "auto")
    memory_dtype = shorthand if flags["memory_dtype"] is None else flags["memory_dtype"]
    return {
        "threads": flags["threads"],
        "context_length": flags["ctx_size"],
        "prompt_chunk": flags["prompt_chunk"],
        "memory_dtype": choose("memory_dtype", memory_dtype, ("auto", *CACHE_TYPES)),
        "pin_threads": bool(flags["pin_threads"]),
        "allow_special_tokens": bool(flags["allow_special_tokens"]),
        "numa": choose("numa", flags["numa"], NUMA_MODES),
        "provider": flags["provider"],
        "provider_options": flags["provider_option"],
    }


def generation_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Checked as far as they can be without the model, which may take long to fetch. `draft` is still a name."""
    at_most_one(flags, "n_predict", "max_new_tokens", "max_length")
    options = {name: flags[name] for name in GenerationOptions.__annotations__ if flags.get(name) not in (None, (), [])}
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


def _read_schema(name: str) -> Any:
    if name.lstrip().startswith("{"):
        return name
    try:
        return checked_value("json_schema", "\n".join(read_lines(Path(name))))
    except OptionError as error:
        raise InputError(f"{name} cannot be used: {error}") from None
