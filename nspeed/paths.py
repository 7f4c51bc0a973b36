"""What a model's name refers to, what its output is called, and whether it is safe to write there."""

import filecmp
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar
from urllib.parse import unquote

from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.gguf.reader import PART_SUFFIX, part_path, part_paths
from nspeed.utils.files import check_name, move_if_free, scratch_folder
from nspeed.utils.hub import HUB_ID, cached_files

PathLike: TypeAlias = str | os.PathLike[str]
_T = TypeVar("_T")

ADAPTER_FILES = "*-lora/adapter_*"  # A multimodal checkpoint's own adapters.
_FILE_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors")
_HUB_HOST = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
# What follows the host in a file's name, or in the link that its page gives.
_HUB_FILE = re.compile(
    r"(?P<repo>[^/]+/[^/]+)/((blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>.+\.gguf)(\?download=true)?", re.IGNORECASE
)

log = logging.getLogger("nspeed")


def _as_path(name: PathLike, expected: str = "The model must be a file, a folder or a hub id") -> Path:
    if not isinstance(name, str | os.PathLike) or name == "" or "\0" in str(name):
        raise OptionError(f"{expected}, not {name!r}.")
    return Path(name)


@contextmanager
def _path_errors(name: PathLike) -> Iterator[None]:
    """Even asking whether a path exists fails for a name that is too long, or inside a closed folder."""
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"Cannot use {error.filename or name}: {error.strerror}. Check the path.") from None


class ModelName(NamedTuple):
    """The parts of `source:tag`, or of `hf.co/source/file`. The source is a path or a hub id."""

    source: PathLike
    tag: str | None = None
    file: str | None = None
    revision: str | None = None
    is_on_hub: bool = False


def split_name(model: PathLike, revision: str | None = None) -> ModelName:
    """What exists on disk comes first, whatever its name holds. So does a name that fits no other form."""
    # Unlike Path's, these checks take "" and over-long names for paths that do not exist.
    if not isinstance(model, str) or os.path.lexists(model):
        return ModelName(model, revision=revision)
    host = _HUB_HOST.match(model)
    name = model[host.end() :].rstrip("/") if host else model
    if host and (link := _HUB_FILE.fullmatch(name)):
        linked = link["revision"] and unquote(link["revision"])
        if linked and revision is not None:
            raise OptionError(f"{model} names its revision already. Leave the other out.")
        linked = None if linked == "main" else linked
        return ModelName(link["repo"], None, unquote(link["file"]), linked or revision, is_on_hub=True)
    source, tag = split_tag(name)
    if tag and not host and os.path.isfile(source):  # noqa: PTH113
        raise OptionError(f"A tag goes with a checkpoint or a hub id, and {source} is a file. Give it to ns-quantize.")
    if not host and os.path.isdir(source):  # noqa: PTH112
        return ModelName(source, tag, revision=revision)
    if HUB_ID.fullmatch(source) and (host or not source.lower().endswith(_FILE_SUFFIXES)):
        return ModelName(source, tag, revision=revision, is_on_hub=True)
    return ModelName(model, revision=revision)


def split_tag(name: str) -> tuple[str, str | None]:
    """The colon of a drive starts no tag, and neither does one in a folder's name."""
    source, _, end = name.rpartition(":")
    is_tag = source and end and not {"/", "\\"} & set(end) and f"{source}:" != os.path.splitdrive(name)[0]
    return (source, end) if is_tag else (name, None)


def is_checkpoint(model: PathLike, revision: str | None = None) -> bool:
    """True for a folder or a hub id, and False for a file. A name that can only be a missing file is an error."""
    name = split_name(model)
    if name.is_on_hub:
        return name.file is None
    with _path_errors(model):
        if (path := _as_path(name.source)).exists():
            if revision is not None and not path.is_dir():
                raise OptionError(f"A revision applies only to a hub id, and {model} is a file.")
            return path.is_dir()
    raise ModelFileError(f"{model} does not exist. Name a model file, a checkpoint folder or a hub id (owner/name).")


def model_name(model: PathLike) -> str:
    """The name that outputs start with: `a/b`, `b/` and `b-f32.gguf` all give `b`, and `b-f32~2.gguf` `b~2`."""
    path = Path(os.path.abspath(_as_path(model)))  # noqa: PTH100 (following links would lose the typed name)
    with _path_errors(model):
        if not path.is_file():
            return path.name or "model"
    name = PART_SUFFIX.sub("", path.name)
    ending = r"(?:[-_.](?:f|fp|bf)(?:16|32))?(~\d+)?(?:\.(?:gguf|bin))?$"
    return re.sub(ending, r"\1", name, count=1, flags=re.IGNORECASE) or "model"


def merged_name(model: PathLike, lora: PathLike | None) -> str:
    return model_name(model) if lora is None else f"{model_name(model)}-{model_name(lora)}"


def checked_output(output: PathLike, *inputs: PathLike | None) -> Path:
    """Refuse, before any work is done, an output that cannot be written or that would replace one of the inputs."""
    path = _as_path(output, "The output must be a file's name")
    sources = [_as_path(given, "An input must be a path") for given in inputs if given is not None]
    with _path_errors(output):
        return _writable(path, output, sources)


def _writable(path: Path, output: PathLike, inputs: list[Path]) -> Path:
    if path.is_dir() or os.fspath(output).endswith(("/", os.sep)):
        raise ModelFileError(f"{output} is a folder. Name the file to write, such as {path / 'model.gguf'}.")
    check_name(path)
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
            files = (*path.iterdir(), *path.glob("*/*.jinja"), *path.glob(ADAPTER_FILES))
            yield from (file for file in files if file.is_file() and not _is_gguf(file))
        elif path.is_file():
            yield from (part for part in part_paths(path) if part.is_file())
        else:
            yield from cached_files(path.as_posix())


def write_output(path: Path, write: Callable[[Path], _T], *, is_default: bool) -> tuple[Path, _T]:
    """The file's name, and what `write` returned. Only a name that the user chose may replace another file."""
    if not is_default:
        return path, write(path)
    with scratch_folder(path.parent) as folder:
        draft = folder / path.name
        try:
            result = write(draft)
        except ModelFileError as error:
            raise type(error)(str(error).replace(str(draft), str(path))) from None
        return keep_under_default_name(draft, path), result


def keep_under_default_name(draft: Path, default: Path) -> Path:
    """Move a finished file to `default`, or to the first free name like `model-f32~2.gguf` if that holds another.

    Files are compared byte by byte. So a file needs no record of its source, which would be published with it, and
    the comparison holds for every source and option, and for files that other programs wrote.
    """
    numbered = re.compile(rf"{re.escape(default.stem)}(~\d+)?{re.escape(default.suffix)}")
    with _path_errors(default):
        earlier = sorted(one for one in default.parent.iterdir() if numbered.fullmatch(one.name))
    path = next((one for one in earlier if _renewed_if_same(one, draft)), None)
    if path is None:
        others = (default.with_stem(f"{default.stem}~{number}") for number in itertools.count(2))
        path = next(one for one in itertools.chain([default], others) if move_if_free(draft, one))
    if path != default and os.path.lexists(default):
        log.warning("%s holds something else and is kept, so this model is %s.", default, path)
    return path


def _renewed_if_same(earlier: Path, draft: Path) -> bool:
    """Touch `earlier` if it equals `draft`, because a command that is given no model takes the newest file."""
    try:
        if is_same := filecmp.cmp(earlier, draft, shallow=False):
            os.utime(earlier)
    except OSError:  # It belongs to another user, or is a link that leads nowhere.
        return False
    return is_same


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
