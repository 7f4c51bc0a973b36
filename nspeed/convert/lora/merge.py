"""Merges a LoRA adapter into a checkpoint's tensors as they are read, before any of their rows are rearranged."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.lora.adapter import MERGE_IN_PEFT, Adapter
from nspeed.convert.tensor_map import AnyOf, Source, Stack, TensorMap
from nspeed.convert.tensors import CheckpointTensor, transposed
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats, Tensor

_ADVICE = "Check that the adapter was trained on this model."
# The parts of an adapter's module that replace a tensor outright, and the suffix of that tensor's name.
_REPLACEMENTS = {
    "weight": ".weight",
    "base_layer": ".weight",
    "bias": ".bias",
    "base_layer.bias": ".bias",
    "parameter": "",
}


def _check_shape(name: str, tensor: CheckpointTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise CheckpointError(
            f"The adapter's {name} has shape {list(tensor.shape)}, but the model and the adapter's config give "
            f"{list(shape)}. {_ADVICE}"
        )


def _transposed(tensor: CheckpointTensor) -> CheckpointTensor:
    return replace(tensor, shape=tensor.shape[::-1], rows=tensor.columns, columns=tensor.rows)


def _merge_layer(
    adapter: Adapter, module: str, base: CheckpointTensor, parts: dict[str, CheckpointTensor], transpose: bool
) -> CheckpointTensor:
    """W + scale B A, with W as [outputs, inputs]. DoRA then scales each row to its trained magnitude."""
    kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
    expected = [f"{kind}_A", f"{kind}_B", *["lora_magnitude_vector"] * adapter.config.flag("use_dora", False)]
    if sorted(parts) != sorted(expected):
        raise CheckpointError(
            f"The adapter has {', '.join(sorted(parts))} for {module}, and its config calls for {', '.join(expected)}. "
            "Download it again."
        )
    if len(base.shape) != 2:
        raise CheckpointError(f"The adapter changes {module}, which is not a matrix. {MERGE_IN_PEFT}")
    transpose = transpose or kind == "lora_embedding"
    weight = _transposed(base) if transpose else base
    (outputs, inputs), rank, scale = weight.shape, adapter.rank(module), np.float32(adapter.scale(module))
    for role, shape in zip(expected, ((rank, inputs), (outputs, rank), (outputs,)), strict=False):
        _check_shape(f"{module}.{role}", parts[role], shape)
    a, b = parts[expected[0]], parts[expected[1]]

    def rows(start: int, stop: int) -> Floats:
        return weight.rows(start, stop) + (scale * b.rows(start, stop)) @ a.read()

    def columns(start: int, stop: int) -> Floats:
        return weight.columns(start, stop) + a.columns(start, stop) @ (scale * b.read()).T

    merged = replace(weight, rows=rows, columns=columns)
    if "lora_magnitude_vector" in parts:
        merged = _with_magnitudes(merged, parts["lora_magnitude_vector"], stored_as_columns=transpose)
    return _transposed(merged) if transpose else merged


def _with_magnitudes(
    weight: CheckpointTensor, magnitudes: CheckpointTensor, *, stored_as_columns: bool
) -> CheckpointTensor:
    @functools.cache
    def factors() -> Floats:
        stored = _transposed(weight) if stored_as_columns else weight  # One more pass, in the order of the file.
        blocks = (np.square(stored.rows(*block), dtype=np.float64) for block in stored.blocks())
        sums = [block.sum(axis=0 if stored_as_columns else 1) for block in blocks]
        squares = np.sum(sums, axis=0) if stored_as_columns else np.concatenate(sums)
        return np.asarray(magnitudes.read() / np.sqrt(squares), np.float32)

    return replace(
        weight,
        rows=lambda start, stop: weight.rows(start, stop) * factors()[start:stop, None],
        columns=lambda start, stop: weight.columns(start, stop) * factors(),
    )


def _add_bias(adapter: Adapter, module: str, base: CheckpointTensor, bias: CheckpointTensor) -> CheckpointTensor:
    _check_shape(f"{module}.lora_B.bias", bias, base.shape)
    scale = np.float32(adapter.scale(module))
    return replace(base, rows=lambda start, stop: base.rows(start, stop) + scale * bias.rows(start, stop))


def _replace_rows(module: str, base: CheckpointTensor, ids: list[int], new: CheckpointTensor) -> CheckpointTensor:
    _check_shape(f"{module}.trainable_tokens_delta", new, (len(ids), *base.shape[1:]))
    if not all(0 <= token_id < base.shape[0] for token_id in ids):
        raise CheckpointError(f"The adapter trains tokens beyond the {base.shape[0]} of {module}. {_ADVICE}")
    places = np.array(ids, np.int64)

    def rows(start: int, stop: int) -> Floats:
        values, inside = base.rows(start, stop), (start <= places) & (places < stop)
        values[places[inside] - start] = new.read()[inside]
        return values

    def columns(start: int, stop: int) -> Floats:
        values = base.columns(start, stop)
        values[:, places] = new.columns(start, stop)
        return values

    return replace(base, rows=rows, columns=columns)


def _merge_experts(
    adapter: Adapter,
    module: str,
    parts: dict[str, CheckpointTensor],
    tensor_map: TensorMap,
    tensors: dict[str, CheckpointTensor],
    find: Callable[[str], str | None],
) -> bool:
    """Change `tensors` if `module` holds fused experts, and say whether it does. `find` gives a name in `tensors`."""
    owner = module.replace(".base_layer", "")  # PEFT wraps the module once for each parameter.
    fused = [
        (name, any_of, option)
        for name, any_of in tensor_map.tensors.items()
        if isinstance(any_of, AnyOf)
        for option in any_of.options
        if isinstance(option, Source)
        and len(option.shape) == 3
        and f".{owner}".endswith(f".{option.name.rpartition('.')[0]}")
    ]
    if not fused:
        return False
    if sorted(parts) != ["lora_A", "lora_B"]:
        raise CheckpointError(f"The adapter has {', '.join(sorted(parts))} for {module}. {MERGE_IN_PEFT}")
    a, b = parts["lora_A"], parts["lora_B"]
    # The adapter does not name the parameter, but no two have the same shape.
    fused = [
        (name, any_of, option) for name, any_of, option in fused if option.shape[1:] == (*b.shape[:1], *a.shape[1:])
    ]
    if not fused:
        raise CheckpointError(f"The shapes of the adapter's {module} fit none of the experts' matrices. {_ADVICE}")
    joint = fused[0][2]
    count, outputs, inputs = joint.shape
    parameter = f"{owner}.{joint.name.rpartition('.')[2]}"
    rank, scale = adapter.rank(parameter), np.float32(adapter.scale(parameter))
    _check_shape(f"{module}.lora_A", a, (count * rank, inputs))
    _check_shape(f"{module}.lora_B", b, (outputs, rank * count))

    def change(start: int, stop: int) -> Floats:
        """Rows of all experts in turn. A's rows are [expert, rank], and B's columns are [rank, expert]."""
        pieces = []
        for expert in range(start // outputs, (stop - 1) // outputs + 1):
            first, last = max(start - expert * outputs, 0), min(stop - expert * outputs, outputs)
            pieces.append(scale * b.rows(first, last)[:, expert::count] @ a.rows(expert * rank, (expert + 1) * rank))
        return np.concatenate(pieces)

    def add(name: str | None, shape: tuple[int, ...], first: int) -> None:
        # Binding reports a tensor that is missing or misshapen.
        if name and (base := tensors[name]).shape == shape:
            merged = Tensor.from_matrix(shape, lambda i, j: base.matrix().rows(i, j) + change(first + i, first + j))
            tensors[name] = replace(base, rows=merged.rows, matrix_rows=merged.matrix_rows)

    add(find(joint.name), joint.shape, 0)
    for name, any_of, _ in fused:
        for stack in (option for option in any_of.options if isinstance(option, Stack)):
            first = outputs // 2 if "ffn_up" in name else 0
            for expert, part in enumerate(stack.parts):
                add(find(part.name), part.shape, expert * outputs + first)
    return True


class _Names:
    """Finds the checkpoint's name for one of the adapter's: either may lack the base model's prefix."""

    def __init__(self, tensor_map: TensorMap, stored: Mapping[str, CheckpointTensor]) -> None:
        self._bare = functools.partial(_without_prefix, tensor_map=tensor_map)
        self._stored = {self._bare(name): name for name in stored}
        sources = {name: source for name, source in tensor_map.tensors.items() if isinstance(source, Source)}
        # PEFT decides fan_in_fan_out by each layer's class, whatever its config says.
        self._transposed = {self._bare(source.name) for source in sources.values() if source.arrange is transposed}
        self._heads = [self._bare(name) for name in tensor_map.head_names]
        self.embedding = self.find(sources["token_embd.weight"].name)
        self.head = next((self._stored[name] for name in self._heads if name in self._stored), None)
        if tensor_map.tied and self._heads:  # One tensor may stand for both, and the adapter may name either.
            self.embedding = self.embedding or sources["token_embd.weight"].name
            self.head = self.head or tensor_map.head_names[0]
            self._stored[self._bare(self.embedding)] = self.embedding
        for any_of in (one for one in tensor_map.tensors.values() if isinstance(one, AnyOf)):
            # transformers may hold a tensor under another name than it saves it by.
            spellings = [self._bare(option.name) for option in any_of.options if isinstance(option, Source)]
            if found := next(filter(None, map(self.find, spellings)), None):
                self._stored |= dict.fromkeys(spellings, found)
        if self.head:
            self._stored |= dict.fromkeys(self._heads, self.head)

    def find(self, name: str) -> str | None:
        return self._stored.get(self._bare(name))

    def is_transposed(self, name: str) -> bool:
        return self._bare(name) in self._transposed


