"""Turns a folder or a hub id into a folder on this machine that has every file that conversion reads."""

import logging
import os
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TypeVar

from nspeed.convert.config import CONFIG_NAME, Config, read_config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.files import open_file
from nspeed.convert.lora.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nspeed.convert.nearest import as_family, require_family
from nspeed.convert.readers import shards
from nspeed.convert.retrieval.pipeline import (
    MODEL_SETTINGS,
    MODULES_FILE,
    TRANSFORMER_SETTINGS,
    WEIGHT_FILES,
    Module,
    read_modules,
)
from nspeed.convert.side_files import PROCESSOR_FILES
from nspeed.convert.tokenizer.hf_tokenizer import OWN_VOCABULARIES, TOKENIZER_PATTERNS, VOCABULARIES
from nspeed.errors import CheckpointError, OptionError
from nspeed.paths import PathLike
from nspeed.utils.hub import HUB_ID, MODEL, Snapshot, hub_errors, read_snapshot

log = logging.getLogger("nspeed")

_T = TypeVar("_T")


def checkpoint_folder(
    model: PathLike,
    *,
    revision: str | None = None,
    token: str | None = None,
    config_file: PathLike | None = None,
    like: str | None = None,
) -> Path:
    """A folder as it is, or a hub model's folder with only the files that conversion reads."""
    if folder := local_folder(model, revision):
        _refuse_adapter(model, [name for name in (CONFIG_NAME, ADAPTER_CONFIG) if (folder / name).exists()])
        return folder
    return from_hub(model, revision, token, partial(fetch_checkpoint, model, config_file, like=like))


def adapter_folder(adapter: PathLike, token: str | None = None, revision: str | None = None) -> Path:
    """A LoRA adapter's folder as it is, or that of one on the hub, with the files that were saved beside it."""

    def fetch(snapshot: Snapshot) -> Path:
        snapshot.expect(ADAPTER_CONFIG in snapshot.files, ADAPTER_CONFIG)
        snapshot.expect(snapshot.files.intersection(ADAPTER_WEIGHTS), "the weights")
        if ADAPTER_CONFIG not in snapshot.files:
            raise CheckpointError(f"{adapter} has no {ADAPTER_CONFIG}, so it is no PEFT adapter. Give --lora one.")
        return snapshot.fetch(*_side_files(snapshot), *_adapter_files(snapshot, ""))

    if os.path.isdir(adapter) and (folder := local_folder(adapter, revision)):  # noqa: PTH112
        return folder
    if os.path.isfile(adapter) or not isinstance(adapter, str) or not HUB_ID.fullmatch(adapter):  # noqa: PTH113
        raise CheckpointError(f"'{adapter}' is not a folder. Give --lora the one with {ADAPTER_CONFIG}, or a hub id.")
    return from_hub(adapter, revision, token, fetch)


def tokenizer_folder(source: PathLike, token: str | None) -> Path | None:
    """A folder as it is, or a hub model's with its config.json and its tokenizer's files. None if it has no such."""

    def fetch(snapshot: Snapshot) -> Path | None:
        snapshot.expect(matching(snapshot.files, VOCABULARIES), "the tokenizer")
        names = _side_files(snapshot, PROCESSOR_FILES)
        return snapshot.fetch(*snapshot.files & {CONFIG_NAME}, *names) if names else None

    return local_folder(source, None) or from_hub(source, None, token, fetch)


def from_hub(repo: object, revision: str | None, token: str | None, read: Callable[[Snapshot], _T]) -> _T:
    with hub_errors(MODEL, str(repo), revision):
        return read_snapshot(MODEL, str(repo), revision, token, read)


