"""Gets the file for a model's name: fetches a ready one, or makes it once, in the cache."""

import logging
from pathlib import Path

from nspeed.api.convert import convert_model
from nspeed.api.hub_gguf import fetch_gguf
from nspeed.api.naming import Checkpoint, identify, own_tag, tag_options
from nspeed.api.quantize import write_quantized
from nspeed.api.saving import save_exact
from nspeed.convert import open_checkpoint
from nspeed.convert.cached import adapter_identity, cached_conversion
from nspeed.convert.llama_cpp_notes import without_notes
from nspeed.errors import CheckpointError
from nspeed.formats.source import Progress
from nspeed.model_cache import Record, cache_folder, entries
from nspeed.paths import ModelName, PathLike, split_name
from nspeed.utils.hub import one_lookup
from nspeed.utils.system import thread_count

log = logging.getLogger("nspeed")


@one_lookup()
def prepared_file(
    model: PathLike, revision: str | None, token: str | None, threads: int | None, progress: Progress | None
) -> Path:
    name = split_name(model, revision)
    try:
        return _current_file(model, revision, token, threads, progress)
    except CheckpointError as error:
        if not (name.is_on_hub and (kept := _made_earlier(name))):
            raise
        log.warning("The file that was made of %s earlier is used, and may be out of date: %s", model, error)
        return kept


def _current_file(
    model: PathLike, revision: str | None, token: str | None, threads: int | None, progress: Progress | None
) -> Path:
    name, found = split_name(model, revision), identify(model, revision, token)
    if not isinstance(found, Checkpoint):
        return fetch_gguf(found, token)
    base, lora, tag = found.model, found.lora, found.tag

    @without_notes()
    def build(path: Path, commit: str | None) -> None:
        log.info("%s %s, once, into %s.", "Converting" if tag in (None, "f32") else "Quantizing", model, cache_folder())
        if tag is None:
            opened = open_checkpoint(base, revision=commit, token=token, lora=lora, allow_quantized=True)
            save_exact(path, opened, thread_count(threads), progress)
        elif tag == "f32":
            convert_model(
                base, path, outtype="f32", threads=threads, revision=commit, token=token, lora=lora, progress=progress
            )
        else:
            options = tag_options(tag)
            write_quantized(
                base, path, options, threads=threads, revision=commit, token=token, lora=lora, progress=progress
            )

    source = str(name.source if name.is_on_hub else Path(name.source).resolve())
    record = Record(source, tag, name.revision, base=None if lora is None else str(base))
    return cached_conversion(
        base,
        tag or "exact",
        tag or "exact",
        build,
        revision=found.revision,
        token=token,
        record=record,
        adapter_state="" if lora is None else adapter_identity(lora, token),
    )


def _made_earlier(name: ModelName) -> Path | None:
    """A checkpoint may be deleted once its small file is made."""
    wanted = name.source, name.tag and own_tag(name.tag), name.revision
    made = (one for one in entries() if not one.record.hub_files and name.file is None)
    return next((one.file for one in made if (one.record.source, one.record.tag, one.record.revision) == wanted), None)
