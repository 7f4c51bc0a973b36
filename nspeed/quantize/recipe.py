"""Recipes: each matrix's choices as JSON, to keep, edit and apply again. docs/file-format.md describes the file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nspeed.errors import InputError, OptionError
from nspeed.formats.weights import format_metadata
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.transforms import HADAMARD_SIZES
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Format, Plain, Tiled
from nspeed.ir import Role, WeightUse
from nspeed.quantize import weight_types
from nspeed.quantize.calibration.input_groups import InputGroup
from nspeed.quantize.calibration.session import FloatModel
from nspeed.quantize.config import GgmlScheme, own_scheme
from nspeed.quantize.options import DECLARED, QuantizeOptions, of_mode
from nspeed.quantize.policy import FILE_TYPES, fitted
from nspeed.utils.files import atomic_file
from nspeed.utils.validation import share

_VERSION = 1
_LARGEST_FILE = 64 << 20
_ROUNDINGS = ("nearest", "gptq")


@dataclass(frozen=True)
class Choice:
    """How one matrix is quantized."""

    format: Format
    error_feedback: bool = False  # GPTQ, or else RTN.
    channel_scales: bool = False
    hadamard: int = 0  # The size of the rotated blocks.
    alpha: float | None = None  # SmoothQuant's.

    @property
    def has_transform(self) -> bool:
        return self.channel_scales or bool(self.hadamard)

    @property
    def is_static(self) -> bool:
        return isinstance(self.format, Tiled) and self.format.is_static

    @property
    def is_calibrated(self) -> bool:
        return self.error_feedback or self.has_transform or self.is_static or self.alpha is not None


@dataclass(frozen=True)
class Recipe:
    choices: Mapping[str, Choice]
    options: QuantizeOptions  # Its file holds only those of calibration.
    file_type: int | None = None
    widens_scales: bool = False  # As in `Settings`. A recipe's file names the type of every scale.

    @property
    def formats(self) -> dict[str, Format]:
        return {name: choice.format for name, choice in self.choices.items()}

    def with_formats(self, formats: Mapping[str, Format]) -> "Recipe":
        return replace(self, choices={name: replace(one, format=formats[name]) for name, one in self.choices.items()})

    @property
    def is_calibrated(self) -> bool:
        return any(choice.is_calibrated for choice in self.choices.values())

    @property
    def only_rotates(self) -> bool:
        return not any(replace(choice, hadamard=0).is_calibrated for choice in self.choices.values())

    @property
    def is_smoothed(self) -> bool:
        """Whether it needs the extremes of the inputs."""
        return any(choice.alpha is not None or choice.is_static for choice in self.choices.values())

    def with_calibration(self, given: Mapping[str, Any], origin: str) -> "Recipe":
        """The user's options of calibration take the place of its own. One that it would not use is an error."""
        if given and not self.is_calibrated:
            raise OptionError(f"{next(iter(given))} applies only to calibration, and {origin} asks for none.")
        if "act_scales" in given and not self.is_smoothed:
            raise OptionError(f"act_scales applies only to smoothing, and {origin} asks for none.")
        if (unused := of_mode(given, "gptq")) and not any(one.error_feedback for one in self.choices.values()):
            raise OptionError(f"{min(unused)} applies only to gptq rounding, and {origin} asks for none.")
        if "calib" in given:  # The recipe's field, config, split and encoding belong to its own data set.
            given = {**dict.fromkeys(("calib_field", "calib_config", "calib_split", "encoding")), **given}
        return replace(self, options=self.options.updated(given))

    def save(self, path: Path) -> None:
        labels: dict[Format, str] = {}
        for choice in self.choices.values():
            label = choice.format.label
            labels.setdefault(choice.format, f"{label} ({len(labels)})" if label in labels.values() else label)
        document: dict[str, Any] = {"version": _VERSION}
        if self.is_calibrated:
            document["calibration"] = of_mode(vars(self.options), "text", "gptq") | {"method": self.options.method}
            if self.options.act_scales:
                document["calibration"]["act_scales"] = self.options.act_scales
        if self.file_type is not None:
            document["ggml_file_type"] = self.file_type
        document["formats"] = {label: asdict(form) for form, label in labels.items()}
        document["tensors"] = {name: _entry(choice, labels[choice.format]) for name, choice in self.choices.items()}
        data = json.dumps(document, indent=1).encode() + b"\n"
        with atomic_file(path, len(data)) as write:
            write(data)

    @staticmethod
    def read(path: Path) -> "Recipe":
        try:
            with path.open("rb") as file:
                return _parse(json.loads(file.read(_LARGEST_FILE)))
        except OSError as error:
            raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(f"{path} is not a valid recipe: {problem}. --save_recipe writes one.") from None

    def check(self, model: FloatModel) -> None:
        roles = model.roles
        if others := sorted(roles.keys() ^ self.choices.keys()):
            holder = "model" if others[0] in roles else "recipe"
            raise InputError(f"The recipe is for another model: only the {holder} has the matrix {others[0]}.")
        if model.graph.pooled and self.only_rotates:
            groups = [InputGroup((name,), 0, WeightUse.MATRIX) for name, role in roles.items() if role is Role.LINEAR]
        else:
            groups = model.input_groups(roles) if self.is_calibrated else []
        by_name = {name: group for group in groups for name in group.names}
        for name, choice in self.choices.items():
            form, width, group = choice.format, model.tensors[name].shape[-1], by_name.get(name)
            if (is_ggml_block(form) and fitted(form, width) != form) or width % (choice.hadamard or 1):
                raise InputError(f"The recipe's blocks for {name} do not divide its {width} inputs.")
            if choice.is_calibrated and (group is None or not group.use.is_linear or isinstance(form, Plain)):
                raise InputError(f"The recipe calibrates {name}, which can only be rounded to its nearest values.")
            if choice.has_transform and group and not group.takes_transform:
                raise InputError(f"The recipe gives {name} an input transform, which its op cannot apply.")
            if len(model.tensors[name].shape) > 2 and isinstance(form, Tiled) and form.shares_scales:
                raise InputError(f"The recipe has tokens share scales in {name}, which a stack of matrices cannot do.")
        if self.is_smoothed and any(choice.error_feedback or choice.has_transform for choice in self.choices.values()):
            raise InputError(
                "A recipe with an alpha or static scales cannot also have gptq, channel_scales or hadamard."
            )


