"""A model in one GGUF file, or split over several, from `name-00001-of-00003.gguf` on."""

import os
import re
from pathlib import Path
from typing import Self

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.formats.gguf_file import GgufFile
from nspeed.formats.metadata import get_int

SPLIT_KEYS = _INDEX, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"
PART_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.ASCII | re.IGNORECASE)

_AGAIN = "Fetch all the parts again, from one place."


def part_path(path: Path, index: int) -> Path:
    """The name of part `index`, counted from 0, given the name of any part. Any other name stays as it is."""
    return path.parent / PART_SUFFIX.sub(rf"-{index + 1:05}-of-\2", path.name)


def part_paths(path: Path) -> list[Path]:
    """The files that a name stands for, going by the name alone."""
    match = PART_SUFFIX.search(path.name)
    return [part_path(path, index) for index in range(int(match[2]))] if match else [path]


class GgufParts:
    """Opened by the name of any part. `path` and `metadata` are the first part's."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._files = [GgufFile(path)]
        try:
            parts = self._open_parts(self._files[0])
            self.holders = _holders(parts)  # The file that each tensor is in.
        except BaseException:
            self.close()
            raise
        self.path, self.metadata = parts[0].path, parts[0].metadata
        self.nbytes = sum(part.nbytes for part in parts)

    def _open_parts(self, named: GgufFile) -> list[GgufFile]:
        count = get_int(named.metadata, _COUNT, 0)
        if count <= 1:
            return [named]
        _check_total(named.path, count, limits.MAX_PARTS, "parts")
        suffix = PART_SUFFIX.search(named.path.name)
        if not suffix or not 0 < int(suffix[1]) <= int(suffix[2]) == count:
            raise ModelFileError(
                f"{named.path} is one of {count} parts of a model, and its name does not lead to the others. "
                f"Give the parts their names back: NAME-00001-of-{count:05}.gguf and so on."
            )
        parts, tensors, header_bytes = [], 0, 0
        for index, path in enumerate(part_paths(named.path)):
            if not path.exists():
                raise ModelFileError(f"{path} is missing: it is part {index + 1} of {count}. Put it beside the others.")
            if path != named.path:
                self._files.append(GgufFile(path))
            parts.append(named if path == named.path else self._files[-1])
            found = [get_int(parts[-1].metadata, key, None) for key in SPLIT_KEYS]
            if found != [index, count, get_int(parts[0].metadata, _TENSORS, None)]:
                raise ModelFileError(f"{path} is not part {index + 1} of this model's {count}. {_AGAIN}")
            tensors, header_bytes = tensors + len(parts[-1].tensors), header_bytes + parts[-1].header_bytes
            _check_total(named.path, tensors, limits.MAX_TENSORS, "tensors")
            _check_total(named.path, header_bytes, limits.MAX_HEADER_BYTES, "bytes of headers")
        return parts

    def close(self) -> None:
        for file in self._files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_total(path: Path, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ModelFileError(f"{path} is part of a model with more than the limit of {limit:,} {what}. {_AGAIN}")


def _holders(parts: list[GgufFile]) -> dict[str, GgufFile]:
    holders: dict[str, GgufFile] = {}
    for part in parts:
        for name in part.tensors:
            if holders.setdefault(name, part) is not part:
                raise ModelFileError(f"{holders[name].path} and {part.path} both hold {name}. {_AGAIN}")
    if len(parts) > 1 and (listed := get_int(parts[0].metadata, _TENSORS, len(holders))) != len(holders):
        raise ModelFileError(f"{parts[0].path} lists {listed} tensors, and its parts hold {len(holders)}. {_AGAIN}")
    return holders
