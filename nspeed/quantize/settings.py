"""What a user asks of the quantizer, checked and in one spelling."""

import hashlib
from dataclasses import dataclass, field

from nspeed.formats.weight_format import DEFAULT_ACTIVATIONS, Activations, Format
from nspeed.quantize.activations import parse_mode
from nspeed.quantize.ggml_policy import main_format
from nspeed.quantize.overrides import Override, Overrides, parse_overrides
from nspeed.quantize.precisions import ALL_PRECISIONS, GGML_PRECISIONS, Flags
from nspeed.quantize.scheme import GgmlScheme, Scheme, given_flags, resolve, with_precision
from nspeed.spelling import choose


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
