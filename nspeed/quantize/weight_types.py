"""The weight types that users choose from, and the named precisions, each of which stands for a set of options."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

from nspeed.formats.weights.weight_format import Compute, Format, Number, Plain, Tiled

INTEGERS = tuple(f"int{bits}" for bits in range(2, 9))
TABLES = ("nf4", "fp4")
FP8 = ("fp8", "fp8_e5m2")
PLAIN = ("fp16", "bf16")
WEIGHT_DTYPES = (*INTEGERS, *TABLES, *FP8, *PLAIN)
WHOLE_NUMBERS = (*INTEGERS, *TABLES)  # What the int8 kernels can take.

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


def code_bits(dtype: str) -> int:
    return int(dtype[3:]) if dtype in INTEGERS else 4 if dtype in TABLES else 8 if dtype in FP8 else 16


def describe(dtype: str, group: int, asym: bool, scale: Number, compute: Compute) -> Format:
    if dtype in PLAIN:
        return Plain("f16" if dtype == "fp16" else "bf16", compute)
    bits = code_bits(dtype)
    if dtype in FP8:
        return Tiled(dtype, bits, group, "e4m3" if dtype == "fp8" else "e5m2", scale=scale, compute=compute)
    if dtype in TABLES:
        # The int8 kernels need whole numbers; that moves an nf4 value by at most 0.4% of its group's largest.
        nf4 = tuple(float(round(127 * value)) for value in _NF4) if compute == "int8" else _NF4
        return Tiled(dtype, bits, group, "table", table=nf4 if dtype == "nf4" else _FP4, scale=scale, compute=compute)
    return integers(bits, group, asym, scale, compute)


def integers(bits: int, group: int, asym: bool = False, scale: Number = "f32", compute: Compute = "int8") -> Tiled:
    name, bias = f"int{bits}", 1 << (bits - 1)
    return Tiled(name, bits, group, bias=bias, scale=scale, offset="zero_point" if asym else "none", compute=compute)


Flags: TypeAlias = Mapping[str, Any]


def _flags(
    weights: str, group: int, compute: str, scale: str = "fp32", alg: str = "sym", use_ggml: bool = False
) -> Flags:
    flags = {"weight_dtype": weights, "group_size": group, "alg": alg, "scale_dtype": scale, "compute_dtype": compute}
    return MappingProxyType({**flags, "use_ggml": use_ggml})


def _ggml(weights: str, block: int, alg: str) -> Flags:
    return _flags(weights, block, "int8", "fp16", alg, use_ggml=True)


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
PRECISIONS: Mapping[str, Flags] = MappingProxyType(
    {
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
)

# The float types leave the compute type open.
ALL_PRECISIONS: Mapping[str, Flags] = {
    **PRECISIONS,
    **GGML_PRECISIONS,
    "f16": {"weight_dtype": "fp16"},
    "bf16": {"weight_dtype": "bf16"},
}
