"""Snapshots of models and data sets on the Hugging Face Hub: which one to read, and a message for each way to fail.

huggingface_hub lists, downloads and retries. It is imported only when the hub is asked.
"""

import errno
import functools
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from nspeed.errors import CheckpointError, Error, InputError

log = logging.getLogger("nspeed")

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
PARQUET_BRANCH = "refs/convert/parquet"  # Where the hub keeps a Parquet copy of each public data set.
_TIMEOUT_S = 10

_shows_bars = ContextVar("shows_bars", default=False)
_lookups: ContextVar[dict[object, Any] | None] = ContextVar("lookups", default=None)
_T = TypeVar("_T")


@dataclass(frozen=True)
class RepoKind:
    """Models or data sets, with the words that error messages use for them."""

    repo_type: str
    noun: str
    local: str  # What the same name would be on this machine.
    login: str
    error: type[Error]


MODEL = RepoKind("model", "model", "folder", "give --token or run `hf auth login`", CheckpointError)
DATA_SET = RepoKind("dataset", "data set", "file", "run `hf auth login`", InputError)


class _IncompleteError(ConnectionError):
    """In an outage, a cached snapshot lacks what the message names."""


@dataclass(frozen=True)
class Snapshot:
    """A commit's folder in the hub's cache. `download` is None in an outage.

    If `is_listed`, `files` names every file of the commit. A cache may have no listing, and then it names those in
    the folder.
    """

    folder: Path
    files: frozenset[str]
    is_listed: bool = True
    download: Callable[[str], None] | None = None
    hashes: Mapping[str, str | None] = field(default_factory=dict)

    def fetch(self, *names: str) -> Path:
        """The folder, with these files in it."""
        for name in names:
            if self.download:
                self.download(name)
            elif not (self.folder / name).is_file():
                raise _IncompleteError(name)
        return self.folder

    def expect(self, is_there: object, what: str) -> None:
        """Check for something that every such repository has. Without a listing, its absence means a partial cache."""
        if not self.is_listed and not is_there:
            raise _IncompleteError(what)


@contextmanager
def one_lookup() -> Iterator[None]:
    """In the block, each revision is looked up once: all see one commit, and a dead network is waited for once."""
    previous = _lookups.set({} if (outer := _lookups.get()) is None else outer)
    try:
        yield
    finally:
        _lookups.reset(previous)


def _look_up(
    kind: RepoKind, repo: str, revision: str | None, token: str | None
) -> tuple[str, Mapping[str, str | None]]:
    """The revision's commit, and its files. Those of a model come with their hashes, unless a mirror has none."""
    import huggingface_hub as hub

    known, key = {} if (shared := _lookups.get()) is None else shared, (kind, repo, revision)
    if key not in known:
        try:
            # The library's other ways to look up a revision wait for ever on a network that does not answer.
            options: dict[str, Any] = {"revision": revision, "token": token, "files_metadata": kind is MODEL}
            info = hub.repo_info(repo, repo_type=kind.repo_type, timeout=_TIMEOUT_S, **options)
            known[key] = str(info.sha), {file.rfilename: file.blob_id for file in getattr(info, "siblings", None) or ()}
        except outages() as outage:
            known[key] = outage
    found: tuple[str, Mapping[str, str | None]] | Exception = known[key]
    if isinstance(found, Exception):
        raise found
    return found


def _storage(kind: RepoKind, repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"{kind.repo_type}s--{repo.replace('/', '--')}")


def snapshot_root(path: Path) -> Path | None:
    """The folder of the commit that a file of the hub's cache belongs to."""
    is_root = (one for one in path.parents if one.match("models--*/snapshots/*"))
    return next(is_root, None)


def known_files(repo: str, revision: str | None, token: str | None) -> frozenset[str]:
    """A model's files, by the hub or else by its cache. If neither knows, `read_snapshot` will say why."""
    with suppress(CheckpointError), hub_errors(MODEL, repo, revision):
        try:
            return frozenset(_look_up(MODEL, repo, revision, token)[1])
        except outages():
            folders = _cached_folders(_storage(MODEL, repo), revision or "main")
            return frozenset().union(*(_cached_snapshot(MODEL, repo, folder).files for folder in folders))
    return frozenset()


