"""Opens a checkpoint's files, and names the usual ways in which a copy of one goes wrong."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from nspeed.errors import CheckpointError
from nspeed.utils.file_magic import HEAD_BYTES, is_lfs_pointer, is_web_page


@contextmanager
def open_file(path: Path) -> Iterator[FileIO]:
    """Open `path` without a buffer, so that a small read after a seek fetches no more than it asks for."""
    try:
        with path.open("rb", buffering=0) as file:
            head = file.read(HEAD_BYTES)
            if is_lfs_pointer(head):
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}."
                )
            if is_web_page(head):
                raise CheckpointError(
                    f"{path} is a web page, not the file itself. Download it again from the link to the raw file."
                )
            file.seek(0)
            yield file
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_bytes(path: Path) -> bytes:
    with open_file(path) as file:
        return file.readall()


def read_document(path: Path) -> object:
    content = read_bytes(path)
    try:
        return json.loads(content)  # Given bytes, it also takes a BOM and UTF-16.
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Repair it or download it again.") from None


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(document := read_document(path), dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Repair it or download it again.")
    return document


def read_settings(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    return read_json(path) if os.path.exists(path) else {}  # noqa: PTH110 (Path's check raises for an over-long name.)
