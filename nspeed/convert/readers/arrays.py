"""Reads a small file of named arrays, such as activation scales."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.files import open_file, read_json
from nspeed.convert.readers.shards import read_tensors
from nspeed.convert.tensors import FLOAT_TYPES
from nspeed.errors import InputError
from nspeed.utils.validation import listed

_SUFFIXES = (".safetensors", ".npz", ".json", ".pt", ".pth", ".bin")


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays as floats. No code in the file is run."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(f"Cannot tell what kind of file {path} is. Use {listed(_SUFFIXES)}.")
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    try:
        if suffix == ".json":
            return {name: np.array(values, np.float64) for name, values in read_json(path).items()}
        if suffix == ".npz":
            with open_file(path) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                return {name: np.asarray(arrays[name], np.float64) for name in arrays}
    except (EOFError, MemoryError, OverflowError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or holds something other than lists of numbers: {error}.") from None
    tensors = read_tensors(path)
    return {name: tensor.read() for name, tensor in tensors.items() if tensor.shape and tensor.dtype in FLOAT_TYPES}
