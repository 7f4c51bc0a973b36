"""Other types for the matrices whose names match a pattern."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TypeAlias

from nspeed.errors import OptionError
from nspeed.quantize import catalog
from nspeed.quantize.precisions import ALL_PRECISIONS, Flags
from nspeed.quantize.scheme import GgmlScheme, Scheme, ggml_scheme, own_scheme, resolve
from nspeed.spelling import choose

Overrides: TypeAlias = Mapping[str, str] | Iterable[str] | str | None

# A mix says how to choose among matrices, so it is not a type for one of them.
_DTYPES = (*catalog.WEIGHT_DTYPES, "f32", *(name for name in ALL_PRECISIONS if name != "q4_k_m"))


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
    if dtype in catalog.WEIGHT_DTYPES:
        scheme = _inherit(dtype, flags)
        if isinstance(scheme, Scheme) and dtype not in catalog.PLAIN:
            return Override(pattern, scheme, replace(scheme, group_size=catalog.VOCABULARY_GROUP))
    else:
        scheme = Scheme("fp32") if dtype == "f32" else resolve(ALL_PRECISIONS[dtype], dtype)
    return Override(pattern, scheme, scheme)


def _inherit(dtype: str, flags: Flags) -> Scheme | GgmlScheme:
    kept = {**flags, "weight_dtype": dtype}
    if flags.get("use_ggml"):
        for options in (("alg", "group_size"), ("alg",), ()):
            if scheme := ggml_scheme({name: kept[name] for name in ("weight_dtype", *options) if name in kept}):
                return scheme
    if flags.get("weight_dtype") in catalog.PLAIN:
        kept.pop("group_size", None)
    elif catalog.code_bits(flags.get("weight_dtype", "int4")) < 8:
        kept.setdefault("group_size", 128)
    if dtype not in catalog.INTEGERS:
        kept.pop("alg", None)
    if dtype not in catalog.WHOLE_NUMBERS and kept.get("compute_dtype") == "int8":
        del kept["compute_dtype"]
    if dtype in catalog.PLAIN:
        kept.pop("group_size", None)
        kept.pop("scale_dtype", None)
    return own_scheme(kept)
