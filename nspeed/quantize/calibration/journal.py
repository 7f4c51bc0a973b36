"""Keeps a calibrated run's finished work in a folder beside its output, so that a stopped run can go on.

The folder has the file of a `Store`, and a journal with a line of JSON for each step. The first line is a fingerprint
of all that decides the result. A step's matrices reach the disk before its line, and both have checksums.
"""

import json
import logging
import os
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np

from nspeed.errors import Error, WriteError
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS, is_ggml_block
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Format, Plain, Tiled
from nspeed.quantize.calibration.store import Placed
from nspeed.utils.files import lasting_folder, lock, write_errors
from nspeed.utils.platform.filesystem import is_own_folder, private, shared, sync_folder

_SUFFIX, _LINES, _MATRICES = ".nspeed-resume", "journal", "matrices"
_LONGEST_NAME = 255
_KEPT_DAYS = 7
_READ_BYTES = 1 << 22
_BYTES_PER_MATRIX = 600

_log = logging.getLogger("nspeed")


class Journal:
    """`steps` has the matrices of each finished step, and `choices` the result of a finished search."""

    def __init__(self, folder: Path, lines: IO[bytes], matrices: IO[bytes]) -> None:
        self.folder, self._lines, self.matrices = folder, lines, matrices
        self.steps: list[list[Placed]] = []
        self.choices: Any = None

    @property
    def has_work(self) -> bool:
        return bool(self.steps) or self.choices is not None

    def read(self, fingerprint: str) -> None:
        """Takes the work up to the first damage, if it is this run's, and drops the rest."""
        kept = end = 0
        for line in self._lines:
            record = _record(line)
            if record is None:
                break
            if not kept and record != {"fingerprint": fingerprint}:
                _log.info("A stopped run had another model, text, option or machine, so this one starts anew.")
                break
            if "matrices" in record:
                if not all(map(self._is_intact, step := _placed(record))):
                    break
                self.steps.append(step)
                end = max([end, *(one.end for one in step)])
            self.choices = record.get("choices", self.choices)
            kept += len(line)
        with write_errors(self.folder):
            for file, size in ((self._lines, kept), (self.matrices, end)):
                file.truncate(size)
                file.seek(size)
        if not kept:
            self._append({"fingerprint": fingerprint})

    def add_choices(self, choices: Any) -> None:
        self._append({"choices": choices})
        self.choices = choices

    def add_step(self, step: Sequence[Placed]) -> None:
        with write_errors(self.folder):
            os.fsync(self.matrices.fileno())
        self._append(_step_record(step))
        self.steps.append(list(step))

    def _append(self, record: dict[str, Any]) -> None:
        text = json.dumps(record).encode()
        with write_errors(self.folder):
            self._lines.write(b"%08x %s\n" % (zlib.crc32(text), text))
            self._lines.flush()
            os.fsync(self._lines.fileno())

    def _is_intact(self, placed: Placed) -> bool:
        checksum = 0
        self.matrices.seek(placed.offset)
        for start in range(placed.offset, placed.end, _READ_BYTES):
            checksum = zlib.crc32(self.matrices.read(min(_READ_BYTES, placed.end - start)), checksum)
        return checksum == placed.checksum


def folder_for(output: Path) -> Path:
    name = os.fsencode(output.name)[: _LONGEST_NAME - len(_SUFFIX)].decode(errors="ignore")
    return lasting_folder(output) / (name + _SUFFIX)


def lines_bytes(transformed_widths: Iterable[int], matrices: int) -> int:
    """About the size of a journal's own file."""
    return 3 * sum(transformed_widths) + _BYTES_PER_MATRIX * matrices


def kept_bytes(output: Path) -> int:
    """The room that a stopped run takes. The next run either uses that or frees it."""
    try:
        return (folder_for(output) / _MATRICES).stat().st_size
    except OSError:
        return 0


