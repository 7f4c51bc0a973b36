"""A hub data set's Parquet files. Nothing else is fetched, so a data set's own code never runs."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from nspeed.errors import InputError
from nspeed.hub_client import DATA_SET, HUB_ID, TIMEOUT_S, download, explained, outages

log = logging.getLogger("nspeed")

_FILE_NAME = re.compile(r"\.(txt|text|raw|md|tokens|json|jsonl|ndjson|parquet|arrow|csv|tsv|gz|zst|zip)$", re.I)

# The hub keeps a Parquet copy of each public data set on the first branch. Others may have such files of their own.
_BRANCHES = {
    "refs/convert/parquet": re.compile(r"(?P<config>[^/]+)/(partial-)?(?P<split>[^/]+?)(-part\d+)?/[^/]+\.parquet"),
    "main": re.compile(r"(data/)?((?P<config>[^/]+)/)?(?P<split>[^/-]+)(-[^/]*)?\.parquet"),
}


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """What exists on disk comes first, and a name with a data file's suffix is never looked up."""
    if not isinstance(name, str) or os.path.exists(name):  # noqa: PTH110 (Path's check fails on an over-long name)
        return False
    return bool(HUB_ID.fullmatch(name)) and not _FILE_NAME.search(name)


def split_files(repo: str, config: str | None, split: str | None, usual_splits: tuple[str, ...]) -> Iterator[Path]:
    """The files of one split, in order. Each is downloaded only when it is asked for."""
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
        yield cached / name if cached else download(DATA_SET, repo, name, branch)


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
        with explained(DATA_SET, repo, branch):
            try:
                files = hub.dataset_info(repo, revision=branch, timeout=TIMEOUT_S).siblings or []
            except errors.RevisionNotFoundError:
                continue
            except outages():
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
