"""Which ggml type each matrix gets. The head's type, the q4_k_m mix and the fallbacks are llama-quantize's."""

import re
from collections.abc import Mapping

from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import Format, Plain, Tiled
from nspeed.ir import Role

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

_SMALL_BLOCK_TYPES = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_SENSITIVE = re.compile(
    r"(?P<stack>(?:\w+\.)?)blk\.(?P<layer>\d+)\.(?:(?:cross_)?attn_v|attn_qkv|ffn_down(?:_exps|_shexp)?)\.weight"
)


def main_format(precision: str) -> Tiled:
    return BLOCK_FORMATS[precision.removesuffix("_m").upper()]


def ggml_formats(precision: str, roles: Mapping[str, Role]) -> dict[str, Format]:
    formats: dict[str, Format] = dict.fromkeys(roles, main_format(precision))
    finer = [name for name, role in roles.items() if role is Role.HEAD and precision != "q8_0"]
    if precision == "q4_k_m":
        # An encoder and a decoder each count their own layers.
        stacks: dict[str, dict[str, int]] = {}
        for match in filter(None, map(_SENSITIVE.fullmatch, roles)):
            stacks.setdefault(match["stack"], {})[match.string] = int(match["layer"])
        for layers in stacks.values():
            finer += [name for name, layer in layers.items() if _is_favoured(layer, max(layers.values()) + 1)]
    return formats | dict.fromkeys(finer, BLOCK_FORMATS["Q6_K"])


def _is_favoured(layer: int, layers: int) -> bool:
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
