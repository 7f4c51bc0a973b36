"""Writes a model as an ONNX export: a folder with `model.onnx` and the data file that it names."""

import logging
import re
import secrets
from collections import ChainMap
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nspeed import __version__, ir
from nspeed.api.load import model_path, open_model_file
from nspeed.api.tokenizer_cache import FileTokenizer
from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.gguf import tokenizer_keys
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Metadata, Progress, progress_counter
from nspeed.paths import PathLike
from nspeed.runtime.onnx import layout
from nspeed.utils.extras import require
from nspeed.utils.files import atomic_file
from nspeed.utils.validation import choose, refuses_unknown_options

if TYPE_CHECKING:
    from nspeed.tools.onnx.builder import Builder

log = logging.getLogger("nspeed")

COMPUTE_TYPES = ("auto", "fp32")
_DATA_FILE = re.compile(r"nspeed-[0-9a-f]{8}\.data")


@refuses_unknown_options
def export_onnx(
    model: PathLike,
    folder: PathLike,
    *,
    compute_dtype: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Path:
    """Export a model file, hub id or checkpoint folder, and return the path of `model.onnx`.

    A provider may round the inputs of the matrices that compute in int8 here, unless `compute_dtype` is fp32.
    An earlier export in the folder stays whole until this one is. `threads` make a checkpoint's file first.
    """
    int8_inputs = choose("compute_dtype", compute_dtype, COMPUTE_TYPES) == "auto"
    target = _checked_target(folder)
    require("onnx", "onnx")
    from nspeed.tools.onnx.builder import Builder

    # A new name each time, so that renaming model.onnx switches to the new graph and its weights at once.
    data_file = target.with_name(f"nspeed-{secrets.token_hex(4)}.data")
    with open_model_file(model_path(model, threads=threads, progress=progress)) as file:
        graph = Builder(data_file.name)
        _write(target, _lowered(graph, file, int8_inputs), data_file, graph, progress)
    return target


def data_files(folder: Path) -> list[Path]:
    """The data file of the folder's export, and any that a killed run has left."""
    return [path for path in folder.iterdir() if _DATA_FILE.fullmatch(path.name)]


def _checked_target(folder: PathLike) -> Path:
    if not isinstance(folder, str | Path) or folder == "" or "\0" in str(folder):
        raise OptionError(f"The export needs a folder's name, not {folder!r}.")
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise ModelFileError(f"{path} is a file. An export is a folder, so choose another name.")
    if not path.parent.is_dir():
        raise ModelFileError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    target = path / layout.MODEL_FILE
    if target.is_symlink() or (target.exists() and not layout.is_ours(target)):
        raise ModelFileError(f"{target} is not an earlier export, and would be lost. Choose another folder.")
    return target


def _lowered(graph: "Builder", file: ModelFile, int8_inputs: bool) -> bytes:
    from nspeed.tools.onnx.decoder import Decoder

    decoder = Decoder(graph, file, int8_inputs=int8_inputs)
    if decoded := sorted(decoder.matrices.decoded):
        log.warning(
            "MatMulNBits cannot hold %s, so those weights are exported as f32: the same values, in a larger file. "
            "To keep the size, quantize with --weight_dtype int8, or with --weight_dtype int4 --method gptq.",
            ", ".join(decoded),
        )
    if widened := sorted(decoder.matrices.widened):
        log.warning(
            "MatMulNBits holds %s in 8 bits a weight: the same values, in a larger file. "
            "To keep 4 bits, quantize with --weight_dtype int4 --method gptq.",
            ", ".join(widened),
        )
    if others := sorted(file.graph.entries.keys() - {ir.DECODER}):
        log.warning("Only the decoder is exported, which reads text. Left out: %s.", ", ".join(others))
    sizes = {
        layout.CONTEXT_KEY: min([file.graph.context_length, *decoder.table_sizes("positions")]),
        layout.KNOWN_TOKENS_KEY: min(decoder.table_sizes("tokens"), default=decoder.vocab_size),
        layout.EMBEDDING_KEY: min(decoder.table_sizes("tokens", axis=1), default=0),
    }
    model = graph.model(producer_name=layout.PRODUCER, producer_version=__version__)
    model.metadata_props.add(key=layout.METADATA_KEY, value=layout.metadata_to_json(_with_tokenizer(file), **sizes))
    serialized: bytes = model.SerializeToString()
    return serialized


def _with_tokenizer(file: ModelFile) -> Metadata:
    if tokenizer_keys.TOKENIZER_JSON in file.metadata:
        return file.metadata
    return ChainMap(FileTokenizer(file.path).keys(file.metadata), file.metadata)  # type: ignore[arg-type]  # Only read.


def _write(target: Path, model: bytes, data_file: Path, graph: "Builder", progress: Progress | None) -> None:
    folder, is_new = target.parent, not target.parent.exists()
    try:
        folder.mkdir(exist_ok=True)
        superseded = data_files(folder)
    except OSError as error:
        raise ModelFileError(f"Cannot write {folder}: {error.strerror}. Choose another place.") from None
    before = _identity(target)
    try:
        with atomic_file(target, len(model)) as write_model, atomic_file(data_file, graph.data_bytes) as write_data:
            write_model(model)
            advance = progress_counter(progress, graph.data_bytes)
            for chunk in graph.data():
                write_data(chunk)
                advance(len(chunk))
    finally:
        # Ctrl-C can land just after the rename, so the folder says which data is in use.
        with suppress(OSError):
            for path in superseded if _identity(target) != before else [data_file]:
                path.unlink(missing_ok=True)
            if is_new:
                folder.rmdir()  # This fails unless it is empty.


def _identity(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None
