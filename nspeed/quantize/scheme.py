"""One way to store matrices, with every option decided, and how the user's options come to it."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from nspeed.errors import OptionError
from nspeed.formats.weight_format import PER_CHANNEL, Compute, Format, Number, Plain
from nspeed.quantize import catalog
from nspeed.quantize.precisions import ALL_PRECISIONS, GGML_PRECISIONS, Flags
from nspeed.quantize.values import flag
from nspeed.spelling import choose, listed

GROUP_SIZES = (16, 32, 64, 128, 256, -1, 0)

_SCALES: dict[str, Number] = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "fp8": "e8m0"}
_COMPUTES: dict[str, Compute] = {"int8": "int8", "bf16": "bf16", "fp16": "f16", "fp32": "f32"}
_CHOICES = {
    "weight_dtype": catalog.WEIGHT_DTYPES,
    "alg": ("sym", "asym"),
    "scale_dtype": tuple(_SCALES),
    "compute_dtype": ("auto", *_COMPUTES),
}


@dataclass(frozen=True)
class Scheme:
    """One of our own formats, or plain floats."""

    weight_dtype: str
    group_size: int = -1
    alg: str = "sym"
    scale_dtype: str = "fp16"
    compute_dtype: str = "fp32"

    @property
    def format(self) -> Format:
        if self.weight_dtype == "fp32":
            return Plain("f32")
        group = PER_CHANNEL if self.group_size == -1 else self.group_size
        scale, compute = _SCALES[self.scale_dtype], _COMPUTES[self.compute_dtype]
        return catalog.describe(self.weight_dtype, group, self.alg == "asym", scale, compute)

    @property
    def suffix(self) -> str:
        words = [self.weight_dtype]
        if self.weight_dtype not in catalog.PLAIN:
            words.append("pc" if self.group_size == -1 else f"g{self.group_size}")
        if self.alg == "asym":
            words.append("asym")
        if self.scale_dtype != "fp16":
            words.append(f"scale_{self.scale_dtype}")
        if self.compute_dtype != _usual_compute(self.weight_dtype):
            words.append(f"compute_{self.compute_dtype}")
        return "-".join(words)


@dataclass(frozen=True)
class GgmlScheme:
    """One of ggml's block types, or a mix of them."""

    name: str

    @property
    def suffix(self) -> str:
        return self.name


def given_flags(**options: object) -> dict[str, Any]:
    """The options that decide something, checked and in one spelling."""
    flags: dict[str, Any] = {}
    for option, value in options.items():
        if value is None:
            continue
        if option in _CHOICES:
            value = choose(option, value, _CHOICES[option])
        elif option == "use_ggml":
            value = flag(option, value)
        elif isinstance(value, Integral) and not isinstance(value, bool) and int(value) in GROUP_SIZES:
            value = int(value)
        else:
            raise OptionError(f"group_size cannot be {value!r}. Use 16, 32, 64, 128, 256 or -1 (per channel).")
        if value and value != "auto":
            flags[option] = value
    return flags


def with_precision(precision: str, flags: Flags) -> Flags:
    """The precision's options, and those of `flags` that it leaves open."""
    fixed = ALL_PRECISIONS[precision]
    for option, value in flags.items():
        if fixed.get(option, value) == value:
            continue
        if option == "use_ggml":
            raise OptionError(f"{precision} is not a ggml type. Leave use_ggml out, or use {listed(GGML_PRECISIONS)}.")
        raise OptionError(
            f"precision {precision} has {option} {fixed[option]}, not {value}. "
            f"Leave {option} out, or give the options without a precision."
        )
    return {**flags, **fixed}


def resolve(flags: Flags, precision: str | None = None) -> Scheme | GgmlScheme:
    if precision and precision in GGML_PRECISIONS:
        return GgmlScheme(precision)
    if not flags.get("use_ggml") or flags.get("weight_dtype") in catalog.PLAIN:
        return own_scheme(flags)
    if scheme := ggml_scheme({"weight_dtype": "int4", **flags}):
        return scheme
    reachable = (
        f"{one['weight_dtype']} {one['alg']} at group_size {one['group_size']} ({name})"
        for name, one in GGML_PRECISIONS.items()
        if one["weight_dtype"] in catalog.INTEGERS and ggml_scheme(one) == GgmlScheme(name)
    )
    asked = ", ".join(f"{option} {value}" for option, value in flags.items() if option != "use_ggml")
    raise OptionError(f"No ggml type has {asked}. With fp16 scales and int8 compute, use {listed(reachable)}.")


def ggml_scheme(flags: Flags) -> GgmlScheme | None:
    """The first ggml type that fits."""
    return next((GgmlScheme(name) for name, one in GGML_PRECISIONS.items() if flags.items() <= one.items()), None)


def own_scheme(flags: Flags) -> Scheme:
    dtype = flags.get("weight_dtype", "int4")
    scheme = Scheme(
        dtype,
        flags.get("group_size", 128 if catalog.code_bits(dtype) < 8 else -1),
        flags.get("alg", "sym"),
        flags.get("scale_dtype", "fp16"),
        flags.get("compute_dtype", _usual_compute(dtype)),
    )
    if scheme.compute_dtype == "int8" and dtype not in catalog.WHOLE_NUMBERS:
        raise OptionError(f"compute_dtype int8 cannot hold {dtype} weights. Use bf16, fp16 or fp32.")
    if scheme.alg == "asym" and dtype not in catalog.INTEGERS:
        raise OptionError(f"{dtype} weights have no zero point. Use alg sym, or int2 to int8 with asym.")
    if dtype in catalog.PLAIN and (scheme.group_size != -1 or scheme.scale_dtype != "fp16"):
        raise OptionError(f"{dtype} weights have no groups or scales. Leave group_size and scale_dtype out.")
    return scheme


def _usual_compute(dtype: str) -> str:
    return "int8" if dtype in catalog.WHOLE_NUMBERS else "fp32"
