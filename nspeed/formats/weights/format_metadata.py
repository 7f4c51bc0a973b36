"""The metadata key for each weight that its GGUF type does not fully describe."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

from nspeed import limits
from nspeed.errors import ModelFileError
from nspeed.formats.weights.trellis import TRELLIS_BITS, value_bits
from nspeed.formats.weights.weight_format import (
    DEFAULT_ACTIVATIONS,
    Activations,
    CodeMap,
    Compute,
    Format,
    InputRange,
    Number,
    Offset,
    Plain,
    Tiled,
)
from nspeed.ir.untrusted import UPGRADE, UnknownError, checked_name, parse, require_at_most, require_known

WEIGHTS_KEY = "nspeed.weights"
EXACT_KEY = "nspeed.exact"  # No weight was rounded, so the file runs as its f32 twin does, with an f32 KV cache.
# A reader from before input transforms skips what it does not know of a tensor, but refuses this field of a format.
_TRANSFORMED = "transformed"
_LARGEST = 1e30  # The width of a range must still be a float32.

_CHOICES: dict[str, Sequence[object]] = {
    "activations": get_args(Activations),
    "number": ("f32", "f16", "bf16"),
    "scale": get_args(Number),
    "compute": get_args(Compute),
    "map": get_args(CodeMap),
    "offset": get_args(Offset),
    "bits": range(2, 9),
    "bias": range(256),
    "group": (0, *(16 << shift for shift in range(12))),
    "sub_bits": (0, 4, 5, 6, 7, 8),
    "sub_bias": range(256),
}


@dataclass(frozen=True)
class StoredTransform:
    """`order` and `scales` name tensors."""

    order: str | None = None
    scales: str | None = None
    hadamard: int = 0


@dataclass(frozen=True)
class Description:
    format: Format | None  # None for ggml's blocks, which their GGUF type describes.
    shape: tuple[int, ...]
    transform: StoredTransform | None = None
    input_range: InputRange | None = None


def to_json(descriptions: Mapping[str, Description]) -> str:
    formats: dict[tuple[Format | None, bool], int] = {}
    tensors: dict[str, dict[str, Any]] = {}
    for name, one in descriptions.items():
        index = formats.setdefault((one.format, one.transform is not None), len(formats))
        tensors[name] = {"format": index, "shape": one.shape}
        if one.transform:
            tensors[name]["transform"] = {part: value for part, value in asdict(one.transform).items() if value}
        if one.input_range:
            tensors[name]["input_range"] = [float(end) for end in one.input_range]
    return json.dumps({"formats": [_fields(*key) for key in formats], "tensors": tensors}, separators=(",", ":"))


def _fields(form: Format | None, is_transformed: bool) -> dict[str, Any]:
    """A field that earlier readers lack is left out where it changes nothing, so that they still read the file."""
    given = asdict(form) if form else {}
    if given.get("activations") == DEFAULT_ACTIVATIONS:
        del given["activations"]
    return {**given, _TRANSFORMED: True} if is_transformed else given


def read_format(given: dict[str, Any]) -> Format | None:
    if given.get(_TRANSFORMED) is True:
        given = {name: value for name, value in given.items() if name != _TRANSFORMED}
        if not given:
            return None
    kind = Tiled if "bits" in given else Plain
    require_known("field", given, [field.name for field in fields(kind)])
    for name, value in given.items():
        if name in _CHOICES and (type(value) not in (int, str) or value not in _CHOICES[name]):
            is_word = isinstance(value, str) and isinstance(_CHOICES[name][0], str)
            raise UnknownError(name, value) if is_word else ValueError(f"{name} is {value!r:.80}")
    if kind is Plain:
        return Plain(**given)
    form = Tiled(**{**given, "name": checked_name(given["name"]), "table": tuple(map(float, given.get("table", ())))})
    if not all(abs(value) <= _LARGEST for value in form.table):
        raise ValueError("a table holds a number that is not finite")
    if form.map == "trellis":
        _check_trellis(form)
    elif form.map != "linear" and (form.bits, len(form.table)) != ((4, 16) if form.map == "table" else (8, 0)):
        raise ValueError(f"{form.map} codes do not take {form.bits} bits and {len(form.table)} table entries")
    if form.sub_bits and (form.group not in (16, 32) or form.offset == "zero_point"):
        raise ValueError("two levels of scales need groups of 16 or 32, and no zero points")
    if form.activations != DEFAULT_ACTIVATIONS and form.compute != "int8":
        raise ValueError(f"{form.activations} activations need int8 compute")
    return form


def _check_trellis(form: Tiled) -> None:
    if form.bits not in TRELLIS_BITS or len(form.table) != 1 << form.bits:
        raise ValueError(f"trellis codes do not take {form.bits} bits and {len(form.table)} table entries")
    half = 1 << (value_bits(form) - 1)
    if not all(value.is_integer() and -half <= value < half for value in form.table):
        raise ValueError(f"a trellis of {form.bits} bits needs a table of whole numbers from {-half} to {half - 1}")
    if form.bias or form.offset != "none" or form.sub_bits:
        raise ValueError("trellis codes take no bias, offset or second level of scales")


def _transform(given: dict[str, Any]) -> StoredTransform:
    require_known("transform", given, [field.name for field in fields(StoredTransform)])
    for name, value in given.items():
        if name != "hadamard":
            checked_name(value)
        elif type(value) is not int or abs(value) > limits.MAX_WIDTH:
            raise ValueError(f"a transform's {name} is {value!r:.80}")
    return StoredTransform(**given)


def checked_range(given: Any) -> InputRange:
    low, high = map(float, given)
    if not -_LARGEST <= low <= high <= _LARGEST:
        raise ValueError(f"{given!r:.80} is not a range of inputs")
    return low, high


def _description(given: dict[str, Any], form: Format | None, is_transformed: bool) -> Description:
    require_known("field", given, ("format", "shape", "transform", "input_range"))
    if "transform" in given and not is_transformed:
        raise ValueError("a tensor has a transform that its format does not announce")
    return Description(
        form,
        _shape(given["shape"]),
        _transform(given["transform"]) if is_transformed else None,
        checked_range(given["input_range"]) if isinstance(form, Tiled) and form.is_static else None,
    )


def _shape(given: list[Any]) -> tuple[int, ...]:
    if len(given) not in (2, 3) or not all(type(size) is int and 0 < size <= limits.MAX_AXIS for size in given):
        raise ValueError(f"{given!r:.80} is not the shape of a matrix or of a stack of them")
    return tuple(given)


def from_json(text: str) -> dict[str, Description]:
    try:
        document = parse(text)
        require_known("field", document.keys(), ("formats", "tensors"))
        for listed in document:
            require_at_most(len(document[listed]), limits.MAX_TENSORS, listed)
        formats = dict(enumerate((read_format(one), _TRANSFORMED in one) for one in document["formats"]))
        return {name: _description(one, *formats[one["format"]]) for name, one in document["tensors"].items()}
    except UnknownError as error:
        raise ModelFileError(f"The model's list of weight formats cannot be read: {error}. {UPGRADE}") from None
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        problem = (f"it lacks {error}" if isinstance(error, KeyError) else str(error))[:200]
        raise ModelFileError(f"The model's list of weight formats is damaged: {problem}. Quantize it again.") from None
