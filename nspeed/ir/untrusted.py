"""Reads JSON and names from a model file, which is untrusted input, within the limits of nspeed.limits."""

import json
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from nspeed import limits

UPGRADE = "Upgrade nspeed."

_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class UnknownError(ValueError):
    """A name that a later release may have added."""

    def __init__(self, kind: str, name: object) -> None:
        super().__init__(f"the {kind} {name!r:.80} is unknown, though a newer nspeed may read it")


def require_known(kind: str, names: Iterable[str], known: Container[str]) -> None:
    for name in names:
        if name not in known:
            raise UnknownError(kind, name)


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, and the limit is {limit:,}")


def checked_name(name: object) -> str:
    """Names end up in messages and listings, where a control character would act on the terminal."""
    if not isinstance(name, str) or len(name) > limits.MAX_NAME_BYTES or not name.isprintable():
        raise ValueError(f"{name!r:.80} is not valid as a name")
    return name


def parse(text: str) -> Any:
    """Check the size and depth of JSON text before any of it is built. Raises ValueError."""
    require_at_most(len(text), limits.MAX_JSON_LENGTH, "characters")
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    require_at_most(marks.size, limits.MAX_JSON_MARKS, "brackets, commas and quotes")
    # The parser recurses, and in a host that has raised Python's recursion limit it would overflow the stack.
    in_text = np.logical_xor.accumulate(marks == ord('"'))
    require_at_most(int(_DEPTH_CHANGES[marks[~in_text]].cumsum().max(initial=0)), limits.MAX_JSON_DEPTH, "levels")
    return json.loads(text)
