"""A hub data set's Parquet files. Nothing else is fetched, so a data set's own code never runs."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from nspeed.errors import InputError
from nspeed.utils.hub import DATA_SET, HUB_ID, PARQUET_BRANCH, Snapshot, hub_errors, outages, read_snapshot

log = logging.getLogger("nspeed")

_FILE_NAME = re.compile(r"\.(txt|text|raw|md|tokens|json|jsonl|ndjson|parquet|arrow|csv|tsv|gz|zst|zip)$", re.I)

# A data set that the hub has not converted may have Parquet files of its own.
_BRANCHES = {
    PARQUET_BRANCH: re.compile(r"(?P<config>[^/]+)/(partial-)?(?P<split>[^/]+?)(-part\d+)?/[^/]+\.parquet"),
    "main": re.compile(r"(data/)?((?P<config>[^/]+)/)?(?P<split>[^/-]+)(-[^/]*)?\.parquet"),
}
_NUMBERED = re.compile(r".*?[/-](?P<number>\d{4,5})(-of-(?P<count>\d{5}).*)?\.parquet")


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """What exists on disk comes first, and a name with a data file's suffix is never looked up."""
    if not isinstance(name, str) or os.path.exists(name):  # noqa: PTH110 (Path's check fails on an over-long name)
        return False
    return bool(HUB_ID.fullmatch(name)) and not _FILE_NAME.search(name)


def split_files(repo: str, config: str | None, split: str | None, usual_splits: tuple[str, ...]) -> Iterator[Path]:
    """The files of one split, in order. Each is downloaded only when it is asked for."""
    from huggingface_hub import errors

    def find(pattern: re.Pattern[str], snapshot: Snapshot) -> tuple[Snapshot, list[str]] | None:
        configs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for match in filter(None, map(pattern.fullmatch, sorted(snapshot.files))):
            configs[match["config"] or "default"][match["split"]].append(match[0])
        snapshot.expect(configs, "its Parquet files")
        if not configs:
            return None
        holder = repo if snapshot.is_listed else f"The cached part of {repo}"
        chosen = _choose(configs, config, ("default",), True, holder, "config", "--dataset_config")
        # Without a listing, the preferred split may exist and not be downloaded, so no other may stand in for it.
        usual = usual_splits if snapshot.is_listed else usual_splits[:1]
        part = _choose(configs[chosen], split, usual, snapshot.is_listed, holder, "split", "--split")
        snapshot.fetch(configs[chosen][part][0])
        log.info("Reading %s, config %s, split %s.", repo, chosen, part)
        return snapshot, configs[chosen][part]

    failures = []
    with hub_errors(DATA_SET, repo, None):
        for branch, pattern in _BRANCHES.items():
            try:
                if found := read_snapshot(DATA_SET, repo, branch, None, partial(find, pattern)):
                    break
            except errors.RevisionNotFoundError:
                pass
            except outages() as error:
                failures.append(error)
        else:
            none = InputError(f"{repo} has no Parquet files on the hub. Download its text, and name that file.")
            raise failures[0] if failures else none
        yield from _in_order(repo, *found)


def _in_order(repo: str, snapshot: Snapshot, names: list[str]) -> Iterator[Path]:
    """Where the cache has no listing, the numbers in the names tell what it lacks."""
    for index, name in enumerate(names):
        numbered = _NUMBERED.fullmatch(name)
        snapshot.expect(not numbered or int(numbered["number"]) <= index, f"the file before {name}")
        yield snapshot.fetch(name) / name
    if numbered and numbered["count"]:
        snapshot.expect(int(numbered["count"]) <= len(names), f"the file after {name}")
    elif not snapshot.is_listed:
        log.warning("The hub's cache has no listing of %s, so the split may go on after %s.", repo, name)


def _choose(
    found: Collection[str], asked: str | None, usual: tuple[str, ...], or_only: bool, holder: str, kind: str, flag: str
) -> str:
    for name in usual if asked is None else (asked,):
        if name in found:
            return name
    if asked is None and or_only and len(found) == 1:
        return next(iter(found))
    problem = f"no {kind} {asked!r}" if asked is not None else f"several {kind}s" if or_only else f"no usual {kind}"
    raise InputError(f"{holder} has {problem}. Choose one with {flag}: {', '.join(sorted(found))}.")
