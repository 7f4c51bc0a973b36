"""The metadata that describes each weight whose GGUF type does not say it all."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

from nspeed.errors import ModelFileError
from nspeed.formats.weight_format import (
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

WEIGHTS_KEY = "nspeed.weights"
# A reader from before input transforms skips what it does not know of a tensor, but refuses this field of a format.
_TRANSFORMED = "transformed"
_LARGEST_INPUT = 1e30  # The width of a range must still be a float32.

_CHOICES = {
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
    format: Format | None  # None for ggml's blocks, whose GGUF type says it.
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
    for name, value in given.items():
        if name not in (field.name for field in fields(kind)):
            raise ValueError(f"the field {name!r} is unknown, though a newer nspeed may read it")
        if name in _CHOICES and (type(value) not in (int, str) or value not in _CHOICES[name]):
            raise ValueError(f"{name} is {value!r}")
    if kind is Plain:
        return Plain(**given)
    form = Tiled(**{**given, "name": str(given["name"]), "table": tuple(map(float, given.get("table", ())))})
    if form.map != "linear" and (form.bits, len(form.table)) != ((4, 16) if form.map == "table" else (8, 0)):
        raise ValueError(f"{form.map} codes do not take {form.bits} bits and {len(form.table)} table entries")
    if form.sub_bits and (form.group not in (16, 32) or form.offset == "zero_point"):
        raise ValueError("two levels of scales need groups of 16 or 32, and no zero points")
    if form.activations != DEFAULT_ACTIVATIONS and form.compute != "int8":
        raise ValueError(f"{form.activations} activations need int8 compute")
    return form


def _transform(given: dict[str, Any]) -> StoredTransform:
    for name, value in given.items():
        if name not in (field.name for field in fields(StoredTransform)):
            raise ValueError(f"the transform {name!r} is unknown, though a newer nspeed may read it")
        if type(value) is not (int if name == "hadamard" else str):
            raise ValueError(f"a transform's {name} is {value!r}")
    return StoredTransform(**given)


def checked_range(given: Any) -> InputRange:
    low, high = map(float, given)
    if not -_LARGEST_INPUT <= low <= high <= _LARGEST_INPUT:
        raise ValueError(f"{given!r} is not a range of inputs")
    return low, high


def _description(given: dict[str, Any], form: Format | None, is_transformed: bool) -> Description:
    if "transform" in given and not is_transformed:
        raise ValueError("a tensor has a transform that its format does not announce")
    return Description(
        form,
        _shape(given["shape"]),
        _transform(given["transform"]) if is_transformed else None,
        checked_range(given["input_range"]) if isinstance(form, Tiled) and form.is_static else None,
    )


def _shape(given: list[Any]) -> tuple[int, ...]:
    if len(given) not in (2, 3) or not all(type(size) is int and size > 0 for size in given):
        raise ValueError(f"{given!r} is not the shape of a matrix or of a stack of them")
    return tuple(given)


def from_json(text: str) -> dict[str, Description]:
    try:
        document = json.loads(text)
        formats = dict(enumerate((read_format(one), _TRANSFORMED in one) for one in document["formats"]))
        return {name: _description(one, *formats[one["format"]]) for name, one in document["tensors"].items()}
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelFileError(f"The model's list of weight formats is damaged: {problem}. Quantize it again.") from None
