"""The weight types that users choose from, as format descriptions."""

from nspeed.formats.weight_format import Compute, Format, Number, Plain, Tiled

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
