"""Matches a checkpoint's tensors with a tensor map: each must be there, have its shape, and be used."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from nspeed.convert.quantized.packed import Packed
from nspeed.convert.readers.tensor_names import without_outer_prefix
from nspeed.convert.tensor_map import AnyOf, Computed, Join, Source, Stack, TensorMap
from nspeed.convert.tensors import FLOAT_TYPES, CheckpointTensor, Rearranged, joined, stacked, transposed, values_from
from nspeed.errors import CheckpointError
from nspeed.formats.source import Tensor

log = logging.getLogger("nspeed")

_EMBEDDING = "token_embd.weight"
_HEAD = "output.weight"
_ADVICE = "Check that the config belongs to these weights."
_LORA_PART = re.compile(r"\.lora_(embedding_)?[AB]\b")


class _Unclaimed:
    """The checkpoint's tensors, and those that no GGUF tensor has taken yet. Several may take parts of one."""

    def __init__(
        self,
        tensor_map: TensorMap,
        stored: Mapping[str, CheckpointTensor],
        why_missing: Callable[[Sequence[str]], str | None],
    ) -> None:
        self._why_missing = why_missing
        self.tensors = {
            name: tensor
            for name, tensor in stored.items()
            if not name.endswith(tensor_map.buffers) and not name.startswith(tensor_map.left_out)
        }
        self._all = dict(self.tensors)
        self._prefixes = _prefixes(tensor_map)

    def find(self, *names: str) -> str | None:
        spellings = (prefix + name for name in names for prefix in self._prefixes)
        return next((spelling for spelling in spellings if spelling in self._all), None)

    def choose(self, ways: AnyOf) -> Source | Stack:
        """The first that the checkpoint has. Ways that have the same name differ in shape."""
        firsts = ((way, way.parts[0] if isinstance(way, Stack) else way) for way in ways.options)
        found = [(way, self._all[name].shape == one.shape) for way, one in firsts if (name := self.find(one.name))]
        return max(found, key=lambda one: one[1])[0] if found else ways.options[0]

    def missing(self, name: str) -> str | None:
        """Why there is no such tensor, if it is not the config's fault."""
        spellings = [prefix + name for prefix in self._prefixes]
        if reason := self._why_missing(spellings):
            return reason
        nothing_fits = len(self._all) - len(self.tensors) <= 1  # The head may lie outside the wrapper.
        for spelling in spellings if nothing_fits else ():
            if found := [stored for stored in self._all if stored.endswith(f".{spelling}")]:
                prefixes = " and ".join(repr(stored.removesuffix(spelling)) for stored in found[:3])
                return (
                    f"{self._all[found[0]].origin or 'The checkpoint'} has {spelling} only under the prefix "
                    f"{prefixes}, which other tensors lack. Save the one model that you mean with `save_pretrained`."
                )
        return None

    def take(self, source: Source) -> Tensor:
        name = self.find(source.name)
        if name is None:
            lacks = f"The checkpoint lacks the tensor {self._prefixes[0]}{source.name}. {_ADVICE}"
            raise CheckpointError(self.missing(source.name) or lacks)
        tensor = self._all[name]
        where = tensor.origin or "The checkpoint"
        self.tensors.pop(name, None)
        if isinstance(tensor, Packed) and source.arrange is transposed:  # Quantizers turn such a layer themselves.
            source = Source(source.name, source.shape[::-1])
        if tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"{where}: the tensor {name} has type {tensor.dtype}. Convert a checkpoint in f32, f16 or bf16 instead."
            )
        if tensor.shape != source.shape:
            raise CheckpointError(
                f"{where}: the tensor {name} has shape {list(tensor.shape)}, "
                f"but the config gives {list(source.shape)}. {_ADVICE}"
            )
        arranged = source.arrange(tensor)
        return arranged if isinstance(arranged, CheckpointTensor | Rearranged) else values_from(arranged, tensor)


def _prefixes(tensor_map: TensorMap) -> tuple[str, ...]:
    return tensor_map.base_prefix, *tensor_map.other_prefixes, ""


def as_own_model(tensor_map: TensorMap, stored: Mapping[str, CheckpointTensor]) -> dict[str, CheckpointTensor]:
    """The tensors without the name of the attribute in which a training module held the model."""
    sources = (source for source in tensor_map.tensors.values() if isinstance(source, Source))
    return without_outer_prefix(
        stored, {prefix + source.name for source in sources for prefix in _prefixes(tensor_map)}
    )


