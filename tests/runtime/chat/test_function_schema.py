import dataclasses
import datetime
import enum
import functools
from pathlib import Path
from typing import Annotated, Literal, NewType, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field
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
    height: NotRequired[Annotated[int, Field(gt=0)]]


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
        (Size, {"width": 1, "height": 1}, {"width": 1, "height": 0}),
        (Annotated[list[int], Field(max_length=1)], [1], [1, 2]),
        (NewType("Id", int), 1, "a"),
        (Path, "a/b", 1),
        (datetime.date, "2020-01-02", 1),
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


def in_numpys_style(city: str, days=1):
    """Looks.

    Parameters
    ----------
    city : str
        Its name,
        in full
    """


def in_sphinxs_style(city: str, days=1):
    """Looks.

    :param str city: Its name, in full
    """


def with_fields(city: str = Field(description="Its name, in full"), days=Field(1)):  # noqa: B008
    """Looks."""


def with_a_key(key: bytes, city: Annotated[str, Field(description="Its name, in full")], days=1, secret=""):
    """Looks."""


@pytest.mark.parametrize(
    "function", [in_numpys_style, in_sphinxs_style, with_fields, functools.partial(with_a_key, b"", secret="x")]
)
def test_the_usual_ways_to_describe_a_parameter(function):
    (tool,) = checked_tools("tools", [function])
    assert (tool.description, tool.parameters["required"]) == ("Looks.", ["city"])
    assert tool.properties == {"city": {"type": "string", "description": "Its name, in full"}, "days": {}}


def test_a_class_that_refers_to_itself_lists_its_fields():
    class Node(BaseModel):
        label: str
        children: list["Node"]

    (tool,) = checked_tools("tools", [Node])
    assert (tool.types("label"), tool.types("children")) == ({"string"}, {"array"})


def test_a_pydantic_class_is_a_tool():
    (tool,) = checked_tools("tools", [Line])
    assert (tool.name, tool.description, tool.types("start")) == ("Line", "Draws a line.", {"object"})


def test_a_type_that_json_lacks_is_refused():
    def send(data: bytes): ...

    with pytest.raises(OptionError, match=r"Entry 1 of tools .* no type like <class 'bytes'>"):
        checked_tools("tools", [send])