def fetch_checkpoint(repo: object, config_file: PathLike | None, snapshot: Snapshot, like: str | None = None) -> Path:
    files = snapshot.files
    _refuse_adapter(repo, files)
    if (modules := _fetch_pipeline(snapshot)) and modules[0].path:
        return snapshot.fetch(*matching(files, [f"{modules[0].path}/*"]))
    snapshot.expect(config_file or CONFIG_NAME in files, CONFIG_NAME)
    if config_file is None and CONFIG_NAME not in files:
        raise CheckpointError(f"{repo} has no {CONFIG_NAME}, so it is no transformers checkpoint. Name one that is.")
    config = read_config(snapshot.fetch(*files & {CONFIG_NAME}), config_file)
    # Refuse what is not supported before fetching gigabytes.
    require_family(as_family(config, like), partial(_listed_tensors, repo, config, snapshot))
    tensor_map = tensor_map_for(as_family(config, like))
    snapshot.expect(matching(files, VOCABULARIES), "the tokenizer")
    takes_media = tensor_map.media or tensor_map.speech
    snapshot.expect(not takes_media or matching(files, ["*processor_config.json"]), "the processor's config")
    snapshot.fetch(*_side_files(snapshot, () if takes_media else PROCESSOR_FILES))
    snapshot.fetch(*files.intersection(shards.SETTINGS_FILES))
    snapshot.fetch(*_adapter_files(snapshot, ""))
    for name in tensor_map.adapter_folders.values():
        snapshot.expect(matching(files, [f"{name}/adapter_model.*"]), f"the adapter in {name}/")
        snapshot.fetch(*_adapter_files(snapshot, f"{name}/"))
    try:
        entry = shards.entry_file(files, config, repo)
    except CheckpointError:
        snapshot.expect(False, "the weights")
        raise
    names = shards.shard_names(snapshot.fetch(entry), entry)
    if missing := sorted(set(names) - files):
        snapshot.expect(False, missing[0])
        raise CheckpointError(f"{repo} lacks {missing[0]}, which its {entry} names. Try another revision.")
    # Weights in the other format are a copy for older programs. Those in the same format may be a different model.
    others = shards.rival_files(files, entry, names, config)
    if skipped := [name for name in others if Path(name).suffix != Path(names[0]).suffix]:
        log.info("%s also has weights in %s. As in transformers, those of %s are used.", repo, skipped[0], entry)
    return snapshot.fetch(*names, *(name for name in others if name not in skipped))


def _fetch_pipeline(snapshot: Snapshot) -> list[Module]:
    """The files of sentence-transformers. A module that we lack is refused before any weights are fetched."""
    if MODULES_FILE not in snapshot.files:
        return []
    modules = read_modules(
        snapshot.fetch(*matching(snapshot.files, (MODULES_FILE, MODEL_SETTINGS, TRANSFORMER_SETTINGS)))
    )
    for module in modules[1:]:
        config, *weights = (f"{module.path}/{name}" for name in (CONFIG_NAME, *WEIGHT_FILES))
        weights = [name for name in weights if name in snapshot.files]
        snapshot.expect(config in snapshot.files or not module.needs_config, config)
        snapshot.expect(weights or not module.has_weights, f"the weights in {module.path}/")
        snapshot.fetch(*snapshot.files & {config}, *weights[:1])
    return modules


def _listed_tensors(repo: object, config: Config, snapshot: Snapshot) -> Collection[str]:
    """The names in the index of the shards. A lone file has none."""
    entry = shards.entry_file(snapshot.files, config, repo)
    return shards.weight_map(snapshot.fetch(entry) / entry) if entry.endswith(".json") else ()


def _side_files(snapshot: Snapshot, unread: Iterable[str] = ()) -> list[str]:
    """The tokenizer's and the processor's files. In an outage, the cache may lack those that conversion does not read
    and that transformers does not download.
    """
    if snapshot.download:
        return matching(snapshot.files, TOKENIZER_PATTERNS)
    spare = {*unread, *(VOCABULARIES if "tokenizer.json" in snapshot.files else ())}
    return matching(
        snapshot.files, {*TOKENIZER_PATTERNS} - spare | {"tokenizer.json", "tokenizer.*.json", *OWN_VOCABULARIES}
    )


def _adapter_files(snapshot: Snapshot, start: str) -> list[str]:
    weights = [start + name for name in ADAPTER_WEIGHTS if start + name in snapshot.files]
    return [start + ADAPTER_CONFIG, *weights[:1]] if start + ADAPTER_CONFIG in snapshot.files else []


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def _refuse_adapter(model: object, names: Collection[str]) -> None:
    if ADAPTER_CONFIG in names and CONFIG_NAME not in names:
        raise CheckpointError(f"{model} is an adapter, not a whole model. Give it to --lora of ns-convert BASE_MODEL.")


def local_folder(model: PathLike, revision: str | None) -> Path | None:
    """The folder that `model` names, or None if it can only be a hub id."""
    # Unlike Path's, these checks take "" and over-long names for paths that do not exist.
    if os.path.isdir(model):  # noqa: PTH112
        if revision is not None:
            raise OptionError(f"--revision is for hub models, and {model} is a folder.")
        return Path(model)
    if os.path.isfile(model):  # noqa: PTH113
        with open_file(Path(model)) as file:
            if file.read(4) == b"GGUF":
                raise CheckpointError(f"{model} is already a GGUF file. Give it to ns-quantize or ns-run.")
        raise CheckpointError(f"{model} is a file. Name the checkpoint's folder, which holds {CONFIG_NAME}.")
    if not isinstance(model, str) or not HUB_ID.fullmatch(model) or model.endswith((".gguf", ".safetensors", ".bin")):
        raise CheckpointError(f"'{model}' does not exist. Name a checkpoint's folder, or a hub id such as owner/name.")
    return None
