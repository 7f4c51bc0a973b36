"""Names that stand for a set of the quantizer's options."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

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
