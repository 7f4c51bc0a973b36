"""The cached models by their names, for listing and removing them."""

import os
from collections.abc import Sequence
from pathlib import Path

from nspeed.api.hub_gguf import with_tag
from nspeed.api.naming import own_tag
from nspeed.api.tokenizer_cache import TOKENIZER_SUFFIX, FileTokenizer
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import part_path
from nspeed.model_cache import Entry, entries
from nspeed.paths import split_name, split_tag


def name_of(entry: Entry) -> str:
    return ":".join(filter(None, [entry.record.source, entry.record.tag]))


def cached_models() -> list[Entry]:
    """Those that take room, finished or not."""
    models = (one for one in entries() if one.record.tag or not one.record.source.endswith(TOKENIZER_SUFFIX))
    return sorted((one for one in models if one.file or one.own_bytes), key=name_of)


def find_cached(model: str, among: Sequence[Entry]) -> list[Entry]:
    """A name's entries, one for each revision. The hub is not asked, and a checkpoint's folder may be gone."""
    if listed := [one for one in among if name_of(one) == model]:
        return listed
    name, (head, tag) = split_name(model), split_tag(model)
    sources = {str(name.source), os.path.realpath(name.source)}
    if tag and not os.path.lexists(model) and not name.is_on_hub:
        name, sources = name._replace(tag=tag), {os.path.realpath(head)}
    related = [one for one in among if one.record.source in sources]
    ready = [one for one in related if one.record.hub_files]
    files = list(map(_first_file, ready))
    if name.file is not None:
        files = [file for file in files if file.endswith(f"/{part_path(Path(name.file), 0).as_posix()}")]
    elif name.tag is not None:
        files = with_tag(files, name.tag)
    made = [one for one in related if not one.record.hub_files and name.file is None]
    found = [one for one in made if one.record.tag == (name.tag and own_tag(name.tag))]
    found = found or [one for one in ready if _first_file(one) in files]
    if len(set(map(name_of, found))) == 1:
        return found
    if related:
        raise ModelFileError(f"Name {model} as the cache has it: {', '.join(map(name_of, related))}.")
    whose = "is not in nspeed's cache, and only what is there is removed" if os.path.lexists(model) else "is not cached"
    raise ModelFileError(f"{model} {whose}. `nspeed list` names the cached models.")


def _first_file(entry: Entry) -> str:
    """With slashes, as on the hub."""
    return Path(entry.record.hub_files[0]).as_posix()


def remove(entry: Entry) -> int:
    """Returns the bytes that this frees. Nothing in Hugging Face's cache is touched."""
    parts = [entry]
    if entry.record.hub_files and (tokenizer := FileTokenizer(Path(entry.record.hub_files[0])).entry).folder.is_dir():
        parts.append(tokenizer)
    freed = sum(one.own_bytes for one in parts)
    for one in parts:
        one.remove()
    return freed
