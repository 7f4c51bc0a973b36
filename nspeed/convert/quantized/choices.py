"""The widths and group sizes that a checkpoint's settings name. A layer's shapes tell which of them it has.

Each tool has its own rules for matching patterns with layers, and the shapes make all of those unnecessary.
"""

from dataclasses import dataclass

from nspeed.convert.config import Config
from nspeed.formats.tiles import ceil_div
from nspeed.spelling import listed

_UNQUANTIZED_BITS = 16


@dataclass(frozen=True)
class Choices:
    bits: tuple[int, ...]
    groups: tuple[int, ...]

    def group(self, inputs: int, count: int) -> int | None:
        """The size that cuts the inputs into `count` groups."""
        return next((size for size in (inputs, *self.groups) if ceil_div(inputs, size) == count), None)


def exceptions(settings: Config) -> list[Config]:
    """The settings of single layers that are quantized: GPTQModel's `dynamic` and AutoRound's `extra_config`."""
    sections = (settings.section(key) for key in ("dynamic", "extra_config"))
    layers = (section.section(name) for section in sections for name, value in section.values.items() if value)
    return [layer for layer in layers if layer.count("bits", 1) < _UNQUANTIZED_BITS]


def read_choices(settings: Config, known_bits: tuple[int, ...]) -> Choices:
    bits, groups = [], []
    for one in (settings, *exceptions(settings)):
        if one is settings or one.has("bits"):
            bits.append(one.count("bits"))
            if bits[-1] not in known_bits:
                one.refuse("bits", f"nspeed reads this format at {listed(map(str, known_bits))} bits")
        if one.has("group_size") and one.values["group_size"] != -1:
            groups.append(one.count("group_size"))
    return Choices(tuple(dict.fromkeys(bits)), tuple(dict.fromkeys(groups)))


def one_of(settings: Config, key: str, known: tuple[str, ...]) -> str:
    """A setting in lower case, of which the first known value is the default."""
    value = settings.text(key, known[0]).lower()
    if value not in known:
        settings.refuse(key, f"nspeed reads only {listed(known)}")
    return value


def refuse_any(settings: Config, keys: tuple[str, ...], reason: str) -> None:
    for key in keys:
        if settings.values.get(key):
            settings.refuse(key, reason)
