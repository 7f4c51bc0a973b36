"""A checkpoint's config.json, with every value checked as it is read.

transformers' config classes are not used: importing one loads torch, which takes seconds and 300 MB.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

from nspeed.convert.files import read_json, read_settings
from nspeed.errors import CheckpointError
from nspeed.utils.typed_values import INTEGER, NUMBER, TEXT, T, TypedValues, ValueType
from nspeed.utils.validation import listed

CONFIG_NAME = "config.json"

_OBJECT: ValueType[dict[str, Any]] = ValueType("an object", lambda value: isinstance(value, dict), dict)
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Config(TypedValues):
    """A key that is null counts as absent, so a getter gives its default for it.

    With `null_is_off`, a flag that is null is false instead, as it is to a model's code, which tests it with `if`.
    """

    values: Mapping[str, Any]
    origin: str
    spellings: Mapping[str, str] = field(default_factory=dict)  # The file's name for a key that was renamed.
    origins: Mapping[str, str] = field(default_factory=dict)  # Where a key stands that came from another section.
    null_is_off: bool = False

    # The bounds are those of the int32 and the float32 that GGUF keeps a value in.
    _NUMBER = NUMBER.where(lambda value: 0 <= value < 1e38, "a number that is not negative")
    _POSITIVE = _NUMBER.where(lambda value: value > 1e-38, "a positive number")
    _COUNT = ValueType("a positive whole number", lambda value: value == int(value) < 2**31, int, wider=_POSITIVE)
    _TOKEN_ID = INTEGER.where(lambda value: 0 <= value < 2**31, "a token's id")
    _FLAG = ValueType("true or false", lambda value: value in (True, False), bool)
    _TEXT = replace(TEXT, expected="a string")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, value_type: ValueType[T], default: T | None = None) -> T:
        if not self.has(key) and default is not None:
            return value_type.convert(default)
        if key not in self.values:
            raise CheckpointError(f"{self.origin} lacks {key}. Give a complete config with --config-file.")
        if not value_type.accepts(self.values[key]):
            self.refuse(key, f"it must be {value_type.expected}")
        return value_type.convert(self.values[key])

    def flag(self, key: str, default: bool = False) -> bool:
        return not self._is_off(key) and super().flag(key, default)

    def positives(self, key: str, length: int) -> list[float]:
        return self.get(key, self._POSITIVE.list_of(length, "positive numbers"))

    def choices(self, key: str, length: int, known: tuple[str, ...]) -> list[str]:
        return self.get(key, TEXT.where(lambda name: name in known).list_of(length, f"names from {', '.join(known)}"))

    def one_of(self, key: str, known: tuple[str, ...]) -> str:
        """A setting in lower case, of which the first known value is the default."""
        if (value := self.text(key, known[0]).lower()) not in known:
            self.refuse(key, f"nspeed reads only {listed(known)}")
        return value

    def section(self, key: str) -> Config:
        return Config(self.get(key, _OBJECT, {}), f"{key} in {self.origin}", null_is_off=self.null_is_off)

    def activation(self, key: str, default: str) -> str:
        """The graph's name for one of transformers' activation functions."""
        name = self.text(key, default)
        if name not in _ACTIVATIONS:
            self.refuse(key, f"nspeed has the activations {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def with_aliases(self, **aliases: str) -> Config:
        """Let each keyword, where the config has it, stand for the key that is its value."""
        spellings = {key: alias for alias, key in aliases.items() if self.has(alias)}
        renamed = {key: self.values[alias] for key, alias in spellings.items()}
        return replace(self, values={**self.values, **renamed}, spellings={**self.spellings, **spellings})

    def with_old_names(self, **aliases: str) -> Config:
        """Like `with_aliases`, but a key that the config has keeps its value."""
        return self.with_aliases(**{alias: key for alias, key in aliases.items() if not self.has(key)})

    def with_defaults(self, **defaults: object) -> Config:
        """Fill in the absent keys. One that is null stays so, since null often turns a feature off."""
        return replace(self, values={**defaults, **self.values})

    def without(self, *keys: str) -> Config:
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    def only(self, *keys: str) -> Config:
        return self.without(*(self.values.keys() - keys))

    def merged(self, other: Config) -> Config:
        """The settings of both. One to which they give different values is refused."""
        for key in filter(other.has, filter(self.has, self.values)):
            if self.values[key] != other.values[key]:
                raise CheckpointError(
                    f"{self._setting(key)}, but {other._setting(key)}. "
                    "Remove the one that is not meant, there or in a copy for --config-file."
                )
        added = [key for key in other.values if key not in self.values or (other.has(key) and not self.has(key))]
        return replace(
            self,
            values={**self.values, **{key: other.values[key] for key in added}},
            spellings={**self.spellings, **{key: other.spellings.get(key, key) for key in added}},
            origins={**self.origins, **{key: other.origins.get(key, other.origin) for key in added}},
        )

    def require(self, key: str, value: object) -> None:
        """Stop unless a setting that we do not implement is absent or has the value that turns it off."""
        if (self.has(key) and self.values[key] != value) or (value is True and self._is_off(key)):
            self.refuse(key, f"nspeed supports only {json.dumps(value)} for this model")

    def refuse_any(self, keys: tuple[str, ...], reason: str) -> None:
        """Stop if one of these settings is turned on."""
        for key in filter(self.values.get, keys):
            self.refuse(key, reason)

    def require_multiple(self, key: str, value: int, *, of: int) -> None:
        if value % of:
            name = self.spellings.get(key, key)
            raise CheckpointError(f"{self.origin} is not valid: {name} is {value}, which {of} heads cannot share.")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise CheckpointError(
            f"{self._setting(key)}, but {reason}. "
            "If the setting is a mistake, give a corrected config with --config-file."
        )

    def _is_off(self, key: str) -> bool:
        return self.null_is_off and key in self.values and not self.has(key)

    def _setting(self, key: str) -> str:
        text = json.dumps(self.values.get(key))
        shown = text if len(text) <= 60 else f"{text[:57]}..."
        return f"{self.origins.get(key, self.origin)} sets {self.spellings.get(key, key)} to {shown}"


def read_config(folder: Path, config_file: str | PathLike[str] | None = None) -> Config:
    path = folder / CONFIG_NAME if config_file is None else Path(config_file)
    if config_file is None and not path.exists():
        raise CheckpointError(
            f"{folder} has no {CONFIG_NAME}. Name the folder that holds the checkpoint, or give --config-file."
        )
    return Config(read_json(path), str(path))


def optional_config(path: Path) -> Config:
    """The settings in a JSON file, which are empty if there is no such file."""
    return Config(read_settings(path), str(path))
