import dataclasses
import enum
from typing import Annotated, Literal, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel
from transformers.utils import get_json_schema

from nspeed.errors import OptionError
from nspeed.runtime.chat.tools import checked_tools


def forecast(city: str, days: int | None = None, units: list[str] = (), hourly: "bool" = False, by: dict = ()):
    """Gives the weather.

    It may be wrong.

    Args:
        city: The name of a city,
            with its country
        days: How many
        units: Such as C
        hourly: Or daily
        by: Anything

    Returns:
        Words
    """


def test_a_function_is_described_as_transformers_describes_it():
    assert checked_tools("tools", [forecast])[0].definition() == get_json_schema(forecast)


class Colour(enum.Enum):
    RED = "red"


class Point(BaseModel):
    x: int


class Line(BaseModel):
    """Draws a line."""

    start: Point


class Size(TypedDict):
    width: float


@dataclasses.dataclass
class Pen:
    name: str
    thick: bool = False


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Literal["a", "b"], "a", "c"),
        (Colour, "red", "RED"),
        (Annotated[int | str, "Either"], "a", 1.5),
        (tuple[int, str], [1, "a"], ["a", 1]),
        (dict[str, set[int]], {"a": [1]}, {"a": ["b"]}),
        (list[Line], [{"start": {"x": 1}}], [{"start": {"x": "a"}}]),
        (Size, {"width": 1}, {}),
        (Pen, {"name": "a"}, {"thick": True}),
    ],
)
def test_type_hints_become_schemas(hint, good, bad):
    def draw(value: hint, **others):
        """:param value: What to draw"""

    (tool,) = checked_tools("tools", [draw])
    assert tool.properties["value"]["description"] == "What to draw"
    validator = jsonschema.Draft202012Validator(tool.parameters)
    assert [validator.is_valid(given) for given in ({"value": good}, {"value": bad}, {})] == [True, False, False]


def test_a_pydantic_class_is_a_tool():
    (tool,) = checked_tools("tools", [Line])
    assert (tool.name, tool.description, tool.types("start")) == ("Line", "Draws a line.", {"object"})


def test_a_type_that_json_lacks_is_refused():
    def send(data: bytes): ...

    with pytest.raises(OptionError, match=r"Entry 1 of tools .* no type like <class 'bytes'>"):
        checked_tools("tools", [send])
