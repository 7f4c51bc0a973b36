"""What a user asks of the quantizer, checked and in one spelling: the formats, and the method that finds the codes."""

import hashlib
import re
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from typing import Any

from nspeed.errors import OptionError
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Activations, Format, Plain, Tiled
from nspeed.quantize.calibration.text import CalibrationText
from nspeed.quantize.ggml_policy import main_format
from nspeed.quantize.scheme import (
    GgmlScheme,
    Override,
    Overrides,
    Scheme,
    given_flags,
    parse_mode,
    parse_overrides,
    require_int8_compute,
    resolve,
    with_precision,
)
from nspeed.quantize.smoothquant.options import SMOOTHING_OPTIONS, Smoothing, parse_smoothing, scales_path
from nspeed.quantize.weight_types import ALL_PRECISIONS, GGML_PRECISIONS, INTEGERS, TABLES, Flags
from nspeed.utils.validation import choose, flag, is_integer, share


@dataclass(frozen=True, init=False)
class Settings:
    """Options that ask for the same thing give equal settings, however they are spelled.

    An option that is None, 0 or "auto" is left to the precision, or else to its default.
    """

    scheme: Scheme | GgmlScheme
    overrides: tuple[Override, ...]
    activations: Activations
    is_given: bool = field(compare=False, repr=False)  # Whether any option was named, even at its default.
    # fp16 scales that were not asked for by name give way to bf16 ones where a matrix needs their range.
    widens_scales: bool = field(compare=False, repr=False)

    def __init__(
        self,
        weight_dtype: str | None = None,
        group_size: int = 0,
        alg: str | None = None,
        scale_dtype: str | None = None,
        compute_dtype: str = "auto",
        *,
        use_ggml: bool = False,
        precision: str | None = None,
        override: Overrides = None,
        act_quant_mode: str | None = None,
    ) -> None:
        flags: Flags = given_flags(
            weight_dtype=weight_dtype,
            group_size=group_size,
            alg=alg,
            scale_dtype=scale_dtype,
            compute_dtype=compute_dtype,
            use_ggml=use_ggml,
        )
        object.__setattr__(self, "widens_scales", flags.get("scale_dtype") != "fp16")
        if precision is not None:
            precision = choose("precision", precision, ALL_PRECISIONS)
            flags = with_precision(precision, flags)
        object.__setattr__(self, "is_given", bool(flags or override or act_quant_mode))
        scheme = resolve(flags, precision)
        if isinstance(scheme, GgmlScheme):
            flags = GGML_PRECISIONS[scheme.name]
        object.__setattr__(self, "scheme", scheme)
        object.__setattr__(self, "overrides", parse_overrides(override, flags))
        object.__setattr__(self, "activations", parse_mode(act_quant_mode, scheme))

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
        return main_format(self.scheme.name) if isinstance(self.scheme, GgmlScheme) else self.scheme.format


METHODS = ("rtn", "gptq", "smoothquant", "best")
TEXT_OPTIONS = tuple(one.name for one in fields(CalibrationText))
FEEDBACK_OPTIONS = ("damp", "act_order")

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) ?([kmg]i?|)b?", re.IGNORECASE)


@dataclass(frozen=True)
class Method:
    name: str = "rtn"
    text: CalibrationText = field(default_factory=CalibrationText)
    damp: float = 0.01
    act_order: bool = True
    target_size: int | None = None
    smoothing: Smoothing = field(default_factory=Smoothing)

    def __post_init__(self) -> None:
        object.__setattr__(self, "damp", share("damp", self.damp))
        object.__setattr__(self, "act_order", flag("act_order", self.act_order))

    def with_calibration(self, **options: Any) -> "Method":
        """`options` are any of TEXT_OPTIONS, FEEDBACK_OPTIONS and act_scales."""
        smoothing = replace(
            self.smoothing, act_scales=scales_path(options.get("act_scales", self.smoothing.act_scales))
        )
        text = CalibrationText(**_among(vars(self.text), TEXT_OPTIONS) | _among(options, TEXT_OPTIONS))
        return replace(self, text=text, smoothing=smoothing, **_among(options, FEEDBACK_OPTIONS))


def _among(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def usual_dtype(method: str | None, weight_dtype: str | None, precision: str | None) -> str | None:
    """SmoothQuant is for int8 weights, unless others are named."""
    is_open = method is not None and weight_dtype is None and precision is None
    return "int8" if is_open and choose("method", method, METHODS) == "smoothquant" else weight_dtype


def parse_method(settings: Settings, method: str | None, target_size: object, **given: Any) -> Method:
    """An option that the method would not use is an error."""
    name = choose("method", method, METHODS) if method is not None else "rtn" if target_size is None else "best"
    smoothing, feedback = _among(given, SMOOTHING_OPTIONS), _among(given, FEEDBACK_OPTIONS)
    is_static = settings.activations.startswith("static")
    if name != "smoothquant" and smoothing:
        raise OptionError(f"{next(iter(smoothing))} applies only to method smoothquant, not to {name}.")
    if feedback and (name == "smoothquant" or (name == "rtn" and is_static)):
        raise OptionError(f"{next(iter(feedback))} applies only to methods gptq and best, not to {name}.")
    if name == "smoothquant":
        require_int8_compute("Method smoothquant", settings.scheme)
    if name == "best" and settings.activations != DEFAULT_ACTIVATIONS:
        raise OptionError("Method best keeps the most exact activation scales. Leave act_quant_mode out.")
    if name == "gptq" and is_static:
        raise OptionError("Static activation scales go with method smoothquant or rtn, not with gptq.")
    if name == "rtn" and given and not is_static:
        raise OptionError(f"{next(iter(given))} applies only to a calibrated method. Add method gptq or best.")
    if name != "best" and target_size is not None:
        raise OptionError(f"target_size applies only to method best, not to {name}.")
    if name != "rtn" and isinstance(settings.format, Plain):
        raise OptionError(f"{settings.format.label} weights have no codes to choose. Leave method {name} out.")
    if name == "best" and not isinstance(settings.scheme, Scheme):
        raise OptionError("llama.cpp cannot run the input transforms of method best. Use method gptq for ggml types.")
    if name == "best" and isinstance(settings.scheme, Scheme) and settings.scheme.weight_dtype not in INTEGERS + TABLES:
        raise OptionError(f"Method best mixes int2 to int8, not {settings.scheme.weight_dtype}. Use method gptq.")
    if target_size is not None and isinstance(settings.format, Tiled) and settings.format.name not in ("int4", *TABLES):
        raise OptionError("With target_size, the size decides the bits. Leave weight_dtype out.")
    size = None if target_size is None else _bytes(target_size)
    return Method(name, target_size=size, smoothing=parse_smoothing(**smoothing)).with_calibration(**given)


def _bytes(size: Any) -> int:
    match = _SIZE.fullmatch(size.strip()) if isinstance(size, str) else None
    count = int(Decimal(match[1]) * _UNITS[match[2].lower()]) if match else size
    if not is_integer(count) or count <= 0:
        raise OptionError(f"target_size cannot be {size!r}. Use a number of bytes, or a size such as 900MB or 4.2GB.")
    return int(count)
