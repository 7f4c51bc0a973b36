"""ns-run: reads the flags and prompts, loads the model, and then generates, chats or transcribes."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from nspeed import ir
from nspeed.api.load import FALLBACK_MODEL, fallback_path, load
from nspeed.cli.common import note, print_json, profile_lines, progress_bar
from nspeed.cli.loading import ParallelCommand
from nspeed.cli.run.batch import read_batch
from nspeed.cli.run.flags import generation_options, load_options, run_flags, take_arguments
from nspeed.cli.run.interactive import converse
from nspeed.cli.run.media_inputs import prompts_for_media, read_images, sounds_for_prompts, take_recordings
from nspeed.cli.run.output import Report, generate, note_limits, note_repeats, transcribe
from nspeed.cli.run.prompts import is_chat, prepare_prompts, prompts_from_flags
from nspeed.formats.source import Progress
from nspeed.paths import newest_first
from nspeed.runtime.model import Model
from nspeed.runtime.options import CHAT_OPTIONS, DRAFT_MODES, UNTIL_THE_END, Options


@click.command(
    "run",
    cls=ParallelCommand,
    examples=[
        'nspeed run HuggingFaceTB/SmolLM2-360M-Instruct:int8 "Why is the sky blue?"',
        "nspeed run model.gguf                        # a conversation",
        'ns-run -m model.gguf -p "Once upon a time" --temperature 0.8',
        'ns-run -m model.gguf --chat -f mail.csv --prompt_template "Classify: {Body}" -o results.csv',
    ],
)
@run_flags
def command(**flags: Any) -> None:
    """Generate text from prompts, or hold a conversation.

    MESSAGE gets one answer, and MODEL alone starts a conversation. -p continues raw text, and -f runs a file of
    prompts. With no model named, this runs the newest .gguf in the current folder, or else fetches a small chat model.
    """
    take_arguments(flags)
    loading, options = load_options(flags), generation_options(flags)
    take_recordings(flags)
    images, prompts = read_images(flags), prompts_from_flags(flags) if flags["output"] is None else []
    if flags["image_size"] is not None:
        options["image_size"] = flags["image_size"]
    system_messages = [] if flags["system"] is None else [{"role": "system", "content": flags["system"]}]
    profiled = os.environ.get("NEURAL_SPEED_VERBOSE") in ("0", "1", "2")
    verbose = flags["verbose"] or profiled

    with ExitStack() as stack:
        batch = None if flags["output"] is None else stack.enter_context(read_batch(flags))
        started = time.perf_counter()
        with progress_bar("Preparing the model") as progress:
            name, is_fallback = _model_name(flags["model"], progress)
            model = stack.enter_context(load(name, progress=progress, **loading))
            model.engine.require(ir.LOGITS)
            if options.get("draft", "auto") not in DRAFT_MODES:
                draft = load(
                    options["draft"], threads=flags["threads"], tokenizer=flags["tokenizer"], progress=progress
                )
                options["draft"] = stack.enter_context(draft)
        report, engine = Report(time.perf_counter() - started, flags["as_json"]), model.engine
        seconds = stack.enter_context(engine.profile()) if profiled else {}
        if verbose:
            ranks = f"{engine.ranks} ranks of " if engine.ranks > 1 else ""
            note(
                f"{name}: {engine.isa} kernels, {ranks}{engine.threads} threads, "
                f"a context of {engine.context_length} tokens in {engine.memory_dtype}"
            )
        if images:
            model.media.require("image")
        chat = flags["chat"] or is_fallback or bool(system_messages or options.keys() & CHAT_OPTIONS)
        if batch:
            if model.speech:
                raise click.UsageError("This model transcribes speech, and -o writes rows of prompts. Use > FILE.")
            if not chat:
                _check_plain_prompts([batch.first_prompt], model, flags)
            batch.run(model, system_messages if chat else None, options | ({"images": images} if images else {}))
        elif model.speech:
            if flags["allow_special_tokens"] or (flags["encoding"] is not None and not prompts):
                flag = "allow_special_tokens" if flags["allow_special_tokens"] else "encoding"
                raise click.UsageError(f"--{flag} has no text to apply to in this transcription. Leave it out.")
            for results in transcribe(model, prompts, options, flags):
                report.add(results)
        elif flags["interactive"]:
            out = sys.stderr if flags["as_json"] else sys.stdout
            for result in converse(
                model, prompts, system_messages, _until_the_end(options), out, images, flags["encoding"]
            ):
                report.add([result])
        else:
            media = {"images": images, "audio": sounds_for_prompts(model, flags)}
            if flags["inputs_embeds"] is None:
                prompts = prompts or prompts_for_media(model, flags)
                if not chat:
                    _check_plain_prompts(prompts, model, flags)
                has_media, system = any(media.values()), system_messages if chat else None
                prompts = prepare_prompts(prompts, model, system, flags["pad_token_id"], has_media)
                note_repeats(prompts, options)
                asks_about_media = has_media and model.tokenizer.chat_template is not None
                if len(prompts) == 1 and (is_chat(prompts[0]) or asks_about_media):
                    options = _until_the_end(options)
            else:
                report.prompt_tokens = sum(map(len, prompts))  # Embeddings have no ids for it to count.
            for results in generate(model, prompts, options, flags, media):
                report.add(results)
            if options.get("max_new_tokens") != 0:
                note_limits(report.finish_reasons, engine.context_length)

    if flags["as_json"]:
        print_json(report.document())
    if verbose:
        queued = len(prompts) > options.get("batch_size", Options.batch_size)
        note("\n".join(report.lines(queued) + profile_lines(seconds)))
    report.check_complete()


def _until_the_end(options: dict[str, Any]) -> dict[str, Any]:
    """A person can stop a reply that loops. In a batch nobody watches, so that keeps a limit."""
    return options if options.keys() & {"max_new_tokens", "max_length"} else options | {"max_new_tokens": UNTIL_THE_END}


def _check_plain_prompts(prompts: Sequence[Any], model: Model, flags: Mapping[str, Any]) -> None:
    if flags["images"] or flags["audio"] or any(map(is_chat, prompts)):
        return
    if flags["allow_special_tokens"] and flags["prompt_template"] is None:
        raise click.UsageError("--allow_special_tokens applies only to chats. Plain text always has them.")
    if model.tokenizer.chat_template is not None and isinstance(prompts[0], str):
        note("The model continues this text as it is. To have it answered as a message, add --chat.")


def _model_name(name: str | None, progress: Progress | None) -> tuple[str, bool]:
    """The model to run, and whether it is the fallback chat model."""
    if name is not None:
        return name, False
    if files := newest_first(Path()):
        note(f"Using {files[0]}, the newest model in this folder.")
        return str(files[0]), False
    note(f"Using {FALLBACK_MODEL} as a chat, since this folder has no .gguf file. -m names another model.")
    return str(fallback_path(progress)), True
