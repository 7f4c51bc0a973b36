"""Reads the JSON of a request. A field that is not declared is ignored and noted, unless it is refused by name."""

import json
import logging
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError, from_json

from nspeed.serve.errors import ApiError, Document

_MOST_FIELDS = 1000
_MOST_NOTED = 200

log = logging.getLogger("nspeed")


class Fields(BaseModel):
    """An object in a request, where `null` is the same as leaving a field out."""

    model_config = ConfigDict(extra="ignore", strict=True)

    # Fields that ask for a result which this server cannot give, and the way on.
    REFUSED: ClassVar[Mapping[str, str]] = {}
    # The values with which those ask for nothing, as empty ones do.
    USUAL: ClassVar[Mapping[str, Any]] = {}
    # Whether it is a part of the history. Clients send a reply back with whatever their library has added to it.
    ECHOED: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _sorted_out(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"it has more than {_MOST_FIELDS} fields")
        given = {name: value for name, value in given.items() if value is not None}
        for name, way_on in cls.REFUSED.items():
            if (value := given.pop(name, None)) and value != cls.USUAL.get(name):
                raise PydanticCustomError("refused", "{way_on}", {"name": name, "way_on": way_on})
        if not cls.ECHOED and info.context is not None:
            info.context.update(given.keys() - declared(cls))
        return given


class Echoed(Fields):
    ECHOED = True


@cache
def declared(kind: type[Fields]) -> set[str]:
    names = set()
    for name, field in kind.model_fields.items():
        alias = field.validation_alias
        names |= set(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias or name]))
    return names


def json_object(data: bytes) -> Document:
    try:
        try:
            document = from_json(data, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            document = from_json(_without_lone_surrogates(data, error), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ApiError("The body must be a JSON object.")
    return document


def _without_lone_surrogates(data: bytes, failure: ValueError) -> str:
    """JavaScript may cut a string inside an emoji. The half becomes U+FFFD, or the chat could never go on."""
    try:
        text = json.dumps(json.loads(data.decode()), ensure_ascii=False)
    except (ValueError, RecursionError):
        raise failure from None
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


F = TypeVar("F", bound=Fields)


def validated(kind: type[F], document: object, ignored: set[str]) -> F:
    """Adds the names of undeclared fields to `ignored`."""
    try:
        return kind.model_validate(document, context=ignored)
    except ValidationError as failure:
        first = failure.errors(include_url=False, include_input=False)[0]
    path = [*first["loc"], first["ctx"]["name"]] if first["type"] == "refused" else first["loc"]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in path).lstrip(".")
    if first["type"] == "refused":
        raise unsupported(param, first["msg"])
    if first["type"] == "missing":
        raise missing(param)
    problem = "it must be an object" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
    raise ApiError(
        f"{param or 'The body'} cannot be used: {problem[0].lower()}{problem[1:]}.", param or None, code="invalid_value"
    )


def unsupported(param: str, way_on: str) -> ApiError:
    return ApiError(f"{param} is not supported: {way_on}.", param, code="unsupported_parameter")


def missing(param: str) -> ApiError:
    return ApiError(f"{param} is missing.", param, code="missing_required_parameter")


class IgnoredLog:
    """Logs each ignored name once, since a client sends the same fields with every request."""

    def __init__(self) -> None:
        self._noted: set[str] = set()
        self._lock = threading.Lock()

    def note(self, names: set[str]) -> None:
        with self._lock:
            new = sorted({f"{name!a:.60}" for name in names} - self._noted)[: _MOST_NOTED - len(self._noted)]
            self._noted.update(new)
        if new:
            log.warning("Ignored in this and later requests: %s.", ", ".join(new))
