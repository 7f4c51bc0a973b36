"""What a user asks of the quantizer, checked and in one spelling."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from nspeed.errors import OptionError
from nspeed.formats.weight_format import PER_CHANNEL, Compute, Format, Number
from nspeed.quantize import catalog

GROUP_SIZES = (16, 32, 64, 128, 256, -1, 0)

_SCALES: dict[str, Number] = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "fp8": "e8m0"}
_COMPUTES: dict[str, Compute] = {"int8": "int8", "bf16": "bf16", "fp16": "f16", "fp32": "f32"}
_SPELLINGS = {
    **dict.fromkeys(("f32", "float32", "float"), "fp32"),
    **dict.fromkeys(("f16", "float16", "half"), "fp16"),
    **dict.fromkeys(("fp8_e4m3", "float8_e4m3", "float8_e4m3fn", "fp8_e8m0"), "fp8"),
    "float8_e5m2": "fp8_e5m2",
    "fp4_e2m1": "fp4",
    "bfloat16": "bf16",
    "symmetric": "sym",
    "asymmetric": "asym",
}


def _listed(choices: Sequence[object]) -> str:
    return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"


def _choose(option: str, value: object, choices: Sequence[str]) -> str:
    name = str(value).lower().replace("-", "_")
    name = _SPELLINGS.get(name, name)
    if name not in choices:
        raise OptionError(f"{option} cannot be {value!r}. Use {_listed(choices)}.")
    return name


@dataclass(frozen=True)
class Settings:
    """After construction, a group size of 0 and a compute type of "auto" are replaced by what they stand for."""

    weight_dtype: str = "int4"
    group_size: int = 0
    alg: str = "sym"
    scale_dtype: str = "fp16"
    compute_dtype: str = "auto"

    def __post_init__(self) -> None:
        options = {
            "weight_dtype": catalog.WEIGHT_DTYPES,
            "alg": ("sym", "asym"),
            "scale_dtype": tuple(_SCALES),
            "compute_dtype": ("auto", *_COMPUTES),
        }
        for option, choices in options.items():
            object.__setattr__(self, option, _choose(option, getattr(self, option), choices))
        group: object = self.group_size
        if isinstance(group, bool) or not isinstance(group, Integral) or group not in GROUP_SIZES:
            raise OptionError(f"group_size cannot be {group!r}. Use 16, 32, 64, 128, 256 or -1 (per channel).")
        dtype = self.weight_dtype
        object.__setattr__(self, "group_size", int(group) or (128 if catalog.code_bits(dtype) < 8 else -1))
        fits_int8 = dtype in (*catalog.INTEGERS, *catalog.TABLES)
        if self.compute_dtype == "auto":
            object.__setattr__(self, "compute_dtype", "int8" if fits_int8 else "fp32")
        if self.compute_dtype == "int8" and not fits_int8:
            raise OptionError(f"compute_dtype int8 cannot hold {dtype} weights. Use bf16, fp16 or fp32.")
        if self.alg == "asym" and dtype not in catalog.INTEGERS:
            raise OptionError(f"{dtype} weights have no zero point. Use alg sym, or int2 to int8 with asym.")
        if dtype in catalog.PLAIN and (self.group_size != -1 or self.scale_dtype != "fp16"):
            raise OptionError(f"{dtype} weights have no groups or scales. Leave group_size and scale_dtype out.")

    @property
    def suffix(self) -> str:
        """For file names, such as "int4-g128"."""
        words = [self.weight_dtype]
        if self.weight_dtype not in catalog.PLAIN:
            words.append("pc" if self.group_size == -1 else f"g{self.group_size}")
        return "-".join([*words, "asym"] if self.alg == "asym" else words)

    @property
    def format(self) -> Format:
        group = PER_CHANNEL if self.group_size == -1 else self.group_size
        scale, compute = _SCALES[self.scale_dtype], _COMPUTES[self.compute_dtype]
        return catalog.describe(self.weight_dtype, group, self.alg == "asym", scale, compute)
