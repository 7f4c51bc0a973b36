"""Turns a folder or a hub id into a folder on this machine. huggingface_hub is imported only for a hub id."""

import hashlib
import logging
import os
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from nspeed.convert.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nspeed.convert.config import CONFIG_NAME, read_config
from nspeed.convert.families import layout_for
from nspeed.convert.files import open_file
from nspeed.convert.shards import SETTINGS_FILES, entry_file, shard_names
from nspeed.convert.tokenizer_files import OWN_VOCABULARIES
from nspeed.errors import CheckpointError, OptionError, hub_transport_error

logger = logging.getLogger("nspeed")

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_TIMEOUT_S = 10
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


def _refuse_adapter(model: object, names: Container[str]) -> None:
    if ADAPTER_CONFIG in names and CONFIG_NAME not in names:
        raise CheckpointError(f"{model} is an adapter, not a whole model. Give it to --lora of ns-convert BASE_MODEL.")


def adapter_folder(adapter: str | PathLike[str], token: str | None = None) -> Path:
    """A LoRA adapter's folder as it is, or that of one on the hub, with its tokenizer's files."""
    if os.path.isdir(adapter):  # noqa: PTH112
        return Path(adapter)
    if os.path.isfile(adapter) or not isinstance(adapter, str) or not _HUB_ID.fullmatch(adapter):  # noqa: PTH113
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
        found = [*folder.iterdir(), *folder.glob("*-lora/adapter_*")]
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
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model) or model.endswith((".gguf", ".safetensors", ".bin")):
        raise CheckpointError(f"'{model}' does not exist. Name a checkpoint's folder, or a hub id such as owner/name.")
    return None


def look_up(repo: str, revision: str | None, token: str | None, config_name: str = CONFIG_NAME) -> _Snapshot:
    import huggingface_hub as hub
    from huggingface_hub import errors

    with _explained(repo, revision):
        try:
            info = hub.model_info(repo, revision=revision, token=token, timeout=_TIMEOUT_S)
        except (errors.HFValidationError, errors.RevisionNotFoundError):
            raise
        except (OSError, hub_transport_error()):
            config = hub.try_to_load_from_cache(repo, config_name, revision=revision)
            if not isinstance(config, str):
                raise
            logger.info("The hub is not available for %s, so the copy in its cache is used.", repo)
            folder = Path(config).parent
            return _Snapshot(folder.name, frozenset(), folder)
    return _Snapshot(str(info.sha), frozenset(file.rfilename for file in info.siblings or ()))


def download(repo: str, name: str, revision: str | None, token: str | None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    with _explained(repo, revision):
        try:
            return Path(hub.hf_hub_download(repo, name, revision=revision, token=token))
        except errors.RemoteEntryNotFoundError:
            raise CheckpointError(f"{repo} lacks {name} on the hub. Try another --revision.") from None


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{repo} is gated. Accept its terms on its hub page, then give --token or run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{repo} is neither a folder here nor a model on the hub. Check the name; a private model needs --token."
        ) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit hash.") from None
    except errors.HfHubHTTPError as error:
        raise CheckpointError(
            f"{repo} is not a folder here, and the hub answered with status {error.response.status_code}. "
            "Check the name and the token, or try again later."
        ) from None
    except (hub_transport_error(), errors.LocalEntryNotFoundError, ConnectionError, TimeoutError):
        raise CheckpointError(
            f"{repo} is not a folder here or in the hub's cache, and the hub cannot be reached. "
            "Check the connection and HF_HUB_OFFLINE."
        ) from None
    except OSError as error:
        raise CheckpointError(f"{repo} could not be downloaded: {error}.") from None
