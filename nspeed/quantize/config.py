"""Resolves the user's options: `Settings` has the weight formats, and `parse_method` checks the method against them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nspeed.errors import OptionError
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Activations, Format, Plain
from nspeed.quantize.options import QuantizeOptions, checked, of_mode
from nspeed.quantize.scheme import GgmlScheme, Override, Scheme, parse_overrides, resolve, with_precision
from nspeed.quantize.weight_types import GGML_PRECISIONS, INTEGERS, TABLES, Flags

_SCHEME_OPTIONS = ("weight_dtype", "group_size", "alg", "scale_dtype", "compute_dtype", "use_ggml")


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
            flags = with_precision(precision, flags)
        self.scheme = resolve(flags, precision)
        if isinstance(self.scheme, GgmlScheme):
            flags = GGML_PRECISIONS[self.scheme.name]
        self.overrides = parse_overrides(values.get("override"), flags)
        self.activations = values.get("act_quant_mode", DEFAULT_ACTIVATIONS)
        if "act_quant_mode" in values:
            _require_int8_compute("act_quant_mode", self.scheme)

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


def parse_method(given: Mapping[str, Any], *, is_speech: bool = False) -> tuple[Settings, QuantizeOptions]:
    """Fills in the default method and its default weight type. An option that the method would not use is an error."""
    method = checked("method", given.get("method", "best" if "target_size" in given else "rtn"))
    formats = of_mode(given, "format")
    if method == "smoothquant" and "precision" not in formats:
        formats.setdefault("weight_dtype", "int8")
    settings = Settings(**formats)
    if is_speech and method == "rtn" and settings.named.keys().isdisjoint({"weight_dtype", "precision", "use_ggml"}):
        # Even 8 bits change the transcripts of noisy speech, so codes are used only if an option needs them.
        needs_codes = settings.named.keys() & {"group_size", "alg", "scale_dtype", "act_quant_mode"}
        is_int8 = needs_codes or settings.named.get("compute_dtype") == "int8"
        settings = Settings(**formats, weight_dtype="int8" if is_int8 else "fp16")
    _refuse_unused(method, settings, given)
    _refuse_formats(method, settings, "target_size" in given)
    return settings, QuantizeOptions().updated({**given, "method": method})


def _refuse_unused(method: str, settings: Settings, given: Mapping[str, Any]) -> None:
    def first(*modes: str) -> str | None:
        return next(iter(of_mode(given, *modes)), None)

    is_static = settings.activations.startswith("static")
    if method != "smoothquant" and (name := first("smoothquant", "search")):
        raise OptionError(f"{name} applies only to method smoothquant, not to {method}.")
    if (method == "smoothquant" or (method == "rtn" and is_static)) and (name := first("gptq")):
        raise OptionError(f"{name} applies only to methods gptq and best, not to {method}.")
    if method == "rtn" and not is_static and (name := first("text", "gptq")):
        raise OptionError(f"{name} applies only to a calibrated method. Add method gptq or best.")
    if method != "best" and "target_size" in given:
        raise OptionError(f"target_size applies only to method best, not to {method}.")
    if str(given.get("alpha")).lower() != "auto" and (name := first("search")):
        raise OptionError(f"{name} applies only to a search. Add alpha auto.")


def _refuse_formats(method: str, settings: Settings, has_target_size: bool) -> None:
    scheme, form = settings.scheme, settings.format
    if method == "smoothquant":
        _require_int8_compute("Method smoothquant", scheme)
    if method != "rtn" and isinstance(form, Plain):
        raise OptionError(f"{form.label} weights have no codes to choose. Leave method {method} out.")
    if method == "gptq" and settings.activations.startswith("static"):
        raise OptionError("Static activation scales go with method smoothquant or rtn, not with gptq.")
    if method == "best":
        if settings.activations != DEFAULT_ACTIVATIONS:
            raise OptionError("Method best keeps the most exact activation scales. Leave act_quant_mode out.")
        if isinstance(scheme, GgmlScheme):
            raise OptionError(
                "llama.cpp cannot run the input transforms of method best. Use method gptq for ggml types."
            )
        if scheme.weight_dtype not in INTEGERS + TABLES:
            raise OptionError(f"Method best mixes int2 to int8, not {scheme.weight_dtype}. Use method gptq.")
        if has_target_size and scheme.weight_dtype not in ("int4", *TABLES):
            raise OptionError("With target_size, the size decides the bits. Leave weight_dtype out.")


def _require_int8_compute(option: str, scheme: Scheme | GgmlScheme) -> None:
    if isinstance(scheme, GgmlScheme):
        raise OptionError(f"{option} does not apply to {scheme.name}, since llama.cpp could not run the file.")
    if scheme.compute_dtype != "int8":
        raise OptionError(
            f"{option} needs int8 activations, and these would be {scheme.compute_dtype}. "
            "Use integer weights with compute_dtype int8."
        )