def _without_prefix(name: str, tensor_map: TensorMap) -> str:
    found = [prefix for prefix in (tensor_map.base_prefix, *tensor_map.other_prefixes) if name.startswith(prefix)]
    return name.removeprefix(max(found, key=len, default=""))


def with_adapter_vocabulary(config: Config, tensor_map: TensorMap, adapter: Adapter) -> Config:
    """An adapter that brings its own embedding may have been trained with added tokens."""
    source = tensor_map.tensors["token_embd.weight"]
    name = _without_prefix(source.name, tensor_map) if isinstance(source, Source) else None
    for module, parts in adapter.modules.items():
        whole = parts.get("weight") or parts.get("base_layer")
        if whole and len(whole.shape) == 2 and _without_prefix(f"{module}.weight", tensor_map) == name:
            sizes = {key: whole.shape[0] for key in ("vocab_size", "padded_vocab_size") if config.has(key)}
            return replace(config, values={**config.values, **sizes})
    return config


def merge_adapter(
    adapter: Adapter, tensor_map: TensorMap, stored: Mapping[str, CheckpointTensor]
) -> dict[str, CheckpointTensor]:
    names, tensors = _Names(tensor_map, stored), dict(stored)
    modules = {name: parts for name, parts in adapter.modules.items() if not name.startswith(tensor_map.left_out)}

    def target(name: str) -> str:
        if (found := names.find(name)) is None or found not in tensors:
            raise CheckpointError(f"The adapter changes {name}, and the checkpoint has no such tensor. {_ADVICE}")
        return found

    pair = [name for name in (names.embedding, names.head) if name and tensor_map.tied]
    shared = next((tensors[name] for name in pair if name in tensors), None)
    if shared:
        tensors |= {name: shared for name in pair if name not in tensors}

    for module, parts in modules.items():
        for role in parts.keys() & _REPLACEMENTS.keys():
            name = target(module + _REPLACEMENTS[role])
            # A wrapped layer's weight is still the tied one, while a module that was saved whole is a copy.
            for tied in pair if role == "base_layer" and name in pair else ():
                tensors[tied] = parts[role] if tensors[tied] is shared else tensors[tied]
            tensors[name] = parts[role]
    for module, parts in modules.items():
        left = {role: tensor for role, tensor in parts.items() if role not in _REPLACEMENTS}
        if "lora_B.bias" in left:
            name = target(f"{module}.bias")
            tensors[name] = _add_bias(adapter, module, tensors[name], left.pop("lora_B.bias"))
        if "trainable_tokens_delta" in left:
            name, rows = target(f"{module}.weight"), left.pop("trainable_tokens_delta")
            for tied in pair if name in pair else [name]:
                tensors[tied] = _replace_rows(module, tensors[tied], adapter.trained_tokens(module), rows)
        if left and not _merge_experts(adapter, module, left, tensor_map, tensors, names.find):
            name = target(f"{module}.weight")
            tensors[name] = _merge_layer(adapter, module, tensors[name], left, names.is_transposed(name))

    if len(pair) == 2 and tensors.get(pair[0]) is tensors.get(pair[1]):
        tensors.pop(pair[1], None)
    return tensors
