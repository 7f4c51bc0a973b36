"""Merges a LoRA adapter into a checkpoint's tensors as they are read, before any of their rows are rearranged."""

from collections.abc import Mapping
from dataclasses import replace

from nspeed.convert.adapter import Adapter
from nspeed.convert.config import Config
from nspeed.convert.families import layout_for
from nspeed.convert.layout import AnyOf, Layout, Source
from nspeed.convert.lora_experts import merge_experts
from nspeed.convert.low_rank import ADVICE, add_bias, merge_layer, replace_rows
from nspeed.convert.tensors import CheckpointTensor, transposed
from nspeed.errors import CheckpointError

_WHOLE = {"weight": ".weight", "base_layer": ".weight", "bias": ".bias", "base_layer.bias": ".bias", "parameter": ""}


class _Names:
    """Finds the checkpoint's name for one of the adapter's: either may lack the base model's prefix."""

    def __init__(self, layout: Layout, stored: Mapping[str, CheckpointTensor]) -> None:
        self._layout = layout
        self._stored = {self._bare(name): name for name in stored}
        sources = {name: source for name, source in layout.tensors.items() if isinstance(source, Source)}
        # PEFT decides fan_in_fan_out by each layer's class, whatever its config says.
        self._transposed = {self._bare(source.name) for source in sources.values() if source.arrange is transposed}
        self._heads = [self._bare(name) for name in layout.head_names]
        self.embedding = self.find(sources["token_embd.weight"].name)
        self.head = next((self._stored[name] for name in self._heads if name in self._stored), None)
        if layout.tied and self._heads:  # One tensor may stand for both, and the adapter may name either.
            self.embedding = self.embedding or sources["token_embd.weight"].name
            self.head = self.head or layout.head_names[0]
            self._stored[self._bare(self.embedding)] = self.embedding
        for ways in (one for one in layout.tensors.values() if isinstance(one, AnyOf)):
            # transformers may hold a tensor under another name than it saves it by.
            spellings = [self._bare(way.name) for way in ways.options if isinstance(way, Source)]
            if found := next(filter(None, map(self.find, spellings)), None):
                self._stored |= dict.fromkeys(spellings, found)
        if self.head:
            self._stored |= dict.fromkeys(self._heads, self.head)

    def find(self, name: str) -> str | None:
        return self._stored.get(self._bare(name))

    def is_transposed(self, name: str) -> bool:
        return self._bare(name) in self._transposed

    def _bare(self, name: str) -> str:
        return _without_prefix(name, self._layout)


def _without_prefix(name: str, layout: Layout) -> str:
    found = [prefix for prefix in (layout.base_prefix, *layout.other_prefixes) if name.startswith(prefix)]
    return name.removeprefix(max(found, key=len, default=""))


def with_adapter_vocabulary(config: Config, adapter: Adapter) -> Config:
    """An adapter that brings its own embedding may have been trained with added tokens."""
    layout = layout_for(config)
    source = layout.tensors["token_embd.weight"]
    name = _without_prefix(source.name, layout) if isinstance(source, Source) else None
    for module, parts in adapter.modules.items():
        whole = parts.get("weight") or parts.get("base_layer")
        if whole and len(whole.shape) == 2 and _without_prefix(f"{module}.weight", layout) == name:
            sizes = {key: whole.shape[0] for key in ("vocab_size", "padded_vocab_size") if config.has(key)}
            return replace(config, values={**config.values, **sizes})
    return config


def merge_adapter(
    adapter: Adapter, layout: Layout, stored: Mapping[str, CheckpointTensor]
) -> dict[str, CheckpointTensor]:
    names, tensors = _Names(layout, stored), dict(stored)
    modules = {name: parts for name, parts in adapter.modules.items() if not name.startswith(layout.left_out)}

    def target(name: str) -> str:
        if (found := names.find(name)) is None or found not in tensors:
            raise CheckpointError(f"The adapter changes {name}, and the checkpoint has no such tensor. {ADVICE}")
        return found

    pair = [name for name in (names.embedding, names.head) if name and layout.tied]
    shared = next((tensors[name] for name in pair if name in tensors), None)
    if shared:
        tensors |= {name: shared for name in pair if name not in tensors}

    for module, parts in modules.items():
        for role in parts.keys() & _WHOLE.keys():
            name = target(module + _WHOLE[role])
            # A wrapped layer's weight is still the tied one, while a module that was saved whole is a copy.
            for tied in pair if role == "base_layer" and name in pair else ():
                tensors[tied] = parts[role] if tensors[tied] is shared else tensors[tied]
            tensors[name] = parts[role]
    for module, parts in modules.items():
        left = {role: tensor for role, tensor in parts.items() if role not in _WHOLE}
        if "lora_B.bias" in left:
            name = target(f"{module}.bias")
            tensors[name] = add_bias(adapter, module, tensors[name], left.pop("lora_B.bias"))
        if "trainable_tokens_delta" in left:
            name, rows = target(f"{module}.weight"), left.pop("trainable_tokens_delta")
            for tied in pair if name in pair else [name]:
                tensors[tied] = replace_rows(module, tensors[tied], adapter.trained_tokens(module), rows)
        if left and not merge_experts(adapter, module, left, layout, tensors, names.find):
            name = target(f"{module}.weight")
            tensors[name] = merge_layer(adapter, module, tensors[name], left, names.is_transposed(name))

    if len(pair) == 2 and tensors.get(pair[0]) is tensors.get(pair[1]):
        tensors.pop(pair[1], None)
    return tensors
