"""A digest of all that decides a calibrated file's bytes. It reveals nothing of the text."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from nspeed import __version__, _native
from nspeed.formats.source import MetadataValue, Progress, Tensor, progress_counter
from nspeed.formats.weights.stored import MAX_IO_THREADS
from nspeed.quantize.calibration.session import Session
from nspeed.quantize.options import DECLARED
from nspeed.utils import system


def fingerprint(session: Session, request: object, progress: Progress) -> str:
    """`request` has the rest of what was asked for in its repr."""
    source, digest = session.model.source, hashlib.sha256()
    machine = __version__, np.__version__, str(system.chosen_isa()), session.threads
    # The request has the formats, and the windows stand for the text.
    decisive = (name for name, one in DECLARED.items() if one.mode not in ("format", "text") and not one.is_path)
    options = [(name, getattr(session.options, name)) for name in decisive]
    digest.update(repr((machine, request, options, session.windows)).encode())
    # A checkout changes without a new version.
    for file in (*sorted(Path(__file__).parents[1].rglob("*.py")), Path(_native.__file__)):
        digest.update(file.read_bytes())
    for key, value in source.metadata.items():
        digest.update(repr((key, _plain(value))).encode())
    advance = progress_counter(progress, sum(int(np.prod(one.shape)) for one in source.tensors.values()))
    pool = ThreadPoolExecutor(min(session.threads, MAX_IO_THREADS))
    try:
        for name, tensor in source.tensors.items():
            matrix = tensor.matrix()
            digest.update(repr((name, tensor.shape)).encode())
            for sums, size in pool.map(_sums, *zip(*((matrix, *run) for run in matrix.blocks()), strict=True)):
                digest.update(sums)
                advance(size)
    finally:
        pool.shutdown(cancel_futures=True)
    return digest.hexdigest()


def _plain(value: MetadataValue) -> object:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return value if isinstance(value, str | int | float | np.generic) else list(value)


def _sums(matrix: Tensor, start: int, stop: int) -> tuple[bytes, int]:
    """The sums of the bits along both axes notice a changed or moved weight, and cost far less than a hash."""
    bits = np.ascontiguousarray(matrix.rows(start, stop), np.float32).reshape(stop - start, -1).view(np.uint32)
    return b"".join(bits.sum(axis=axis, dtype=np.uint32).tobytes() for axis in (0, 1)), bits.size
