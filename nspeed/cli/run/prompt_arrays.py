"""Prompts that NumPy or torch saved: token ids, texts, or embeddings. No pickle's code ever runs."""

import logging
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError
from nspeed.formats.source import Floats

log = logging.getLogger("nspeed")

_TORCH_SUFFIXES = (".pt", ".pth")
_EMBEDDING_SUFFIXES = (".npy", *_TORCH_SUFFIXES)


def array_prompts(path: Path) -> list[str] | list[list[int]]:
    """One prompt from [tokens], or one from each row of [prompts, tokens]."""
    array = _read_npy(path)
    if array.dtype.kind == "U" and array.squeeze().ndim <= 1:
        return [text for text in array.ravel().tolist() if text.strip()]
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.round(array))).all():
        raise InputError(f"{path} holds fractions, not token ids. If they are embeddings, use --inputs_embeds.")
    if array.ndim == 3 and array.shape[1] == 1:  # What stacking a tokenizer's outputs gives.
        array = array[:, 0]
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2):
        raise InputError(
            f"{path} holds {array.dtype} of shape {list(array.shape)}. "
            "Save token ids as whole numbers, in the shape [tokens] or [prompts, tokens]."
        )
    return [list(map(int, row)) for row in np.atleast_2d(array).tolist() if row]


def read_embeddings(path: Path) -> list[Floats]:
    """[tokens, width] for each prompt in a file, or in a folder's files in the order of their numbers."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a .npy or .pt file of embeddings, or a folder of them.")
    files = sorted(path.iterdir(), key=_natural_order) if path.is_dir() else [path]
    files = [file for file in files if file.suffix.lower() in _EMBEDDING_SUFFIXES and not file.name.startswith("._")]
    if not files:
        raise InputError(f"{path} is not a .npy or .pt file, or a folder that holds some. Save the embeddings so.")
    return [prompt for file in files for prompt in _embeddings(file)]


def _natural_order(path: Path) -> list[str | int]:
    """So that 2.pt comes before 10.pt."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]


def _embeddings(path: Path) -> list[Floats]:
    prompts = []
    for array in _read_torch(path) if path.suffix.lower() in _TORCH_SUFFIXES else [_read_npy(path)]:
        if array.dtype.kind in "iu":
            raise InputError(f"{path} holds whole numbers, not embeddings. Token ids go in a .npy file, with -f.")
        if array.dtype.kind != "f" or array.ndim not in (2, 3) or not array.size:
            raise InputError(
                f"{path} holds {array.dtype} of shape {list(array.shape)}. "
                "Save embeddings as floats, in the shape [tokens, width] or [prompts, tokens, width]."
            )
        prompts += list(array.astype(np.float32).reshape(-1, *array.shape[-2:]))
    filled = [np.flatnonzero(prompt.any(axis=1)) for prompt in prompts]
    if not all(map(len, filled)):
        raise InputError(f"{path} has a prompt whose embeddings are all zeros. Remove that prompt.")
    trimmed = [prompt[rows[0] : rows[-1] + 1] for prompt, rows in zip(prompts, filled, strict=True)]
    if sum(map(len, trimmed)) < sum(map(len, prompts)):
        log.info("Taking the rows of zeros at the ends of the prompts in %s as padding.", path)
    return trimmed


def _read_npy(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        try:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # A damaged header fails in Python's own parser, with whatever that raises.
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{path} holds Python objects, such as rows of unequal length, and reading those could run code. "
                    "Pad the rows to one length, with -1 for ids and 0 for embeddings."
                ) from None
            raise InputError(f"{path} is not a .npy file, or is cut short. Save it again with numpy.save.") from None
    return array


def _read_torch(path: Path) -> list[NDArray[Any]]:
    from nspeed.convert.readers.torch_file import import_torch

    torch = import_torch(f"Reading {path}")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # torch passes on whatever its zip and pickle readers raise.
            raise InputError(
                f"{path} is damaged, or holds objects that only running its code could load. "
                "Save a plain tensor with torch.save."
            ) from None
    tensors = saved if isinstance(saved, list | tuple) else [saved]
    if not tensors or not all(isinstance(one, torch.Tensor) and one.layout == torch.strided for one in tensors):
        raise InputError(f"{path} holds a {type(saved).__name__}. Save just the tensor of embeddings with torch.save.")
    return [(one.float() if one.is_floating_point() else one).detach().numpy() for one in tensors]
