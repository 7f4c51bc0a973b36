"""nspeed list, pull and rm."""

import click

from nspeed.api.cached_models import cached_models, find_cached, name_of, remove
from nspeed.api.load import model_path
from nspeed.cli.common import Command, json_option, note, print_json, print_table, progress_bar
from nspeed.cli.flags import PATH
from nspeed.cli.loading import load_flag
from nspeed.cli.model_argument import model_argument, one_model
from nspeed.formats.gguf.reader import GgufParts
from nspeed.model_cache import Entry, cache_folder
from nspeed.utils.files import size_text
from nspeed.utils.hub import cached_bytes


@click.command("list", cls=Command, examples=["nspeed list"])
@json_option
def list_command(as_json: bool) -> None:
    """List the cached models, with their sizes."""
    models = cached_models()
    if as_json:
        print_json({"cache": str(cache_folder()), "models": list(map(_fields, models))})
    elif models:
        rows = ((name_of(one), _place(one), size_text(one.own_bytes + one.hub_bytes)) for one in models)
        print_table(("Model", "Kept in", "Size"), rows, text_columns=2)
    else:
        note(f"{cache_folder()} has no models. `nspeed pull owner/name:int4` gets one.")


def _fields(entry: Entry) -> dict[str, object]:
    return {
        "name": name_of(entry),
        "revision": entry.record.revision,
        "bytes": entry.own_bytes + entry.hub_bytes,
        "path": entry.file and str(entry.file),
        "made_by_nspeed": not entry.record.hub_files,
    }


def _place(entry: Entry) -> str:
    words = ["Hugging Face's cache" if entry.record.hub_files else "nspeed's cache"]
    words += [f"revision {entry.record.revision}"] * (entry.record.revision is not None)
    return ", ".join(words + ["unfinished"] * (entry.file is None))


@click.command("pull", cls=Command, examples=["nspeed pull HuggingFaceTB/SmolLM2-360M-Instruct:int8"])
@model_argument()
@load_flag("threads")
@click.option("--revision", metavar="R", help="A branch, tag or commit on the hub.")
@click.option("--token", metavar="T", help="A hub access token.  [default: HF_TOKEN or the saved login]")
def pull_command(
    model: str | None, model_flag: str | None, threads: int | None, revision: str | None, token: str | None
) -> None:
    """Get a model ready to run offline, and print its file's path.

    MODEL is a checkpoint or an adapter, as in owner/name:int4, or a ready file, as in owner/name-GGUF:Q8_0.
    """
    if (model := one_model(model, model_flag)) is None:
        raise click.UsageError("Name a model, such as owner/name:int4 or owner/name-GGUF:Q4_K_M.")
    with progress_bar("Preparing the model") as progress:
        path = model_path(model, revision=revision, token=token, threads=threads, progress=progress)
    with GgufParts(path) as parts:
        note(f"{model} is ready ({size_text(parts.nbytes)}).")
    print(path)


@click.command("rm", cls=Command, examples=["nspeed rm HuggingFaceTB/SmolLM2-360M-Instruct:int8"])
@click.argument("models", type=PATH, metavar="MODEL...", nargs=-1)
@click.option("-m", "--model", "more", type=PATH, metavar="MODEL", multiple=True, help="Another way to give MODEL.")
def rm_command(models: tuple[str, ...], more: tuple[str, ...]) -> None:
    """Remove what nspeed made of these models.

    MODEL is a name from the list. Downloads stay in Hugging Face's cache, which other programs share.
    """
    if not models + more:
        raise click.UsageError("Name the models to remove, as `nspeed list` shows them.")
    known = cached_models()
    found = {entry.folder: entry for model in models + more for entry in find_cached(model, known)}
    for entry in found.values():
        freed = remove(entry)
        print(f"Removed {name_of(entry)}" + (f" ({size_text(freed)})" if freed else " from the list"), flush=True)
    for repo in dict.fromkeys(name for one in found.values() for name in (one.record.source, one.record.base) if name):
        if size := cached_bytes(repo):
            print(f"{size_text(size)} of {repo} stay in Hugging Face's cache. To delete: hf cache rm model/{repo}")
