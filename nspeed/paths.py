"""What a model's name refers to, what its output is called, and whether it is safe to write there."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.splits import PART_SUFFIX, part_path, part_paths
from nspeed.hub_client import HUB_ID, cached_files

PathLike: TypeAlias = str | os.PathLike[str]

ADAPTER_FILES = "*-lora/adapter_*"  # The only files that are read from folders inside a checkpoint.
_FILE_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors")


def _as_path(name: PathLike, expected: str = "The model must be a file, a folder or a hub id") -> Path:
    if not isinstance(name, str | os.PathLike) or name == "" or "\0" in str(name):
        raise OptionError(f"{expected}, not {name!r}.")
    return Path(name)


@contextmanager
def _explained(name: PathLike) -> Iterator[None]:
    """Even asking whether a path exists fails for a name that is too long, or inside a closed folder."""
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"Cannot use {error.filename or name}: {error.strerror}. Check the path.") from None


def is_checkpoint(model: PathLike, revision: str | None = None) -> bool:
    """True for a folder or a hub id, and False for a file. A name that can only be a missing file is an error."""
    with _explained(model):
        if _as_path(model).exists():
            if revision is not None and not Path(model).is_dir():
                raise OptionError(f"A revision applies only to a hub id, and {model} is a file.")
            return Path(model).is_dir()
    if isinstance(model, str) and HUB_ID.fullmatch(model) and not model.lower().endswith(_FILE_SUFFIXES):
        return True
    raise ModelFileError(f"{model} does not exist. Name a model file, a checkpoint folder or a hub id (owner/name).")


def model_name(model: PathLike) -> str:
    """The name that outputs start with: `a/b`, `b/` and `b-f32.gguf` all give `b`."""
    path = Path(os.path.abspath(_as_path(model)))  # noqa: PTH100 (following links would lose the typed name)
    with _explained(model):
        if not path.is_file():
            return path.name or "model"
    name = PART_SUFFIX.sub("", path.name)
    return re.sub(r"([-_.](f|fp|bf)(16|32))?(\.(gguf|bin))?$", "", name, count=1, flags=re.IGNORECASE) or "model"


def checked_output(output: PathLike, *inputs: PathLike | None) -> Path:
    """Refuse, before any work is done, an output that cannot be written or that would replace one of the inputs."""
    path = _as_path(output, "The output must be a file's name")
    sources = [_as_path(given, "An input must be a path") for given in inputs if given is not None]
    with _explained(output):
        return _writable(path, output, sources)


def _writable(path: Path, output: PathLike, inputs: list[Path]) -> Path:
    if path.is_dir() or os.fspath(output).endswith(("/", os.sep)):
        raise ModelFileError(f"{output} is a folder. Name the file to write, such as {path / 'model.gguf'}.")
    if not path.parent.is_dir():
        raise ModelFileError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    if not path.exists():
        return path
    if not path.is_file():
        raise ModelFileError(f"{path} is not a regular file. Choose another name for the output.")
    for source in _input_files(inputs):
        if path.samefile(source):
            raise ModelFileError(f"Writing {path} would overwrite the input {source}. Choose another name.")
    return path


def _input_files(inputs: Iterable[Path]) -> Iterable[Path]:
    for path in inputs:
        if path.is_dir():
            # A GGUF file in a checkpoint's folder is an earlier output, which may be replaced.
            files = (*path.iterdir(), *path.glob(ADAPTER_FILES))
            yield from (file for file in files if file.is_file() and not _is_gguf(file))
        elif path.is_file():
            yield from (part for part in part_paths(path) if part.is_file())
        else:
            yield from cached_files(path.as_posix())


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def newest_first(folder: Path) -> list[Path]:
    """The folder's .gguf files, with a split one under its first part's name.

    Hidden ones are left out: macOS puts a `._` twin beside each file on some disks.
    """
    files = [
        path
        for path in folder.iterdir()
        if path.suffix.lower() == ".gguf" and not path.name.startswith(".") and path.is_file()
    ]
    files.sort(key=lambda path: (path.stat().st_mtime_ns, path.name), reverse=True)
    return list(dict.fromkeys(first if (first := part_path(path, 0)).is_file() else path for path in files))