def _entry(choice: Choice, label: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"format": label, "rounding": _ROUNDINGS[choice.error_feedback]}
    entry |= {} if choice.alpha is None else {"alpha": choice.alpha}
    return entry | {name: value for name in ("channel_scales", "hadamard") if (value := getattr(choice, name))}


def _parse(document: Any) -> Recipe:
    if document["version"] != _VERSION:
        raise ValueError(f"its version is {document['version']!r:.20}, which a newer nspeed may read")
    _only(document, "version", "calibration", "ggml_file_type", "formats", "tensors")
    formats = {label: _writable(format_metadata.read_format(given)) for label, given in document["formats"].items()}
    file_type, calibration = document.get("ggml_file_type"), document.get("calibration", {})
    if file_type is not None and (type(file_type) is not int or file_type not in FILE_TYPES.values()):
        raise ValueError(f"ggml_file_type is {file_type!r:.20}")
    _only(calibration, *of_mode(DECLARED, "text", "gptq"), "act_scales", "method")
    choices = {name: _choice(name, entry, formats) for name, entry in document["tensors"].items()}
    implied = "smoothquant" if any(one.alpha is not None for one in choices.values()) else "gptq"
    return Recipe(choices, QuantizeOptions().updated({"method": implied, **calibration}), file_type)


def _writable(form: Format | None) -> Format:
    """A file can describe more formats than the quantizer can find codes for."""
    if isinstance(form, Plain):
        return form
    if form and form.name.lower() in FILE_TYPES and asdict(block := GgmlScheme(form.name).format) == asdict(form):
        return block
    if form and form.name in weight_types.WEIGHT_TYPES:
        usual = weight_types.describe(form.name, form.group, form.offset != "none", form.scale, form.compute)
        flags = {"weight_dtype": form.name, "alg": "sym" if form.offset == "none" else "asym"}
        own_scheme(flags | ({"compute_dtype": "int8"} if form.compute == "int8" else {}))
        if usual == replace(form, activations=DEFAULT_ACTIVATIONS):
            return form
    raise ValueError(f"ns-quantize cannot write its format {form.label if form else 'without fields'}")


def _choice(name: str, entry: Any, formats: Mapping[str, Format]) -> Choice:
    _only(entry, "format", "rounding", "channel_scales", "hadamard", "alpha")
    given = {"rounding": "nearest", "channel_scales": False, "hadamard": 0, **entry}
    allowed = {
        "format": formats,
        "rounding": _ROUNDINGS,
        "channel_scales": (False, True),
        "hadamard": (0, *HADAMARD_SIZES),
    }
    for field, values in allowed.items():
        if given[field] not in values:
            raise ValueError(f"the {field} of {name} is {given[field]!r:.40}, not one of {list(values)}")
    feedback = given["rounding"] == "gptq"
    alpha = share(f"the alpha of {name}", entry["alpha"]) if "alpha" in entry else None
    return Choice(formats[given["format"]], feedback, bool(given["channel_scales"]), int(given["hadamard"]), alpha)


def _only(given: Mapping[str, Any], *known: str) -> None:
    if unknown := given.keys() - set(known):
        raise ValueError(f"the field {min(unknown)!r:.40} is unknown")
