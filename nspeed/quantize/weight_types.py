"""The weight types that users choose from, and the named precisions, each of which stands for a set of options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from nspeed.formats.weights.weight_format import Compute, Format, Number, Plain, Tiled

Flags: TypeAlias = Mapping[str, Any]  # Options that describe a format, by name.

SCALE_DTYPES: Mapping[str, Number] = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "fp8": "e8m0"}
COMPUTE_DTYPES: Mapping[str, Compute] = {"int8": "int8", "bf16": "bf16", "fp16": "f16", "fp32": "f32"}

# The head's inputs have a few channels that are hundreds of times larger than the rest, and these multiply its
# rounding errors straight into the logits. In small groups, such a channel also spoils fewer activations.
VOCABULARY_GROUP = 32

# Quantiles of the normal distribution, from QLoRA (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
)
# E2M1 doubled, which makes every value a whole number. Bit 3 is the sign.
_FP4 = tuple(sign * value for sign in (1.0, -1.0) for value in (0, 1, 2, 3, 4, 6, 8, 12))

# By bits: a trellis's levels, and the scale that suits them for weights whose RMS is 1. They were trained on Gaussians
# with Lloyd's algorithm around a tail-biting Viterbi search, rounded to the range that the kernels take, and then moved
# by whole steps while the squared error fell. That ended at 0.088, 0.024, 0.0065 and 0.0017 of the variance.
_TRELLIS_LEVELS: Mapping[int, tuple[tuple[int, ...], float]] = {
    2: ((-32, -11, 3, 18), 0.0579),
    3: ((-30, -17, -10, -4, 1, 6, 12, 21), 0.0812),
    4: ((-27, -19, -14, -10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 11, 15, 21), 0.1095),
    5: ((-59, -45, -38, -32, -28, -24, -21, *range(-18, 17, 2), 19, 22, 25, 29, 34, 40, 50), 0.0585),
}
TRELLIS_SCALE_PER_RMS: Mapping[int, float] = {bits: scale for bits, (_, scale) in _TRELLIS_LEVELS.items()}

# Each weight type's codes, with the compute type that it has by default. `describe` adds the groups and scales.
WEIGHT_TYPES: Mapping[str, Format] = {
    **{f"int{bits}": Tiled(f"int{bits}", bits, 0, bias=1 << (bits - 1)) for bits in range(2, 9)},
    **{
        # The path bit is a code's top bit, and picks between alternate levels.
        f"tcq{bits}": Tiled(f"tcq{bits}", bits, 0, "trellis", table=tuple(map(float, levels[::2] + levels[1::2])))
        for bits, (levels, _) in _TRELLIS_LEVELS.items()
    },
    "nf4": Tiled("nf4", 4, 0, "table", table=_NF4),
    "fp4": Tiled("fp4", 4, 0, "table", table=_FP4),
    "fp8": Tiled("fp8", 8, 0, "e4m3", compute="f32"),
    "fp8_e5m2": Tiled("fp8_e5m2", 8, 0, "e5m2", compute="f32"),
    "fp16": Plain("f16"),
    "bf16": Plain("bf16"),
}
INTEGERS = tuple(name for name, form in WEIGHT_TYPES.items() if isinstance(form, Tiled) and form.map == "linear")
TABLES = tuple(name for name, form in WEIGHT_TYPES.items() if isinstance(form, Tiled) and form.map == "table")
TRELLISES = tuple(name for name, form in WEIGHT_TYPES.items() if isinstance(form, Tiled) and form.map == "trellis")
PLAIN = tuple(name for name, form in WEIGHT_TYPES.items() if isinstance(form, Plain))
INT8_COMPUTE = tuple(name for name, form in WEIGHT_TYPES.items() if form.compute == "int8")
BELOW_8_BITS = tuple(name for name, form in WEIGHT_TYPES.items() if isinstance(form, Tiled) and form.bits < 8)


def describe(dtype: str, group: int, asym: bool, scale: Number, compute: Compute) -> Format:
    form = replace(WEIGHT_TYPES[dtype], compute=compute)
    if isinstance(form, Plain):
        return form
    if dtype == "nf4" and compute == "int8":
        # The int8 kernels need whole numbers; that moves an nf4 value by at most 0.4% of its group's largest.
        form = replace(form, table=tuple(float(round(127 * value)) for value in _NF4))
    return replace(form, group=group, scale=scale, offset="zero_point" if asym and dtype in INTEGERS else "none")


def integers(bits: int, group: int, scale: Number = "f32") -> Tiled:
    """Symmetric codes for the int8 kernels."""
    return Tiled(f"int{bits}", bits, group, bias=1 << (bits - 1), scale=scale)


def _flags(weights: str, group: int, compute: str, scale: str = "fp32", alg: str = "sym", ggml: bool = False) -> Flags:
    flags = {"weight_dtype": weights, "group_size": group, "alg": alg, "scale_dtype": scale, "compute_dtype": compute}
    return {**flags, "use_ggml": ggml}


def _ggml(weights: str, block: int, alg: str) -> Flags:
    return _flags(weights, block, "int8", "fp16", alg, ggml=True)


# Where the options fit several of these, the first is meant.
GGML_PRECISIONS: Mapping[str, Flags] = {
    "q4_0": _ggml("int4", 32, "sym"),
    "q4_1": _ggml("int4", 32, "asym"),
    "q5_0": _ggml("int5", 32, "sym"),
    "q5_1": _ggml("int5", 32, "asym"),
    "q8_0": _ggml("int8", 32, "sym"),
    "q4_k": _ggml("int4", 256, "asym"),
    "q5_k": _ggml("int5", 256, "asym"),
    "q6_k": _ggml("int6", 256, "sym"),
    "q4_k_m": _ggml("int4", 256, "asym"),
    "iq4_nl": _ggml("iq4_nl", 32, "sym"),
}

# neural-speed's names, each with the options of `quantize_model` that give the same file.
PRECISIONS: Mapping[str, Flags] = {
    "q4_j_i8_g128": _flags("int4", 128, "int8"),
    "q4_j_i8_g32": _flags("int4", 32, "int8"),
    "q4_j_f32_g128": _flags("int4", 128, "fp32"),
    "q4_j1_i8_g128": _flags("int4", 128, "int8", alg="asym"),
    "q4_j1_bf16_pc": _flags("int4", -1, "bf16", alg="asym"),
    "q3_j_i8_g128": _flags("int3", 128, "int8"),
    "q5_j_i8_g128": _flags("int5", 128, "int8"),
    "q3_j_i8_g128_asym": _flags("int3", 128, "int8", alg="asym"),
    "q5_j_i8_g128_asym": _flags("int5", 128, "int8", alg="asym"),
    "q3_j_i8_pc_asym": _flags("int3", -1, "int8", alg="asym"),
    "q5_j_i8_pc_asym": _flags("int5", -1, "int8", alg="asym"),
    "q8e4m3_j_f32_g128": _flags("fp8", 128, "fp32"),
    "q8e5m2_j_f32_g128": _flags("fp8_e5m2", 128, "fp32"),
    "q8e4m3_j_f32_g128_fp8": _flags("fp8", 128, "fp32", scale="fp8"),
    "q8e5m2_j_f32_g128_fp8": _flags("fp8_e5m2", 128, "fp32", scale="fp8"),
    "q4e2m1_j_f32_g128": _flags("fp4", 128, "fp32"),
    "nf4_j_f32_g128": _flags("nf4", 128, "fp32"),
    **{name: GGML_PRECISIONS[name] for name in ("q4_0", "q4_1", "q8_0")},
}

# The float types leave the compute type open.
ALL_PRECISIONS: Mapping[str, Flags] = {
    **PRECISIONS,
    **GGML_PRECISIONS,
    "f16": {"weight_dtype": "fp16"},
    "bf16": {"weight_dtype": "bf16"},
}
