"""A hub data set's Parquet files. Nothing else is fetched, so a data set's own code never runs."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from nspeed.errors import InputError, hub_transport_error

log = logging.getLogger("nspeed")

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_NAME = re.compile(r"\.(txt|text|raw|md|tokens|json|jsonl|ndjson|parquet|arrow|csv|tsv|gz|zst|zip)$", re.I)
_TIMEOUT_S = 10

# The hub keeps a Parquet copy of each public data set on the first branch. Others may have such files of their own.
_BRANCHES = {
    "refs/convert/parquet": re.compile(r"(?P<config>[^/]+)/(partial-)?(?P<split>[^/]+?)(-part\d+)?/[^/]+\.parquet"),
    "main": re.compile(r"(data/)?((?P<config>[^/]+)/)?(?P<split>[^/-]+)(-[^/]*)?\.parquet"),
}


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """What exists on disk comes first, and a name with a data file's suffix is never looked up."""
    if not isinstance(name, str) or os.path.exists(name):  # noqa: PTH110 (Path's check fails on an over-long name)
        return False
    return bool(_HUB_NAME.fullmatch(name)) and not _FILE_NAME.search(name)


def split_files(repo: str, config: str | None, split: str | None, usual_splits: tuple[str, ...]) -> Iterator[Path]:
    """The files of one split, in order. Each is downloaded only when it is asked for."""
    import huggingface_hub as hub

    branch, names, cached = _listing(repo)
    configs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(names):
        if match := _BRANCHES[branch].fullmatch(name):
            configs[match["config"] or "default"][match["split"]].append(name)
    holder = f"The cached part of {repo}" if cached else repo
    config = _choose(configs, config, ("default",), holder, "config", "--dataset_config")
    split = _choose(configs[config], split, usual_splits, holder, "split", "--split")
    log.info("Reading %s, config %s, split %s.", repo, config, split)
    for name in configs[config][split]:
        with _explained(repo):
            path = cached / name if cached else hub.hf_hub_download(repo, name, repo_type="dataset", revision=branch)
        yield Path(path)


def _choose(
    found: Collection[str], asked: str | None, usual: tuple[str, ...], holder: str, kind: str, flag: str
) -> str:
    for name in usual if asked is None else (asked,):
        if name in found:
            return name
    if asked is None and len(found) == 1:
        return next(iter(found))
    problem = f"several {kind}s" if asked is None else f"no {kind} {asked!r}"
    raise InputError(f"{holder} has {problem}. Choose one with {flag}: {', '.join(sorted(found))}.")


def _listing(repo: str) -> tuple[str, list[str], Path | None]:
    """A branch with Parquet files, their names, and their folder in the hub's cache if the hub could not be asked."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    for branch, pattern in _BRANCHES.items():
        with _explained(repo):
            try:
                files = hub.dataset_info(repo, revision=branch, timeout=_TIMEOUT_S).siblings or []
            except errors.RevisionNotFoundError:
                continue
            except (OSError, hub_transport_error()):
                if cached := _cached_listing(repo):
                    log.warning("The hub is not available for %s, so only the files in its cache are read.", repo)
                    return cached
                raise
        if names := [file.rfilename for file in files if pattern.fullmatch(file.rfilename)]:
            return branch, names, None
    raise InputError(f"{repo} has no Parquet files on the hub. Download its text, and name that file.")


def _cached_listing(repo: str) -> tuple[str, list[str], Path] | None:
    import huggingface_hub as hub

    try:
        entries = [one for one in hub.scan_cache_dir().repos if (one.repo_type, one.repo_id) == ("dataset", repo)]
    except hub.CacheNotFound:
        return None
    for branch, pattern in _BRANCHES.items():
        for revision in (entry.refs[branch] for entry in entries if branch in entry.refs):
            names = [file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files]
            if any(map(pattern.fullmatch, names)):
                return branch, names, revision.snapshot_path
    return None


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{repo} is gated. Accept its terms on its hub page, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repo} is neither a file here nor a data set on the hub. "
            "Check the name; a private data set needs `hf auth login`."
        ) from None
    except errors.HfHubHTTPError as error:
        raise InputError(
            f"{repo} is not a file here, and the hub answered with status {error.response.status_code}. "
            "Check the name, or try again later."
        ) from None
    except (hub_transport_error(), errors.LocalEntryNotFoundError, ConnectionError, TimeoutError):
        raise InputError(
            f"{repo} is not a file here or in the hub's cache, and the hub cannot be reached. "
            "Check the name, the connection and HF_HUB_OFFLINE."
        ) from None
    except OSError as error:
        raise InputError(f"{repo} could not be downloaded: {error}.") from None
