"""What models and data sets share in reaching the hub: names, downloads, and a message for each way to fail.

huggingface_hub is imported only when the hub is asked.
"""

import errno
import glob
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nspeed.errors import CheckpointError, Error, InputError

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
TIMEOUT_S = 10

_shows_bars = ContextVar("shows_bars", default=False)


@dataclass(frozen=True)
class Kind:
    """A kind of repository, in the words of the messages."""

    repo_type: str
    noun: str
    local: str  # What the same name would be on this machine.
    login: str
    error: type[Error]


MODEL = Kind("model", "model", "folder", "give --token or run `hf auth login`", CheckpointError)
DATA_SET = Kind("dataset", "data set", "file", "run `hf auth login`", InputError)


@contextmanager
def download_bars() -> Iterator[None]:
    """Lets downloads draw their bars on a terminal. Outside a command they draw none: stderr is the app's."""
    previous = _shows_bars.set(True)
    try:
        yield
    finally:
        _shows_bars.reset(previous)


def download(kind: Kind, repo: str, name: str, revision: str | None, token: str | None = None) -> Path:
    """The file in the hub's cache."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    started, bar = time.time(), None if _shows_bars.get() else _hidden_bar()
    with explained(kind, repo, revision):
        try:
            path = hub.hf_hub_download(
                repo, name, repo_type=kind.repo_type, revision=revision, token=token, tqdm_class=bar
            )
        except errors.RemoteEntryNotFoundError:
            raise kind.error(f"{repo} lacks {name} on the hub. Try another revision.") from None
    _remove_killed_downloads(Path(path).resolve(), started)
    return Path(path)


def _hidden_bar() -> Any:
    """The hub's own switch is for the whole process, so it would hide the app's bars too."""
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    return Hidden


def _remove_killed_downloads(blob: Path, before: float) -> None:
    """The hub's client gives each attempt a file of its own, and never looks at it again."""
    for leftover in blob.parent.glob(f"{glob.escape(blob.name)}.*.incomplete"):
        with suppress(OSError):
            if leftover.stat().st_mtime < before:
                leftover.unlink()


def cached_files(repo: str) -> Iterator[Path]:
    """What the hub's cache holds of a model or a data set of that name."""
    if HUB_ID.fullmatch(repo):
        from huggingface_hub import constants

        found = Path(constants.HF_HUB_CACHE).glob(f"*--{repo.replace('/', '--')}/snapshots/**/*")
        yield from (path for path in found if path.is_file())


def outages() -> tuple[type[Exception], ...]:
    """The failures after which the cache may answer in the hub's place."""
    return OSError, _transport_error(), json.JSONDecodeError


def _transport_error() -> type[Exception]:
    """The base error of the hub's HTTP client, which is httpx or httpx2 by version."""
    from huggingface_hub import errors

    return errors.HTTPError  # type: ignore[attr-defined]


@contextmanager
def explained(kind: Kind, repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    # Large files come through a Rust library, which raises RuntimeError.
    failures: tuple[type[Exception], ...] = (*outages(), errors.HFValidationError, RuntimeError)
    try:
        yield
    except failures as error:
        raise kind.error(f"{repo} {_problem(kind, revision, error)}") from None


def _problem(kind: Kind, revision: str | None, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"is gated. Accept its terms on its hub page, then {kind.login}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"is neither a {kind.local} here nor a {kind.noun} on the hub. "
            f"Check the name; for a private {kind.noun}, {kind.login}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision {revision!r}. Give a branch, a tag or a commit hash."
    if isinstance(error, errors.HfHubHTTPError):
        return (
            f"is not a {kind.local} here, and the hub answered with status {error.response.status_code}. "
            "Check the name and the token, or try again later."
        )
    if isinstance(error, json.JSONDecodeError):
        return (
            f"is not a {kind.local} here, and a web page answered in the hub's place. "
            "Sign in to the network, or check the proxy and HF_ENDPOINT."
        )
    if isinstance(error, (_transport_error(), errors.LocalEntryNotFoundError, ConnectionError, TimeoutError)):
        way_out = (
            "HF_HUB_OFFLINE is set: unset it." if constants.HF_HUB_OFFLINE else "Check the name and the connection."
        )
        return f"is not a {kind.local} here or in the hub's cache, and the hub cannot be reached. {way_out}"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return (
            f"does not fit on the disk of the hub's cache, {constants.HF_HUB_CACHE}. "
            "Free some space, or set HF_HUB_CACHE to a folder on another disk."
        )
    return f"could not be downloaded: {str(error).rstrip('.')}."
