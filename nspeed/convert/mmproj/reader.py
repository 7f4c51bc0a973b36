"""An open mmproj file, which a family's `from_mmproj` puts in the terms of our own files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nspeed.convert.hparams import ARCHITECTURE_KEY, HParams
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.metadata import damaged_key, get_bool, get_int, get_str
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Bytes, Floats, Metadata, MetadataValue, Tensor
from nspeed.formats.weights.stored import Weight
from nspeed.formats.weights.weight_format import Plain
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

_VISION = "clip.vision"
_OF_IMAGES, _OF_SOUND = ("v.", "mm."), "mm.a."
_BLOCK_NAMES = {".ln1.": ".attn_norm.", ".ln2.": ".ffn_norm.", ".attn_out.": ".attn_output."}
_SWAPPED_NAMES = {".ffn_up.": ".ffn_down.", ".ffn_down.": ".ffn_up."}


def is_mmproj(metadata: Metadata) -> bool:
    """The first converters wrote no `general.type`."""
    return get_str(metadata, "general.type", "") == "mmproj" or get_str(metadata, ARCHITECTURE_KEY, "") == "clip"


def projector_type(metadata: Metadata) -> str:
    """A file that has an audio encoder too names a type for each."""
    return get_str(metadata, f"{_VISION}.projector_type", "") or get_str(metadata, "clip.projector_type", "")


@dataclass(frozen=True)
class TextModel:
    """What a tower needs to know of the model that it joins."""

    metadata: Metadata
    tokenizer: Tokenizer
    known_tokens: int


@dataclass(frozen=True)
class _Computed(Weight):
    values: Floats = field(kw_only=True, compare=False, repr=False)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def data(self) -> Bytes:
        return self.values.reshape(-1).view(np.uint8)

    def stored_values(self, start: int, stop: int) -> Floats:
        return self.values.reshape(-1, *self.shape[1:][-1:])[start:stop]


class Mmproj:
    """It changes the names and shapes in `file.weights`, whose data stays in the file. Sound's tensors are dropped."""

    def __init__(self, file: ModelFile, text: TextModel) -> None:
        self._file, self._text = file, text
        self._holder = next(iter(file.weights.values())).file
        self.kind = projector_type(file.metadata)
        self.clip, self.text = HParams({**file.metadata, ARCHITECTURE_KEY: _VISION}), HParams(text.metadata)
        self.keys: dict[str, MetadataValue] = {
            "nspeed.vision.head_count": get_int(file.metadata, f"{_VISION}.attention.head_count", 0),
            "nspeed.vision.layer_norm_epsilon": self.clip.number("attention.layer_norm_epsilon"),
            "nspeed.vision.activation": _activation(file.metadata),
        }
        spellings = dict(_BLOCK_NAMES)
        up = file.weights.get("v.blk.0.ffn_up.weight")
        if up and up.shape[-1] != self.clip.count("embedding_length"):  # As converters wrote until May 2025.
            spellings |= _SWAPPED_NAMES
        file.weights = {
            _respelled(name, spellings): weight
            for name, weight in file.weights.items()
            if name.startswith(_OF_IMAGES) and not name.startswith(_OF_SOUND)
        }

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: weight.tensor() for name, weight in self._file.weights.items()}

    def set_keys(self, keys: Mapping[str, MetadataValue]) -> None:
        self.keys.update(keys)

    def numbers(self, key: str) -> list[float]:
        values = self._file.metadata.get(f"{_VISION}.{key}")
        if not isinstance(values, np.ndarray):
            raise damaged_key(f"{_VISION}.{key}")
        return list(values.tolist())

    def colors(self) -> dict[str, Any]:
        return {"rescale": 1 / 255, "mean": self.numbers("image_mean"), "std": self.numbers("image_std")}

    def has_token(self, text: str) -> bool:
        """Whether the text is always one token, which has an embedding."""
        token = self._text.tokenizer.id_of(text)
        return token is not None and token in self._text.tokenizer.added_tokens and token < self._text.known_tokens

    def token(self, text: str) -> int:
        if not self.has_token(text):
            raise ModelFileError(f"The text model lacks the special token {text}, which its images need.")
        return self._text.tokenizer.id_of(text) or 0

    def rename(self, name: str, new_name: str) -> None:
        self._file.weights[new_name] = self._pop(name)

    def reshape(self, name: str, *shape: int) -> None:
        """One length may be -1."""
        weight = self._pop(name)
        shape = tuple(math.prod(weight.shape) // -math.prod(shape) if size == -1 else size for size in shape)
        if isinstance(weight.format, Plain) and math.prod(shape) == math.prod(weight.shape):
            self._file.weights[name] = replace(weight, shape=shape)
        else:
            self.put(name, weight.read().reshape(shape))

    def take(self, name: str) -> Floats:
        """Remove a tensor, and return its values."""
        return self._pop(name).read()

    def put(self, name: str, values: Floats) -> None:
        """Add a tensor, which stays in memory."""
        values = np.ascontiguousarray(values, np.float32)
        self._file.weights[name] = _Computed(self._holder, name, values.shape, Plain("f32"), values=values)

    def _pop(self, name: str) -> Weight:
        if name not in self._file.weights:
            raise ModelFileError(f"It lacks the tensor {name}, which a projector of the type {self.kind} needs.")
        return self._file.weights.pop(name)


def _respelled(name: str, spellings: Mapping[str, str]) -> str:
    found = next((theirs for theirs in spellings if theirs in name and name.startswith("v.blk.")), None)
    return name.replace(found, spellings[found]) if found else name


def _activation(metadata: Metadata) -> str:
    if get_bool(metadata, "clip.use_gelu", False):
        return "gelu_tanh"
    return "silu" if get_bool(metadata, "clip.use_silu", False) else "quick_gelu"