@contextmanager
def open_journal(output: Path, fingerprint: str) -> Iterator[Journal | None]:
    """None if the folder cannot be had. It is kept only if the block is stopped by something that may pass."""
    folder = folder_for(output)
    _remove_abandoned(folder)
    with ExitStack() as stack:
        # On some disks, Windows keeps the names of removed files, and so their folder, until they are closed.
        once_closed = stack.enter_context(ExitStack())
        try:
            folder.mkdir(0o700, exist_ok=True)
            lines = stack.enter_context(_locked(folder))
            journal = Journal(folder, lines, stack.enter_context(_private_file(folder / _MATRICES)))
        except OSError as error:
            _log.warning("If this run is stopped, it cannot go on: %s: %s.", folder, error.strerror)
            journal = None
        if journal is None:
            yield None
            return
        once_closed.callback(_remove_if_empty, folder)
        try:
            sync_folder(folder)
            sync_folder(folder.parent)
            journal.read(fingerprint)
            yield journal
        except BaseException as error:
            is_lasting = isinstance(error, Error) and not isinstance(error, WriteError | MemoryError)
            if is_lasting or not _has_steps(folder):
                _remove(folder)
            else:
                _log.info("The same command goes on from here. To give the work up, delete %s.", folder)
            raise
        _remove(folder)


@contextmanager
def _private_file(path: Path) -> Iterator[IO[bytes]]:
    file = open(path, "r+b", opener=private)  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # After a full disk, closing fails in the same way.
            file.close()


@contextmanager
def _locked(folder: Path) -> Iterator[IO[bytes]]:
    """The journal's file, for this process alone."""
    if not is_own_folder(folder, or_disks_owner=True):
        raise OSError(0, "it is not a folder of this user's")
    with _private_file(folder / _LINES) as file:
        number = file.fileno()
        # Until it was locked, another run could remove it.
        if not (lock(number, wait=False) and os.path.samestat(os.fstat(number), (folder / _LINES).stat())):
            raise OSError(0, "another run is using it, or the disk has no locks")
        yield file


def _has_steps(folder: Path) -> bool:
    with suppress(OSError), open(folder / _LINES, "rb", opener=shared) as file:
        return bool(file.readline() and file.read(1))
    return False


def _remove_abandoned(own: Path) -> None:
    """Removes the folders for other outputs that hold no work, or that nobody has come back to."""
    for folder in own.parent.glob(f"*{_SUFFIX}"):
        with suppress(OSError):
            is_old = (folder / _LINES).stat().st_mtime < time.time() - _KEPT_DAYS * 24 * 3600
            if folder != own and (is_old or not _has_steps(folder)):
                with _locked(folder):
                    _remove(folder)
                _remove_if_empty(folder)


def _remove(folder: Path) -> None:
    with suppress(OSError):
        # The journal goes last, since it marks the folder as ours.
        for name in (_MATRICES, _LINES):
            (folder / name).unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _record(line: bytes) -> Any:
    checksum, _, text = line.removesuffix(b"\n").partition(b" ")
    return json.loads(text) if line.endswith(b"\n") and checksum == b"%08x" % zlib.crc32(text) else None


def format_record(form: Format) -> str | dict[str, Any]:
    return form.name if is_ggml_block(form) else asdict(form)


def recorded_format(record: str | dict[str, Any]) -> Format:
    if isinstance(record, str):
        return BLOCK_FORMATS[record]
    return Tiled(**{**record, "table": tuple(record["table"])}) if "bits" in record else Plain(**record)


def _step_record(step: Sequence[Placed]) -> dict[str, Any]:
    transforms = list(dict.fromkeys(one.transform for one in step))  # Matrices that shared one must do so again.
    matrices = [
        {**vars(one), "format": format_record(one.format), "transform": transforms.index(one.transform)} for one in step
    ]
    return {"matrices": matrices, "transforms": [one and _transform_record(one) for one in transforms]}


def _transform_record(transform: InputTransform) -> list[Any]:
    parts = {name: [one.dtype.str, b64encode(one.tobytes()).decode()] for name, one in transform.stored().items()}
    return [parts, int(transform.hadamard)]


def _placed(record: dict[str, Any]) -> list[Placed]:
    transforms = [one and _recorded_transform(*one) for one in record["transforms"]]
    return [
        Placed(**one | {"format": recorded_format(one["format"]), "transform": transforms[one["transform"]]})
        for one in record["matrices"]
    ]


def _recorded_transform(parts: dict[str, list[str]], hadamard: int) -> InputTransform:
    arrays = {name: np.frombuffer(b64decode(text), dtype) for name, (dtype, text) in parts.items()}
    return InputTransform(arrays.get("order"), arrays.get("scales"), hadamard)
