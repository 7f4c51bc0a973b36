"""Resolves the user's options.

`Settings` has the weight formats, `parse_method` checks the method against them, and `resolve_method` says what auto
comes to for a model.
"""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from nspeed.errors import OptionError
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, PER_CHANNEL, Activations, Format, Plain, Tiled
from nspeed.quantize import weight_types
from nspeed.quantize.options import Overrides, QuantizeOptions, checked, of_mode
from nspeed.quantize.weight_types import ALL_PRECISIONS, GGML_PRECISIONS, INTEGERS, PLAIN, TABLES, Flags
from nspeed.utils.validation import choose, listed

# A mix says how to choose among matrices, so it is not a type for one of them.
_OVERRIDE_DTYPES = (*weight_types.WEIGHT_TYPES, "f32", *(name for name in ALL_PRECISIONS if name != "q4_k_m"))
_SCHEME_OPTIONS = ("weight_dtype", "group_size", "alg", "scale_dtype", "compute_dtype", "use_ggml")

_log = logging.getLogger("nspeed")


@dataclass(frozen=True)
class Scheme:
    """One way to store matrices, with every option decided: one of our own formats, or plain floats."""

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
        if self.weight_dtype not in PLAIN:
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


@dataclass(frozen=True)
class Override:
    pattern: str
    scheme: Scheme | GgmlScheme
    vocabulary_scheme: Scheme | GgmlScheme  # For the head and the embedding.

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.pattern) or fnmatchcase(name.removesuffix(".weight"), self.pattern)


@dataclass(init=False)
class Settings:
    """The formats that the options of the mode "format" ask for. Other spellings of a request give equal settings.

    An option that is None, 0 or "auto" is left to the precision, or else to its default. The repr is part of the keys
    of cached files, so a change to it, or to that of a scheme, makes users quantize those again.
    """

    scheme: Scheme | GgmlScheme
    overrides: tuple[Override, ...]
    activations: Activations
    named: Flags = field(compare=False, repr=False)  # The options that were given, even at their defaults.

    def __init__(self, **given: Any) -> None:
        values = {name: checked(name, value) for name, value in given.items() if value is not None}
        self.named = {name: value for name, value in values.items() if value and value != "auto"}
        flags: Flags = {name: value for name, value in self.named.items() if name in _SCHEME_OPTIONS}
        if precision := values.get("precision"):
            flags = _with_precision(precision, flags)
        self.scheme = _resolve(flags, precision)
        if isinstance(self.scheme, GgmlScheme):
            flags = GGML_PRECISIONS[self.scheme.name]
        self.overrides = _parse_overrides(values.get("override"), flags)
        self.activations = values.get("act_quant_mode", DEFAULT_ACTIVATIONS)
        if "act_quant_mode" in values:
            _require_int8_compute("act_quant_mode", self.scheme)

    @property
    def keeps_formats(self) -> bool:
        """Whether auto must leave each matrix in the format that rtn gives it, with no input transform."""
        is_named = "precision" in self.named or isinstance(self.scheme, GgmlScheme)
        return is_named or self.activations != DEFAULT_ACTIVATIONS

    @property
    def widens_scales(self) -> bool:
        """Whether a matrix that needs their range gets bf16 scales, which is so unless fp16 ones were named."""
        return self.named.get("scale_dtype") != "fp16"

    @property
    def suffix(self) -> str:
        """For file names, such as "int4-g128". Settings that differ have different ones."""
        suffix = self.scheme.suffix + ("" if self.activations == DEFAULT_ACTIVATIONS else f"-act_{self.activations}")
        if not self.overrides:
            return suffix
        return f"{suffix}-mix_{hashlib.sha256(repr(self.overrides).encode()).hexdigest()[:8]}"

    @property
    def format(self) -> Format:
        """The format of an ordinary matrix."""
        return self.scheme.format


