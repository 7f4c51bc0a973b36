"""What a build reads: a model's sizes from its GGUF keys, and its layers from its GGUF tensor names."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.metadata import get_str, get_value
from nspeed.formats.source import Floats, Metadata, Tensor
from nspeed.utils.typed_values import T, TypedValues, ValueType

ARCHITECTURE_KEY = "general.architecture"
TOWERS_KEY = "nspeed.towers"  # The `TOWERS` of the family that builds the model's image and audio encoders.
# By the end of a key's name.
_LIMITS = {
    "block_count": limits.MAX_BLOCKS,
    "head_count": limits.MAX_STATED_HEADS,
    "head_count_kv": limits.MAX_STATED_HEADS,
    "key_length": limits.MAX_STATED_HEAD_DIM,
    "key_length_swa": limits.MAX_STATED_HEAD_DIM,
}
_PER_BLOCK = ("attention.head_count", "attention.head_count_kv", "expert_used_count")


def full_key(architecture: str, key: str) -> str:
    """llama.cpp's keys go under the architecture's name. Ours already start with "nspeed."."""
    return key if key.startswith("nspeed.") else f"{architecture}.{key}"


def _checked_name(key: str, value: str) -> str:
    """Such a text ends up in messages, so it must be short and printable."""
    if len(value) > limits.MAX_WORD_LENGTH or not value.isprintable():
        raise ModelFileError(f"The model's {key} is {value!r:.80}, which is not valid as a name.")
    return value


class HParams(TypedValues):
    """A model's GGUF keys, named without their architecture. An absent key has the value that llama.cpp gives it.

    `read` gathers the full names of the keys that a build has taken into account.
    """

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self.read: set[str] = set()
        self.architecture = _checked_name(ARCHITECTURE_KEY, get_str(metadata, ARCHITECTURE_KEY))

    def has(self, key: str) -> bool:
        return self._key(key) in self._metadata

    def with_defaults(self, keys: Metadata) -> HParams:
        """For a shared layer, where an absent key means something else in this family."""
        defaults = {self._key(key): value for key, value in keys.items()}
        other = HParams(ChainMap(self._metadata, defaults))  # type: ignore[arg-type]  # It is only read.
        other.read = self.read
        return other

    def skip(self, *keys: str) -> None:
        """Let the model have keys that only repeat what its tensors show."""
        self.read.update(map(self._key, keys))

    def get(self, key: str, value_type: ValueType[T], default: T | None = None) -> T:
        stored_type = value_type
        while stored_type.wider:
            stored_type = stored_type.wider
        name = self._key(key)
        value = get_value(self._stored(key), name, stored_type) if default is None or self.has(key) else default
        if unmet := value_type.unmet(value):
            raise ModelFileError(f"The model's {name} is {value:g}, and it must be {unmet.expected}.")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = super().count(key, default)
        for ending, limit in _LIMITS.items():
            if key.endswith(ending) and value > limit:
                raise ModelFileError(f"The model's {self._key(key)} is {value}, and the limit is {limit}.")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return _checked_name(self._key(key), super().text(key, default))

    def block_flags(self, key: str) -> list[bool] | None:
        """None unless the key is a list."""
        self.read.add(self._key(key))
        value = self._metadata.get(self._key(key))
        if not isinstance(value, np.ndarray):
            return None
        if value.shape != (self.block_count,):
            raise ModelFileError(f"The model's {self._key(key)} has {value.size} values for {self.block_count} blocks.")
        return [bool(flag) for flag in value]

    @property
    def width(self) -> int:
        return self.count("embedding_length")

    @property
    def block_count(self) -> int:
        return self.count("block_count")

    @property
    def heads(self) -> int:
        return self.count("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return self.count("attention.head_count_kv", self.heads)

    @property
    def head_dim(self) -> int:
        return self.count("attention.key_length", self.width // self.heads)

    def _stored(self, key: str) -> Metadata:
        """llama.cpp takes some counts as a list with one for each block, which will do if they are all the same."""
        self.read.add(name := self._key(key))
        if key in _PER_BLOCK and isinstance(listed := self._metadata.get(name), np.ndarray):
            distinct = np.unique(listed[listed != 0])  # A block without that part, as in a hybrid, has 0.
            if listed.shape == (self.block_count,) and len(distinct) == 1:
                return {name: distinct[0]}
        return self._metadata

    def _key(self, key: str) -> str:
        return full_key(self.architecture, key)


class LayerWeights(NamedTuple):
    """Tensor names, in the order that the builder takes them: `g.linear(x, *layer)`."""

    weight: str
    bias: str | None


@dataclass(frozen=True)
class Weights:
    """The layers under one prefix. `folded` gathers the tensors whose values went into the graph itself."""

    tensors: Mapping[str, Tensor]
    prefix: str = ""
    folded: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.tensors

    def __getitem__(self, name: str) -> LayerWeights:
        weight, bias = f"{self.prefix}{name}.weight", f"{self.prefix}{name}.bias"
        if name not in self:
            raise ModelFileError(f"The model lacks the tensor {weight}, which its architecture needs.")
        return LayerWeights(weight, bias if bias in self.tensors else None)

    def outputs(self, name: str) -> int:
        """The width of what a linear layer gives."""
        return self.tensors[self[name].weight].shape[0]

    def blocks(self, count: int, name: str = "blk") -> Iterator[Weights]:
        return (replace(self, prefix=f"{name}.{index}.") for index in range(count))

    def blocks_with(self, layer: str, name: str) -> Iterator[Weights]:
        """The blocks up to the first that lacks this layer, for a tower whose depth no key gives."""
        return takewhile(lambda block: layer in block, self.blocks(len(self.tensors), name))

    def skip(self, name: str) -> None:
        """Let the model have a layer that plays no part in it."""
        self.folded.add(f"{self.prefix}{name}.weight")

    def fold(self, name: str, length: int) -> Floats:
        """Read a small vector that the graph keeps as a constant."""
        weight = self[name].weight
        if self.tensors[weight].shape != (length,):
            raise ModelFileError(f"The tensor {weight} has shape {list(self.tensors[weight].shape)}, not [{length}].")
        self.folded.add(weight)
        return self.tensors[weight].read()