def read_snapshot(
    kind: RepoKind, repo: str, revision: str | None, token: str | None, read: Callable[[Snapshot], _T]
) -> _T:
    """`read` the revision's snapshot, or in an outage the newest cached one that has all that `read` fetches."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    options: dict[str, Any] = {"repo_id": repo, "repo_type": kind.repo_type, "token": token}
    storage, commit = _storage(kind, repo), ""
    record_once = functools.cache(lambda: _record_listing(options, revision, commit))

    def download(name: str) -> None:
        record_once()
        bar = None if _shows_bars.get() else _hidden_bar()
        hub.hf_hub_download(filename=name, revision=commit, tqdm_class=bar, **options)
        # The library gives each attempt a temporary file of its own, and never removes that of a killed process.
        for leftover in storage.glob("blobs/*.incomplete"):
            if leftover.with_name(leftover.name.partition(".")[0]).exists():
                with suppress(OSError):
                    leftover.unlink()

    try:
        commit, hashes = _look_up(kind, repo, revision, token)
        latest = Snapshot(storage / "snapshots" / commit, frozenset(hashes), hashes=hashes)
        return read(replace(latest, download=download))
    except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError):
        raise
    except outages() as outage:
        gaps = []
        for folder in _cached_folders(storage, revision or "main"):
            try:
                found = read(latest if folder.name == commit else _cached_snapshot(kind, repo, folder))
            except _IncompleteError as gap:
                gaps.append(gap)
            else:
                level = logging.WARNING if gaps or commit not in ("", folder.name) else logging.INFO
                if _is_news(folder):
                    message = "The hub is not available for %s, so its cached commit %.8s is used."
                    log.log(level, message, repo, folder.name)
                return found
        is_refusal = isinstance(outage, errors.RepositoryNotFoundError)  # Its message tells how to log in.
        raise (gaps[0] if gaps and not is_refusal else outage) from None


def _is_news(folder: Path) -> bool:
    """False if a note has named this snapshot within `one_lookup`."""
    known = {} if (shared := _lookups.get()) is None else shared
    is_new, known[folder] = folder not in known, True
    return is_new


def _record_listing(options: dict[str, Any], revision: str | None, commit: str) -> None:
    """Store the revision's commit and its list of files in the cache, so that a partial download is known offline.

    The files are then downloaded one by one, since Ctrl-C does not stop the threads of `snapshot_download`.
    """
    import huggingface_hub as hub

    def drop(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    hub.resolve_revision(revision=revision, **options)
    logger = logging.getLogger(hub.snapshot_download.__module__)
    logger.addFilter(drop)
    try:
        with suppress(*outages()):  # A mirror may serve files and no trees.
            hub.snapshot_download(revision=commit, allow_patterns=[], tqdm_class=_hidden_bar(), **options)
    finally:
        logger.removeFilter(drop)


def _cached_folders(storage: Path, revision: str) -> list[Path]:
    """The revision's snapshot. For a default branch, its earlier snapshots (with no ref) follow, newest first."""
    paths = (path for path in storage.glob("refs/**/*") if path.is_file())
    refs = {path.relative_to(storage / "refs").as_posix(): path.read_text("utf-8").strip() for path in paths}
    folders = sorted(storage.glob("snapshots/*/"), key=lambda folder: folder.stat().st_mtime, reverse=True)
    own = [folder for folder in folders if folder.name == refs.get(revision, revision)]
    if revision in refs and revision in ("main", PARQUET_BRANCH):
        return own + [folder for folder in folders if folder.name not in refs.values()]
    return own


def _cached_snapshot(kind: RepoKind, repo: str, folder: Path) -> Snapshot:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        listed = hub.get_cached_repo_tree(repo, repo_type=kind.repo_type, revision=folder.name)
    except errors.CachedRepoTreeNotFoundError:
        found = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        return Snapshot(folder, frozenset(found), is_listed=False)
    hashes = {file.path: file.blob_id for file in listed}
    return Snapshot(folder, frozenset(hashes), hashes=hashes)


def cached_files(repo: str) -> Iterator[Path]:
    """What the hub's cache holds of a model or a data set of that name."""
    if HUB_ID.fullmatch(repo):
        from huggingface_hub import constants

        found = Path(constants.HF_HUB_CACHE).glob(f"*--{repo.replace('/', '--')}/snapshots/**/*")
        yield from (path for path in found if path.is_file())


def cached_bytes(repo: str) -> int:
    """The room that a model takes in the hub's cache. Its commits share their files."""
    files = {path.resolve() for path in cached_files(repo) if snapshot_root(path)}
    return sum(path.stat().st_size for path in files)


@contextmanager
def download_bars() -> Iterator[None]:
    """Lets downloads draw their bars on a terminal. Outside a command they draw none: stderr is the app's."""
    previous = _shows_bars.set(True)
    try:
        yield
    finally:
        _shows_bars.reset(previous)


def _hidden_bar() -> Any:
    """A progress bar that draws nothing. The library's switch is process-wide, and would hide the app's bars too."""
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    return Hidden


def outages() -> tuple[type[Exception], ...]:
    """The failures after which the cache may answer in the hub's place."""
    from huggingface_hub import errors

    unreachable = errors.LocalEntryNotFoundError, errors.RevisionResolutionError, ConnectionError, TimeoutError
    return *unreachable, errors.HTTPError, json.JSONDecodeError  # type: ignore[attr-defined]


@contextmanager
def hub_errors(kind: RepoKind, repo: str, revision: str | None) -> Iterator[None]:
    """Turn the library's failures into errors that name the way on."""
    from huggingface_hub import errors

    # Large files come through a Rust library, which raises RuntimeError.
    failures: tuple[type[Exception], ...] = (*outages(), errors.HFValidationError, OSError, RuntimeError)
    try:
        yield
    except failures as error:
        raise kind.error(f"{repo} {_problem(kind, revision, error)}") from None


def _problem(kind: RepoKind, revision: str | None, error: Exception) -> str:
    from huggingface_hub import constants, errors

    reconnect = "HF_HUB_OFFLINE is set: unset it." if constants.HF_HUB_OFFLINE else "Check the name and the connection."
    if isinstance(error, _IncompleteError):
        return (
            f"is incomplete in the hub's cache, which holds only a part of it and lacks {error}, "
            f"and the hub is not available. {reconnect}"
        )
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
    if isinstance(error, outages()):
        return f"is not a {kind.local} here or whole in the hub's cache, and the hub cannot be reached. {reconnect}"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return (
            f"does not fit on the disk of the hub's cache, {constants.HF_HUB_CACHE}. "
            "Free some space, or set HF_HUB_CACHE to a folder on another disk."
        )
    return f"could not be downloaded: {str(error).rstrip('.')}."
