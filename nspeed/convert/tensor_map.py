"""What a family's mapping writes: the GGUF keys that a config gives, and where each GGUF tensor comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import ARCHITECTURE_KEY, full_key
from nspeed.convert.tensors import Arrangement, as_stored
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats, Metadata, MetadataValue, Tensor
from nspeed.limits import MAX_BLOCKS


@dataclass(frozen=True)
class Source:
    """A checkpoint tensor: its name, the shape that it must have there, and how to bring it into GGUF's order."""

    name: str
    shape: tuple[int, ...]
    arrange: Arrangement = as_stored


@dataclass(frozen=True)
class Stack:
    """Checkpoint tensors of one shape that GGUF keeps as one, with a new first axis."""

    parts: tuple[Source, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parts), *self.parts[0].shape)


@dataclass(frozen=True)
class AnyOf:
    """The ways in which checkpoints store one tensor. The first, which errors name, is the publisher's."""

    options: tuple[Source | Stack, ...]


@dataclass(frozen=True)
class Join:
    """Checkpoint tensors whose rows GGUF keeps one after another."""

    parts: tuple[Source, ...]


@dataclass(frozen=True)
class Computed:
    """What `combine` makes of the whole of several small checkpoint tensors."""

    parts: tuple[Source | AnyOf, ...]
    shape: tuple[int, ...]
    combine: Callable[..., Floats]


_Declared: TypeAlias = Source | Stack | AnyOf | Join | Computed | Tensor


def _sources(declared: _Declared) -> Iterator[Source]:
    if isinstance(declared, Source):
        yield declared
    elif isinstance(declared, AnyOf):
        yield from _sources(declared.options[0])
    elif isinstance(declared, Stack | Join | Computed):
        for part in declared.parts:
            yield from _sources(part)


@dataclass
class Layers:
    """Declares tensors by GGUF name and checkpoint name, each under a prefix, such as that of one block.

    `linear`, `norm` and `layer` add ".weight" and ".bias" to the names. `layers[name] = ...` declares any other tensor.
    """

    tensors: dict[str, _Declared] = field(default_factory=dict)
    gguf_prefix: str = ""
    source_prefix: str = ""

    def __setitem__(self, name: str, declared: _Declared) -> None:
        self.tensors[self.gguf_prefix + name] = declared

    def source(self, name: str, shape: tuple[int, ...], arrange: Arrangement = as_stored) -> Source:
        return Source(self.source_prefix + name, shape, arrange)

    def stack(self, sources: Iterable[str], shape: tuple[int, ...]) -> Stack:
        return Stack(tuple(self.source(f"{source}.weight", shape) for source in sources))

    def linear(
        self, name: str, source: str, inputs: int, outputs: int, *, bias: bool, arrange: Arrangement = as_stored
    ) -> None:
        self.layer(name, source, (outputs, inputs), outputs if bias else None, arrange)

    def norm(self, name: str, source: str, width: int, *, bias: bool) -> None:
        self.layer(name, source, (width,), width if bias else None)

    def layer(
        self,
        name: str,
        source: str,
        shape: tuple[int, ...],
        bias_length: int | None = None,
        arrange: Arrangement = as_stored,
    ) -> None:
        self[f"{name}.weight"] = self.source(f"{source}.weight", shape, arrange)
        if bias_length is not None:
            self[f"{name}.bias"] = self.source(f"{source}.bias", (bias_length,), arrange)


class TensorMap(Layers):
    """The GGUF keys and tensors of a whole model, made from its config alone.

    Checkpoint names match with or without `base_prefix`, or one of `other_prefixes`. Those that end in one of `buffers`
    hold no weights, and those that start with one of `left_out` belong to a part that text does not pass through.
    """

    def __init__(self, architecture: str, *, base_prefix: str, buffers: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.architecture = architecture
        self.base_prefix = base_prefix
        self.buffers = buffers
        self.other_prefixes: tuple[str, ...] = ()
        self.left_out: tuple[str, ...] = ()
        self.metadata: dict[str, MetadataValue] = {ARCHITECTURE_KEY: architecture}
        self.head_names: tuple[str, ...] = ()
        self.embedding_copies: tuple[str, ...] = ()  # Further names under which a checkpoint may hold the embedding.
        self.tied = False
        self.mtp: TensorMap | None = None  # What a multi-token prediction layer adds, if the checkpoint has one.
        self.adapter_folders: dict[str, str] = {}  # By medium: where in the checkpoint its own LoRA adapter lies.
        # Given the processor's config, the settings of each medium that the model takes besides text.
        self.media: Callable[[Config], Mapping[str, Any]] | None = None
        # Given the checkpoint's folder and its tokenizer's keys, the keys of a speech model.
        self.speech: Callable[[Path, Metadata], Metadata] | None = None

    def set_keys(self, keys: Mapping[str, MetadataValue]) -> None:
        """Floats are rounded as the file will round them, so that the file's keys give the same graph again."""
        for key, value in keys.items():
            self.metadata[full_key(self.architecture, key)] = np.float32(value) if isinstance(value, float) else value

    def vocabulary(self, embedding: str, heads: tuple[str, ...], size: int, width: int, *, tied: bool) -> None:
        """Declare the token embedding and the LM head, which may go by any name in `heads`."""
        self.layer("token_embd", embedding, (size, width))
        self.head_names = tuple(f"{head}.weight" for head in heads)
        self.tied = tied

    def published_shapes(self) -> dict[str, tuple[int, ...]]:
        """By name, the tensors of a checkpoint in its publisher's layout."""
        shapes = {source.name: source.shape for declared in self.tensors.values() for source in _sources(declared)}
        if self.head_names and not self.tied:
            shapes[self.head_names[0]] = next(_sources(self.tensors["token_embd.weight"])).shape
        return shapes

    def blocks(self, source: str, count: int, first: int = 0) -> Iterator[Layers]:
        """Declare `count` blocks, whose checkpoint names start with `source` and a number from `first` on."""
        if count > MAX_BLOCKS:
            raise CheckpointError(f"The config asks for {count} layers, and the limit is {MAX_BLOCKS}.")
        self.set_keys({"block_count": count})
        return (Layers(self.tensors, f"blk.{index}.", f"{source}.{first + index}.") for index in range(count))
