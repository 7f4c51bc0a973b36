"""A scheme is one way to store matrices, with every option decided. Precisions and overrides resolve to schemes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from nspeed.errors import OptionError
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import PER_CHANNEL, Format, Plain, Tiled
from nspeed.quantize import weight_types
from nspeed.quantize.options import Overrides
from nspeed.quantize.weight_types import ALL_PRECISIONS, GGML_PRECISIONS, Flags
from nspeed.utils.validation import choose, listed

# A mix says how to choose among matrices, so it is not a type for one of them.
_OVERRIDE_DTYPES = (*weight_types.WEIGHT_TYPES, "f32", *(name for name in ALL_PRECISIONS if name != "q4_k_m"))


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
        scale, compute = weight_types.SCALE_DTYPES[self.scale_dtype], weight_types.COMPUTE_DTYPES[self.compute_dtype]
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
    def format(self) -> Tiled:
        """Of a mix, this is the main type."""
        return BLOCK_FORMATS[self.name.removesuffix("_m").upper()]

    @property
    def suffix(self) -> str:
        return self.name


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
    if scheme := _ggml_scheme({"weight_dtype": "int4", **flags}):
        return scheme
    reachable = (
        f"{one['weight_dtype']} {one['alg']} at group_size {one['group_size']} ({name})"
        for name, one in GGML_PRECISIONS.items()
        if one["weight_dtype"] in weight_types.INTEGERS and _ggml_scheme(one) == GgmlScheme(name)
    )
    asked = ", ".join(f"{option} {value}" for option, value in flags.items() if option != "use_ggml")
    raise OptionError(f"No ggml type has {asked}. With fp16 scales and int8 compute, use {listed(reachable)}.")


def _ggml_scheme(flags: Flags) -> GgmlScheme | None:
    """The first ggml type that fits."""
    return next((GgmlScheme(name) for name, one in GGML_PRECISIONS.items() if flags.items() <= one.items()), None)


def own_scheme(flags: Flags) -> Scheme:
    dtype = flags.get("weight_dtype", "int4")
    scheme = Scheme(
        dtype,
        flags.get("group_size", 128 if dtype in weight_types.BELOW_8_BITS else -1),
        flags.get("alg", "sym"),
        flags.get("scale_dtype", "fp16"),
        flags.get("compute_dtype", _usual_compute(dtype)),
    )
    if scheme.compute_dtype == "int8" and dtype not in weight_types.INT8_COMPUTE:
        raise OptionError(f"compute_dtype int8 cannot hold {dtype} weights. Use bf16, fp16 or fp32.")
    if scheme.alg == "asym" and dtype not in weight_types.INTEGERS:
        raise OptionError(f"{dtype} weights have no zero point. Use alg sym, or int2 to int8 with asym.")
    if dtype in weight_types.PLAIN and (scheme.group_size != -1 or scheme.scale_dtype != "fp16"):
        raise OptionError(f"{dtype} weights have no groups or scales. Leave group_size and scale_dtype out.")
    return scheme


def _usual_compute(dtype: str) -> str:
    return "int8" if dtype in weight_types.INT8_COMPUTE else "fp32"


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
        return tuple(_parse_override(f"{pattern}={dtype}", flags) for pattern, dtype in given.items())
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(_parse_override(str(text), flags) for text in (given if several else [given]))


def _parse_override(text: str, flags: Flags) -> Override:
    pattern, _, dtype = (part.strip() for part in text.rpartition("="))
    if not pattern:
        raise OptionError(f"override cannot be {text!r}. Write it as GLOB=DTYPE, such as '*.ffn_down=int8'.")
    dtype = choose(f"The type in the override {text!r}", dtype, _OVERRIDE_DTYPES)
    if dtype in weight_types.WEIGHT_TYPES:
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
            if scheme := _ggml_scheme({name: kept[name] for name in ("weight_dtype", *options) if name in kept}):
                return scheme
    if flags.get("weight_dtype") in weight_types.PLAIN:
        kept.pop("group_size", None)
    elif flags.get("weight_dtype", "int4") in weight_types.BELOW_8_BITS:
        kept.setdefault("group_size", 128)
    if dtype not in weight_types.INTEGERS:
        kept.pop("alg", None)
    if dtype not in weight_types.INT8_COMPUTE and kept.get("compute_dtype") == "int8":
        del kept["compute_dtype"]
    if dtype in weight_types.PLAIN:
        kept.pop("group_size", None)
        kept.pop("scale_dtype", None)
    return own_scheme(kept)
