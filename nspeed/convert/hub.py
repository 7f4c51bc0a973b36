"""Turns a folder or a hub id into a folder on this machine. huggingface_hub is imported only for a hub id."""

import hashlib
import logging
import os
from collections.abc import Container
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from nspeed import hub_client
from nspeed.convert.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nspeed.convert.config import CONFIG_NAME, read_config
from nspeed.convert.families import layout_for
from nspeed.convert.files import open_file
from nspeed.convert.shards import SETTINGS_FILES, entry_file, shard_names, weight_files
from nspeed.convert.tokenizer_files import OWN_VOCABULARIES
from nspeed.errors import CheckpointError, OptionError
from nspeed.hub_client import HUB_ID, MODEL
from nspeed.paths import ADAPTER_FILES

logger = logging.getLogger("nspeed")

TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    *OWN_VOCABULARIES,
)


@dataclass(frozen=True)
class _Snapshot:
    """One commit of a hub model. `cached` is its folder in the hub's cache if the hub could not be asked."""

    commit: str
    files: frozenset[str]
    cached: Path | None = None


def checkpoint_folder(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    token: str | None = None,
    config_file: str | PathLike[str] | None = None,
) -> Path:
    """A folder as it is, or a hub model's folder with only the files that conversion reads."""
    if folder := local_folder(model, revision):
        _refuse_adapter(model, [name for name in (CONFIG_NAME, ADAPTER_CONFIG) if (folder / name).exists()])
        return folder
    repo = str(model)
    snapshot = look_up(repo, revision, token)
    if snapshot.cached:
        _check_downloaded(repo, snapshot.cached)
        return snapshot.cached
    _refuse_adapter(model, snapshot.files)
    if CONFIG_NAME not in snapshot.files:
        raise CheckpointError(f"{repo} has no {CONFIG_NAME}, so it is no transformers checkpoint. Name one that is.")
    # Asking by the revision's name, not by its commit, is what lets the cache answer for that name offline.
    folder = download(repo, CONFIG_NAME, revision, token).parent
    layout = layout_for(read_config(folder, config_file))  # Refuse what is not supported before fetching gigabytes.
    entry = entry_file(snapshot.files, repo)
    adapters = (
        f"{one}/{name}" for one in layout.adapter_folders.values() for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
    )
    for name in sorted(snapshot.files.intersection([*TOKENIZER_FILES, *SETTINGS_FILES, *adapters])):
        download(repo, name, folder.name, token)
    for name in shard_names(download(repo, entry, folder.name, token)):
        download(repo, name, folder.name, token)
    return folder


def _check_downloaded(repo: str, folder: Path) -> None:
    """The cache also answers for a download that was stopped, or that the hub refused after the config."""
    try:
        weight_files(folder)
    except CheckpointError:
        raise CheckpointError(
            f"The hub's cache holds only a part of {repo}, and the hub is not available for the rest. "
            "Check the connection, the token and HF_HUB_OFFLINE."
        ) from None


def _refuse_adapter(model: object, names: Container[str]) -> None:
    if ADAPTER_CONFIG in names and CONFIG_NAME not in names:
        raise CheckpointError(f"{model} is an adapter, not a whole model. Give it to --lora of ns-convert BASE_MODEL.")


def adapter_folder(adapter: str | PathLike[str], token: str | None = None) -> Path:
    """A LoRA adapter's folder as it is, or that of one on the hub, with its tokenizer's files."""
    if os.path.isdir(adapter):  # noqa: PTH112
        return Path(adapter)
    if os.path.isfile(adapter) or not isinstance(adapter, str) or not HUB_ID.fullmatch(adapter):  # noqa: PTH113
        raise CheckpointError(f"'{adapter}' is not a folder. Give --lora the one with {ADAPTER_CONFIG}, or a hub id.")
    snapshot = look_up(adapter, None, token, ADAPTER_CONFIG)
    if snapshot.cached:
        return snapshot.cached
    if ADAPTER_CONFIG not in snapshot.files:
        raise CheckpointError(f"{adapter} has no {ADAPTER_CONFIG}, so it is no PEFT adapter. Give --lora one that is.")
    folder = download(adapter, ADAPTER_CONFIG, None, token).parent
    weights = [name for name in ADAPTER_WEIGHTS if name in snapshot.files]
    for name in (*sorted(snapshot.files.intersection(TOKENIZER_FILES)), *weights[:1]):
        download(adapter, name, folder.name, token)
    return folder


def checkpoint_identity(model: str | PathLike[str], *, revision: str | None = None, token: str | None = None) -> str:
    """A string that changes whenever the checkpoint does. It downloads nothing."""
    folder = local_folder(model, revision)
    if folder is None:
        return look_up(str(model), revision, token).commit
    try:
        # A model file that is written beside the checkpoint is no change to it.
        found = [*folder.iterdir(), *folder.glob(ADAPTER_FILES)]
        paths = sorted(path for path in found if path.is_file() and path.suffix != ".gguf")
        files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error.strerror}.") from None
    return hashlib.sha256(ascii((str(folder.resolve()), files)).encode()).hexdigest()


def local_folder(model: str | PathLike[str], revision: str | None) -> Path | None:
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


def look_up(repo: str, revision: str | None, token: str | None, config_name: str = CONFIG_NAME) -> _Snapshot:
    import huggingface_hub as hub
    from huggingface_hub import errors

    with hub_client.explained(MODEL, repo, revision):
        try:
            info = hub.model_info(repo, revision=revision, token=token, timeout=hub_client.TIMEOUT_S)
        except (errors.HFValidationError, errors.RevisionNotFoundError):
            raise
        except hub_client.outages():
            config = hub.try_to_load_from_cache(repo, config_name, revision=revision)
            if not isinstance(config, str):
                raise
            logger.info("The hub is not available for %s, so the copy in its cache is used.", repo)
            folder = Path(config).parent
            return _Snapshot(folder.name, frozenset(), folder)
    return _Snapshot(str(info.sha), frozenset(file.rfilename for file in info.siblings or ()))


def download(repo: str, name: str, revision: str | None, token: str | None) -> Path:
    return hub_client.download(MODEL, repo, name, revision, token)
