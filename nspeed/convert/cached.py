"""Tells when a checkpoint has changed, so that a cached conversion of it is made again."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nspeed import model_cache
from nspeed.convert.config import CONFIG_NAME, read_config
from nspeed.convert.hub import adapter_folder, fetch_checkpoint, from_hub, local_folder, matching
from nspeed.convert.readers import shards
from nspeed.convert.retrieval.pipeline import (
    read_modules,
)
from nspeed.convert.tokenizer.hf_tokenizer import TOKENIZER_PATTERNS
from nspeed.errors import CheckpointError
from nspeed.paths import ADAPTER_FILES, PathLike, model_name
from nspeed.utils.hub import Snapshot, snapshot_root

# Model cards, results, and copies of the model for other programs. Any other file may bear on the conversion.
_BESIDE_THE_MODEL = (
    *(".*", "license*", "notice*", "onnx/*", "openvino/*", "runs/*", "*.gguf", "*.onnx", "*.onnx_data"),
    *("*.md", "*.pdf", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.ipynb", "*.csv", "*.jsonl", "*.log"),
)


class State(NamedTuple):
    identity: str  # It changes whenever the checkpoint does.
    commit: str | None = None
    contents: str | None = None  # As in a `Record`, if the hub tells the files' hashes.


def cached_conversion(
    model: PathLike,
    suffix: str,
    settings: str,
    build: Callable[[Path, str | None], object],
    *,
    revision: str | None = None,
    token: str | None = None,
    record: model_cache.Record | None = None,
    adapter_state: str = "",
) -> Path:
    """The file in our cache that `build(path, revision)` makes of the checkpoint as it is at present.

    With an adapter, `record` names that, and `adapter_state` is its identity.
    """
    folder = local_folder(model, revision)
    record = record or model_cache.Record(str(folder.resolve() if folder else model), suffix, revision)
    name, key = f"{model_name(record.source)}-{suffix}", [record.source, record.revision, settings]
    earlier = model_cache.entry_for(name, key).record

    def filed_under(state: State) -> str:
        """A commit that changed nothing of the model counts as the one that the file was made from."""
        return earlier.commit if earlier.commit and state.contents == earlier.contents else state.identity

    state = checkpoint_state(model, revision, token)
    if not folder and not model_cache.has_file(name, key, filed_under(state) + adapter_state):
        # The hub may move on or go away meanwhile, so the file is made from, and filed under, what was fetched.
        state = from_hub(model, revision, token, partial(_fetched_state, model))
        revision = state.commit
    identity = filed_under(state)
    record = replace(record, commit=identity, contents=state.contents) if state.contents else record
    return model_cache.cached_file(
        name, key, identity + adapter_state, lambda path: build(path, revision), record=record
    )


def checkpoint_state(model: PathLike, revision: str | None = None, token: str | None = None) -> State:
    """It downloads nothing."""

    def read(snapshot: Snapshot) -> State:
        return _listed_state(snapshot) if snapshot.download else _fetched_state(model, snapshot)

    folder = local_folder(model, revision)
    return State(_folder_identity(folder)) if folder else from_hub(model, revision, token, read)


def _listed_state(snapshot: Snapshot) -> State:
    hashes = {name: snapshot.hashes.get(name) for name in sorted(snapshot.files) if _bears_on_model(name)}
    contents = hashlib.sha256(ascii(hashes).encode()).hexdigest() if all(hashes.values()) else None
    return State(snapshot.folder.name, snapshot.folder.name, contents)


def _bears_on_model(name: str) -> bool:
    return not matching([name.lower()], _BESIDE_THE_MODEL)


def _fetched_state(repo: object, snapshot: Snapshot) -> State:
    """The commit serves as the identity only once all its files are downloaded."""
    folder = fetch_checkpoint(repo, None, snapshot)
    is_whole = snapshot.is_listed and all((folder / n).is_file() for n in matching(snapshot.files, TOKENIZER_PATTERNS))
    return _listed_state(snapshot) if is_whole else State(_folder_identity(folder), folder.name)


def _folder_identity(folder: Path) -> str:
    try:
        found = {path for pattern in (ADAPTER_FILES, *TOKENIZER_PATTERNS) for path in folder.glob(pattern)}
        with suppress(CheckpointError):  # Conversion will say what is wrong.
            found.update(path for module in read_modules(folder) for path in module.folder.glob("*"))
            found.update(shards.weight_files(folder, read_config(folder)))
        paths = sorted(path for path in {*found, *folder.iterdir()} if path.is_file() and _bears_on_model(path.name))
        files = [(str(path.relative_to(folder)), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error.strerror}.") from None
    # In the hub's cache, the commits that have a file in common link to one copy of it.
    place = folder.parent if snapshot_root(folder / CONFIG_NAME) == folder else folder
    return hashlib.sha256(ascii((str(place.resolve()), files)).encode()).hexdigest()


def adapter_identity(adapter: PathLike, token: str | None) -> str:
    """A string that changes whenever the adapter does."""
    return _folder_identity(adapter_folder(adapter, token))
