"""One way to store matrices, with every option decided, and how the user's options come to it."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, TypeAlias, TypeGuard, get_args

from nspeed.errors import OptionError
from nspeed.formats.source import Tensor
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.weight_format import (
    DEFAULT_ACTIVATIONS,
    PER_CHANNEL,
    Activations,
    Compute,
    Format,
    Number,
    Plain,
    Tiled,
)
from nspeed.ir import Role
from nspeed.quantize import weight_types
from nspeed.quantize.weight_types import ALL_PRECISIONS, GGML_PRECISIONS, Flags
from nspeed.utils.validation import choose, flag, listed

GROUP_SIZES = (16, 32, 64, 128, 256, -1, 0)

_SCALES: dict[str, Number] = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "fp8": "e8m0"}
_COMPUTES: dict[str, Compute] = {"int8": "int8", "bf16": "bf16", "fp16": "f16", "fp32": "f32"}
_CHOICES = {
    "weight_dtype": weight_types.WEIGHT_DTYPES,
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
        return weight_types.describe(self.weight_dtype, group, self.alg == "asym", scale, compute)

    @property
    def suffix(self) -> str:
        words = [self.weight_dtype]
        if self.weight_dtype not in weight_types.PLAIN:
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
    if not flags.get("use_ggml") or flags.get("weight_dtype") in weight_types.PLAIN:
        return own_scheme(flags)
    if scheme := ggml_scheme({"weight_dtype": "int4", **flags}):
        return scheme
    reachable = (
        f"{one['weight_dtype']} {one['alg']} at group_size {one['group_size']} ({name})"
        for name, one in GGML_PRECISIONS.items()
        if one["weight_dtype"] in weight_types.INTEGERS and ggml_scheme(one) == GgmlScheme(name)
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
        flags.get("group_size", 128 if weight_types.code_bits(dtype) < 8 else -1),
        flags.get("alg", "sym"),
        flags.get("scale_dtype", "fp16"),
        flags.get("compute_dtype", _usual_compute(dtype)),
    )
    if scheme.compute_dtype == "int8" and dtype not in weight_types.WHOLE_NUMBERS:
        raise OptionError(f"compute_dtype int8 cannot hold {dtype} weights. Use bf16, fp16 or fp32.")
    if scheme.alg == "asym" and dtype not in weight_types.INTEGERS:
        raise OptionError(f"{dtype} weights have no zero point. Use alg sym, or int2 to int8 with asym.")
    if dtype in weight_types.PLAIN and (scheme.group_size != -1 or scheme.scale_dtype != "fp16"):
        raise OptionError(f"{dtype} weights have no groups or scales. Leave group_size and scale_dtype out.")
    return scheme


def _usual_compute(dtype: str) -> str:
    return "int8" if dtype in weight_types.WHOLE_NUMBERS else "fp32"


Overrides: TypeAlias = Mapping[str, str] | Iterable[str] | str | None

# A mix says how to choose among matrices, so it is not a type for one of them.
_DTYPES = (*weight_types.WEIGHT_DTYPES, "f32", *(name for name in ALL_PRECISIONS if name != "q4_k_m"))


@dataclass(frozen=True)
class Override:
    pattern: str
    scheme: Scheme | GgmlScheme
    vocabulary_scheme: Scheme | GgmlScheme  # For the head and the embedding.

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.pattern) or fnmatchcase(name.removesuffix(".weight"), self.pattern)


def parse_overrides(given: Overrides, flags: Flags) -> tuple[Override, ...]:
    """`flags` are the options for the other matrices, from which a weight type takes what it does not say itself."""
    if given is None:
        return ()
    if isinstance(given, Mapping):
        return tuple(_parse(f"{pattern}={dtype}", flags) for pattern, dtype in given.items())
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(_parse(str(text), flags) for text in (given if several else [given]))


def _parse(text: str, flags: Flags) -> Override:
    pattern, _, dtype = (part.strip() for part in text.rpartition("="))
    if not pattern:
        raise OptionError(f"override cannot be {text!r}. Write it as GLOB=DTYPE, such as '*.ffn_down=int8'.")
    dtype = choose(f"The type in the override {text!r}", dtype, _DTYPES)
    if dtype in weight_types.WEIGHT_DTYPES:
        scheme = _inherit(dtype, flags)
        if isinstance(scheme, Scheme) and dtype not in weight_types.PLAIN:
            return Override(pattern, scheme, replace(scheme, group_size=weight_types.VOCABULARY_GROUP))
    else:
        scheme = Scheme("fp32") if dtype == "f32" else resolve(ALL_PRECISIONS[dtype], dtype)
    return Override(pattern, scheme, scheme)


def _inherit(dtype: str, flags: Flags) -> Scheme | GgmlScheme:
    kept = {**flags, "weight_dtype": dtype}
    if flags.get("use_ggml"):
        for options in (("alg", "group_size"), ("alg",), ()):
            if scheme := ggml_scheme({name: kept[name] for name in ("weight_dtype", *options) if name in kept}):
                return scheme
    if flags.get("weight_dtype") in weight_types.PLAIN:
        kept.pop("group_size", None)
    elif weight_types.code_bits(flags.get("weight_dtype", "int4")) < 8:
        kept.setdefault("group_size", 128)
    if dtype not in weight_types.INTEGERS:
        kept.pop("alg", None)
    if dtype not in weight_types.WHOLE_NUMBERS and kept.get("compute_dtype") == "int8":
        del kept["compute_dtype"]
    if dtype in weight_types.PLAIN:
        kept.pop("group_size", None)
        kept.pop("scale_dtype", None)
    return own_scheme(kept)


MODES: tuple[Activations, ...] = get_args(Activations)
# Each expert gets other tokens in each step, so a stack's tokens have scales of their own.
_PER_TOKEN: dict[Activations, Activations] = {
    "per_tensor": "per_batch",
    "per_tensor_sym": "per_batch_sym",
    "per_ic_block": "per_batch_ic_block",
    "per_ic_block_sym": "per_batch_ic_block_sym",
}

_log = logging.getLogger("nspeed")


def parse_mode(mode: object, scheme: Scheme | GgmlScheme) -> Activations:
    if mode is None:
        return DEFAULT_ACTIVATIONS
    chosen = choose("act_quant_mode", mode, MODES)
    require_int8_compute("act_quant_mode", scheme)
    return chosen


def require_int8_compute(option: str, scheme: Scheme | GgmlScheme) -> None:
    if isinstance(scheme, GgmlScheme):
        raise OptionError(f"{option} does not apply to {scheme.name}, since llama.cpp could not run the file.")
    if scheme.compute_dtype != "int8":
        raise OptionError(
            f"{option} needs int8 activations, and these would be {scheme.compute_dtype}. "
            "Use integer weights with compute_dtype int8."
        )


def takes_modes(form: Format) -> TypeGuard[Tiled]:
    return isinstance(form, Tiled) and form.compute == "int8" and not is_ggml_block(form)


def with_mode(
    formats: Mapping[str, Format], mode: Activations, roles: Mapping[str, Role], tensors: Mapping[str, Tensor]
) -> dict[str, Format]:
    """The head keeps the usual mode: its input has the largest outliers, and nothing evens out their rounding."""
    changed, stacks = dict(formats), 0
    for name, form in formats.items():
        if mode != DEFAULT_ACTIVATIONS and roles[name] is Role.LINEAR and takes_modes(form):
            own = _PER_TOKEN.get(mode, mode) if len(tensors[name].shape) > 2 else mode
            changed[name], stacks = replace(form, activations=own), stacks + (own != mode)
    if stacks:
        _log.info(
            "Tokens cannot share scales in the %d stacks of experts or heads: they use %s.", stacks, _PER_TOKEN[mode]
        )
    return changed
