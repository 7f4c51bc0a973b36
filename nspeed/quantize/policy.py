"""Which format each matrix gets. For ggml's types, the head, the q4_k_m mix and the fallbacks follow llama-quantize."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeGuard

from nspeed import ir
from nspeed.errors import OptionError
from nspeed.formats.source import Tensor
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS, is_ggml_block
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Activations, Format, Plain, Tiled
from nspeed.ir import Role
from nspeed.quantize import weight_types
from nspeed.quantize.config import GgmlScheme, Override, Settings

# The values of `general.file_type`. llama.cpp has none for Q4_K and Q5_K alone; its "S" mixes come closest.
FILE_TYPES = {
    "q4_0": 2,
    "q4_1": 3,
    "q8_0": 7,
    "q5_0": 8,
    "q5_1": 9,
    "q4_k": 14,
    "q4_k_m": 15,
    "q5_k": 16,
    "q6_k": 18,
    "iq4_nl": 25,
}

PER_LAYER_TABLE = "per_layer_token_embd.weight"
_LEAST_PER_LAYER_BITS = 4
_TOWER_GROUP = 128
_SMALL_BLOCK_TYPES = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_SENSITIVE = re.compile(
    r"(?P<stack>(?:\w+\.)?)blk\.(?P<layer>\d+)\.(?:(?:cross_)?attn_v|attn_qkv|ffn_down(?:_exps|_shexp)?)\.weight"
)
# Each expert gets other tokens in each step, so a stack's tokens have scales of their own.
_PER_TOKEN: dict[Activations, Activations] = {
    "per_tensor": "per_batch",
    "per_tensor_sym": "per_batch_sym",
    "per_ic_block": "per_batch_ic_block",
    "per_ic_block_sym": "per_batch_ic_block_sym",
}

_log = logging.getLogger("nspeed")


def choose_formats(
    graph: ir.Graph, roles: Mapping[str, Role], tensors: Mapping[str, Tensor], settings: Settings
) -> dict[str, Format]:
    if isinstance(settings.scheme, GgmlScheme):
        formats = _ggml_formats(settings.scheme, roles)
    else:
        formats = {name: _for_role(name, role, settings.format) for name, role in roles.items()}
    formats |= {name: _for_tower(formats[name]) for name in _only_in_towers(graph, roles)}
    for override in settings.overrides:
        formats |= _overridden(override, roles)
    if isinstance(settings.scheme, GgmlScheme) and (ours := _in_own_formats(formats)):
        _log.warning(
            "llama.cpp will not run this file: an override gives %s the format %s, which only nspeed has.",
            ours[0] if len(ours) == 1 else f"{ours[0]} and {len(ours) - 1} more",
            formats[ours[0]].label,
        )
    return _with_whole_blocks(_with_activation_mode(formats, settings.activations, roles, tensors), tensors)


def file_type(settings: Settings, formats: Mapping[str, Format]) -> int | None:
    """llama.cpp's number for the kind of file, if it is one of ggml's quantized ones."""
    if isinstance(settings.scheme, GgmlScheme) and not _in_own_formats(formats):
        return FILE_TYPES[settings.scheme.name]
    return None


def _for_role(name: str, role: Role, form: Format) -> Format:
    if role is Role.LINEAR or isinstance(form, Plain):
        return form
    # At 8 bits, per-layer embeddings would be most of the file.
    bits = max(form.bits, _LEAST_PER_LAYER_BITS) if name == PER_LAYER_TABLE else 8
    return _integers_beside(form, bits, weight_types.VOCABULARY_GROUP)


def _integers_beside(form: Tiled, bits: int, group: int) -> Format:
    scale = "f16" if form.scale == "e8m0" else form.scale  # A power of two would waste up to one of the bits.
    return weight_types.describe(f"int{bits}", group, False, scale, form.compute)


def _only_in_towers(graph: ir.Graph, roles: Mapping[str, Role]) -> list[str]:
    towers = graph.of_kind(ir.EntryKind.TOWER)
    others = (entry for name, entry in graph.entries.items() if name not in towers)
    elsewhere = {name for entry in others for node in entry.nodes for name in node.weights.values()}
    return [name for name in roles if name not in elsewhere]


def _for_tower(form: Format) -> Format:
    """Text cannot calibrate a tower, and its speed does not depend on its bits, since it reads whole images."""
    if isinstance(form, Plain) or form.bits >= 8:
        return form
    if is_ggml_block(form):
        return BLOCK_FORMATS["Q8_0"]
    return _integers_beside(form, 8, _TOWER_GROUP)


def _overridden(override: Override, roles: Mapping[str, Role]) -> dict[str, Format]:
    formats: dict[str, Format] = {}
    for name in filter(override.matches, roles):
        scheme = override.scheme if roles[name] is Role.LINEAR else override.vocabulary_scheme
        formats[name] = scheme.format
    if not formats:
        kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in roles)
        raise OptionError(f"The override {override.pattern!r} matches no matrix. This model has {', '.join(kinds)}.")
    return formats


def _in_own_formats(formats: Mapping[str, Format]) -> list[str]:
    return [name for name, form in formats.items() if isinstance(form, Tiled) and not is_ggml_block(form)]


def _with_whole_blocks(formats: Mapping[str, Format], tensors: Mapping[str, Tensor]) -> dict[str, Format]:
    fitting, changes = dict(formats), Counter[tuple[str, int, str]]()
    for name, form in formats.items():
        columns = tensors[name].shape[-1]
        if is_ggml_block(form) and (other := fitted(form, columns)) != form:
            fitting[name] = other
            changes[form.name, columns, other.name if isinstance(other, Tiled) else other.label] += 1
    for (wanted, columns, taken), count in changes.items():
        matrices = "1 matrix is" if count == 1 else f"{count} matrices are"
        _log.info("Rows of %d values are not whole %s blocks, so %s stored as %s.", columns, wanted, matrices, taken)
    return fitting


def _ggml_formats(scheme: GgmlScheme, roles: Mapping[str, Role]) -> dict[str, Format]:
    formats: dict[str, Format] = dict.fromkeys(roles, scheme.format)
    more_bits = [name for name, role in roles.items() if role is Role.HEAD and scheme.name != "q8_0"]
    if scheme.name == "q4_k_m":
        # An encoder and a decoder each count their own layers.
        stacks: dict[str, dict[str, int]] = {}
        for match in filter(None, map(_SENSITIVE.fullmatch, roles)):
            stacks.setdefault(match["stack"], {})[match.string] = int(match["layer"])
        for layers in stacks.values():
            more_bits += [name for name, layer in layers.items() if _gets_more_bits(layer, max(layers.values()) + 1)]
    return formats | dict.fromkeys(more_bits, BLOCK_FORMATS["Q6_K"])


def _gets_more_bits(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers, and every third one between."""
    between = range(layers // 8, 7 * layers // 8)
    return layer not in between or layer in between[2::3]


def fitted(form: Tiled, columns: int) -> Format:
    """A row of a ggml type is whole blocks. If it is not, this gives a type with smaller blocks and no fewer bits."""
    if columns % form.scale_span(columns) == 0:
        return form
    if form.name in _SMALL_BLOCK_TYPES:
        return fitted(BLOCK_FORMATS[_SMALL_BLOCK_TYPES[form.name]], columns)
    return Plain("f16")


def takes_activation_modes(form: Format) -> TypeGuard[Tiled]:
    return isinstance(form, Tiled) and form.compute == "int8" and not is_ggml_block(form)


def _with_activation_mode(
    formats: Mapping[str, Format], mode: Activations, roles: Mapping[str, Role], tensors: Mapping[str, Tensor]
) -> dict[str, Format]:
    """The head keeps the usual mode: its input has the largest outliers, and no later layer averages out its errors."""
    changed, stacks = dict(formats), 0
    for name, form in formats.items():
        if mode != DEFAULT_ACTIVATIONS and roles[name] is Role.LINEAR and takes_activation_modes(form):
            own = _PER_TOKEN.get(mode, mode) if len(tensors[name].shape) > 2 else mode
            changed[name], stacks = replace(form, activations=own), stacks + (own != mode)
    if stacks:
        _log.info(
            "Tokens cannot share scales in the %d stacks of experts or heads: they use %s.", stacks, _PER_TOKEN[mode]
        )
    return changed
