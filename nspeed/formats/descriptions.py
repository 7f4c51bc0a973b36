"""The metadata that describes each weight whose GGUF type does not say it all."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

from nspeed.errors import ModelFileError
from nspeed.formats.weight_format import CodeMap, Compute, Format, Number, Offset, Plain, Tiled

WEIGHTS_KEY = "nspeed.weights"

_CHOICES = {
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
class Description:
    format: Format
    shape: tuple[int, ...]


def to_json(descriptions: Mapping[str, Description]) -> str:
    formats = list(dict.fromkeys(description.format for description in descriptions.values()))
    tensors = {name: {"format": formats.index(one.format), "shape": one.shape} for name, one in descriptions.items()}
    return json.dumps({"formats": [asdict(form) for form in formats], "tensors": tensors}, separators=(",", ":"))


def _format(given: dict[str, Any]) -> Format:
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
    return form


def _shape(given: list[Any]) -> tuple[int, ...]:
    if len(given) not in (2, 3) or not all(type(size) is int and size > 0 for size in given):
        raise ValueError(f"{given!r} is not the shape of a matrix or of a stack of them")
    return tuple(given)


def from_json(text: str) -> dict[str, Description]:
    try:
        document = json.loads(text)
        formats = dict(enumerate(map(_format, document["formats"])))
        return {
            name: Description(formats[one["format"]], _shape(one["shape"])) for name, one in document["tensors"].items()
        }
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelFileError(f"The model's list of weight formats is damaged: {problem}. Quantize it again.") from None