def parse_method(
    given: Mapping[str, Any], *, is_speech: bool = False, is_pooled: bool = False
) -> tuple[Settings, QuantizeOptions]:
    """Fills in the default method and its default weight type. An option that the method would not use is an error."""
    method = checked("method", given.get("method", "best" if "target_size" in given else "auto"))
    formats = of_mode(given, "format")
    if method == "smoothquant" and "precision" not in formats:
        formats.setdefault("weight_dtype", "int8")
    settings = Settings(**formats)
    rounds_at_once = method == "rtn" or (method == "auto" and not _first_needing_text(given))
    if is_speech and rounds_at_once and settings.named.keys().isdisjoint({"weight_dtype", "precision", "use_ggml"}):
        # Even 8 bits change the transcripts of noisy speech, so codes are used only if an option needs them.
        needs_codes = settings.named.keys() & {"group_size", "alg", "scale_dtype", "act_quant_mode"}
        is_int8 = needs_codes or settings.named.get("compute_dtype") == "int8"
        settings = Settings(**formats, weight_dtype="int8" if is_int8 else "fp16")
    if is_pooled and "precision" not in settings.named and "target_size" not in given:
        settings = Settings(**{**formats, **_pooled_defaults(settings, method)})
    _refuse_unused(method, settings, given)
    _refuse_formats(method, settings, "target_size" in given)
    return settings, QuantizeOptions().updated({**given, "method": method})


def _pooled_defaults(settings: Settings, method: str) -> Flags:
    """An embedder reads whole texts, so few bits gain it no speed. 7 keep its vectors, and have a faster kernel than 8.

    Activations are rounded in the weights' groups. Unless auto rotates them, their outliers call for small groups.
    """
    rotates = method == "auto" and not settings.keeps_formats
    dtype = settings.named.get("weight_dtype", "int7" if rotates else "int8")
    group = {"group_size": settings.named.get("group_size", 128 if rotates else 32)} if dtype == "int8" else {}
    return {"weight_dtype": dtype, **group}


def resolve_method(settings: Settings, options: QuantizeOptions, obstacle: str | None = None) -> str:
    """The method that runs. It stays auto only where that may transform inputs and mix types.

    `obstacle` says why the model cannot be calibrated, as a clause such as "this model does not read text".
    """
    if options.method != "auto":
        return options.method
    form, asked = settings.format, _first_needing_text(dict.fromkeys(options.named))
    if isinstance(form, Plain) or settings.activations.startswith("static") or (form.bits >= 8 and not asked):
        return "rtn"
    if obstacle and asked:
        raise OptionError(f"{asked} needs calibration, but {obstacle}. Leave {asked} out to round to nearest.")
    if obstacle:
        _log.info("Rounding to nearest, with no calibration: %s.", obstacle)
        return "rtn"
    return "gptq" if settings.keeps_formats or form.bits >= 8 else "auto"


def file_suffix(settings: Settings, options: QuantizeOptions) -> str:
    """For a default name. rtn shares auto's, so that a program can go from one to the other by its flag alone."""
    if options.target_size:
        return f"{options.method}-{options.target_size / 1e6:g}MB"
    return settings.suffix if options.method in ("auto", "rtn") else f"{settings.suffix}-{options.method}"


def _first_needing_text(given: Mapping[str, Any]) -> str | None:
    return "target_size" if "target_size" in given else next(iter(of_mode(given, "text", "gptq")), None)


def _refuse_unused(method: str, settings: Settings, given: Mapping[str, Any]) -> None:
    def first(*modes: str) -> str | None:
        return next(iter(of_mode(given, *modes)), None)

    is_static = settings.activations.startswith("static")
    if method != "smoothquant" and (name := first("smoothquant", "search")):
        raise OptionError(f"{name} applies only to method smoothquant, not to {method}.")
    if (method == "smoothquant" or (method == "rtn" and is_static)) and (name := first("gptq")):
        raise OptionError(f"{name} applies only to methods auto, gptq and best, not to {method}.")
    if method == "auto" and is_static and (name := first("gptq")):
        raise OptionError(f"{name} does not apply to static activation scales, whose weights are rounded to nearest.")
    if method == "auto" and isinstance(settings.format, Plain) and (name := _first_needing_text(given)):
        raise OptionError(f"{settings.format.label} weights have no codes to choose. Leave {name} out.")
    if method == "rtn" and not is_static and (name := first("text", "gptq")):
        raise OptionError(f"{name} applies only to a calibrated method. Leave it out, or leave method rtn out.")
    if method not in ("auto", "best") and "target_size" in given:
        raise OptionError(f"target_size applies only to methods auto and best, not to {method}.")
    if str(given.get("alpha")).lower() != "auto" and (name := first("search")):
        raise OptionError(f"{name} applies only to a search. Add alpha auto.")