def _equal(first: Tensor, second: Tensor) -> bool:
    return all(np.array_equal(first.rows(*block), second.rows(*block)) for block in first.blocks())


def _without_copies(tensor_map: TensorMap, source: Source, unclaimed: _Unclaimed) -> Source:
    """The embedding under the first of its names that the checkpoint has. Under the others it must be the same."""
    names = (source.name, *tensor_map.embedding_copies)
    first, *others = [replace(source, name=name) for name in names if unclaimed.find(name)] or [source]
    for other in others:
        if not _equal(unclaimed.take(first), unclaimed.take(other)):
            raise CheckpointError(
                f"The tensors {first.name} and {other.name} differ, and this model has one embedding."
            )
    return first


def _take_vocabulary(tensor_map: TensorMap, source: Source, unclaimed: _Unclaimed) -> dict[str, Tensor]:
    """Tie as transformers does: either of a tied pair stands for both, and two that differ are not tied."""
    head_name = unclaimed.find(*tensor_map.head_names)
    if head_name is None:
        embedding = unclaimed.take(source)
        if not tensor_map.tied:
            raise CheckpointError(
                unclaimed.missing(tensor_map.head_names[0])
                or f"The checkpoint lacks the output head {tensor_map.head_names[0]}. If the model uses its embedding "
                'as the head, set "tie_word_embeddings": true in its config.'
            )
        return {_EMBEDDING: embedding}
    head = unclaimed.take(replace(source, name=head_name))
    if tensor_map.tied and unclaimed.find(source.name) is None:
        return {_EMBEDDING: head}
    embedding = unclaimed.take(source)
    if tensor_map.tied:
        if _equal(embedding, head):
            return {_EMBEDDING: embedding}
        log.warning("The config ties %s to the embedding, but their values differ, so both are kept.", head_name)
    return {_EMBEDDING: embedding, _HEAD: head}


def _computed(declared: Computed, unclaimed: _Unclaimed) -> Tensor:
    chosen = (unclaimed.choose(part) if isinstance(part, AnyOf) else part for part in declared.parts)
    parts = [unclaimed.take(part) for part in chosen if isinstance(part, Source)]
    made = Tensor(declared.shape, lambda start, stop: declared.combine(*(part.read() for part in parts))[start:stop])
    return values_from(made, *parts)


def _refuse_unused(unused: Mapping[str, CheckpointTensor]) -> NoReturn:
    names = sorted(unused)
    if lora := next(filter(_LORA_PART.search, names), None):
        raise CheckpointError(
            f"{unused[lora].origin} was saved with its LoRA adapter unmerged, as {lora} shows, and does not hold the "
            "adapter's scale. Save the model after PEFT's `merge_and_unload`, or save the adapter for --lora."
        )
    others = f" and {len(names) - 3} more" if len(names) > 3 else ""
    raise CheckpointError(
        f"{unused[names[0]].origin or 'The checkpoint'} has tensors that the config gives no place: "
        f"{', '.join(names[:3])}{others}. Leaving them out could change the model's output. {_ADVICE}"
    )


def bind(
    tensor_map: TensorMap,
    stored: Mapping[str, CheckpointTensor],
    why_missing: Callable[[Sequence[str]], str | None] = lambda spellings: None,
) -> dict[str, Tensor]:
    unclaimed = _Unclaimed(tensor_map, stored, why_missing)
    tensors: dict[str, Tensor] = {}
    for name, declared in tensor_map.tensors.items():
        source = unclaimed.choose(declared) if isinstance(declared, AnyOf) else declared
        if isinstance(source, Tensor):
            tensors[name] = source
        elif isinstance(source, Stack):
            tensors[name] = stacked([unclaimed.take(part) for part in source.parts])
        elif isinstance(source, Computed):
            tensors[name] = _computed(source, unclaimed)
        elif isinstance(source, Join):
            tensors[name] = joined([unclaimed.take(part) for part in source.parts])
        elif name == _EMBEDDING and _HEAD not in tensor_map.tensors:
            tensors |= _take_vocabulary(tensor_map, _without_copies(tensor_map, source, unclaimed), unclaimed)
        else:
            tensors[name] = unclaimed.take(source)
    if unused := {name: one for name, one in unclaimed.tensors.items() if not one.spare}:
        _refuse_unused(unused)
    return tensors