def _refuse_formats(method: str, settings: Settings, has_target_size: bool) -> None:
    scheme, form = settings.scheme, settings.format
    if method == "smoothquant":
        _require_int8_compute("Method smoothquant", scheme)
    if method not in ("auto", "rtn") and isinstance(form, Plain):
        raise OptionError(f"{form.label} weights have no codes to choose. Leave method {method} out.")
    if method == "gptq" and settings.activations.startswith("static"):
        raise OptionError("Static activation scales go with method smoothquant or rtn, not with gptq.")
    if method == "auto" and has_target_size and settings.keeps_formats:
        raise OptionError(
            "target_size mixes types, and a precision, use_ggml or act_quant_mode fixes them. Leave one of the two out."
        )
    if method == "best":
        if settings.activations != DEFAULT_ACTIVATIONS:
            raise OptionError("Method best keeps the most exact activation scales. Leave act_quant_mode out.")
        if isinstance(scheme, GgmlScheme):
            raise OptionError(
                "llama.cpp cannot run the input transforms of method best. Use method gptq for ggml types."
            )
        if scheme.weight_dtype not in (*INTEGERS, *weight_types.BELOW_8_BITS):
            raise OptionError(f"Method best mixes codes of 2 to 8 bits, not {scheme.weight_dtype}. Use method gptq.")
    if has_target_size and isinstance(scheme, Scheme) and scheme.weight_dtype not in ("int4", *TABLES):
        raise OptionError("With target_size, the size decides the bits. Leave weight_dtype out.")


def _require_int8_compute(option: str, scheme: Scheme | GgmlScheme) -> None:
    if isinstance(scheme, GgmlScheme):
        raise OptionError(f"{option} does not apply to {scheme.name}, since llama.cpp could not run the file.")
    if scheme.compute_dtype != "int8":
        raise OptionError(
            f"{option} needs int8 activations, and these would be {scheme.compute_dtype}. "
            "Use integer weights with compute_dtype int8."
        )


def _with_precision(precision: str, flags: Flags) -> Flags:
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


def _resolve(flags: Flags, precision: str | None = None) -> Scheme | GgmlScheme:
    if precision and precision in GGML_PRECISIONS:
        return GgmlScheme(precision)
    if not flags.get("use_ggml") or flags.get("weight_dtype") in PLAIN:
        return own_scheme(flags)
    if scheme := _ggml_scheme({"weight_dtype": "int4", **flags}):
        return scheme
    reachable = (
        f"{one['weight_dtype']} {one['alg']} at group_size {one['group_size']} ({name})"
        for name, one in GGML_PRECISIONS.items()
        if one["weight_dtype"] in INTEGERS and _ggml_scheme(one) == GgmlScheme(name)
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
    if scheme.alg == "asym" and dtype not in INTEGERS:
        raise OptionError(f"{dtype} weights have no zero point. Use alg sym, or int2 to int8 with asym.")
    if dtype in PLAIN and (scheme.group_size != -1 or scheme.scale_dtype != "fp16"):
        raise OptionError(f"{dtype} weights have no groups or scales. Leave group_size and scale_dtype out.")
    return scheme


def _usual_compute(dtype: str) -> str:
    return "int8" if dtype in weight_types.INT8_COMPUTE else "fp32"


def _parse_overrides(given: Overrides, flags: Flags) -> tuple[Override, ...]:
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
        if isinstance(scheme, Scheme) and dtype not in PLAIN:
            return Override(pattern, scheme, replace(scheme, group_size=weight_types.VOCABULARY_GROUP))
    else:
        scheme = Scheme("fp32") if dtype == "f32" else _resolve(ALL_PRECISIONS[dtype], dtype)
    return Override(pattern, scheme, scheme)


def _inherit(dtype: str, flags: Flags) -> Scheme | GgmlScheme:
    """An override's weight type keeps those of the other options that it can use."""
    kept = {**flags, "weight_dtype": dtype}
    if flags.get("use_ggml"):
        for options in (("alg", "group_size"), ("alg",), ()):
            if scheme := _ggml_scheme({name: kept[name] for name in ("weight_dtype", *options) if name in kept}):
                return scheme
    if flags.get("weight_dtype") in PLAIN:
        kept.pop("group_size", None)
    elif flags.get("weight_dtype", "int4") in weight_types.BELOW_8_BITS:
        kept.setdefault("group_size", 128)
    if dtype not in INTEGERS:
        kept.pop("alg", None)
    if dtype not in weight_types.INT8_COMPUTE and kept.get("compute_dtype") == "int8":
        del kept["compute_dtype"]
    if dtype in PLAIN:
        kept.pop("group_size", None)
        kept.pop("scale_dtype", None)
    return own_scheme(kept)
