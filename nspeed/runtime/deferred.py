"""Keeps a long list of prompts from holding the pixels of all its images, which take megabytes each, until it ends."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nspeed.errors import InputError
from nspeed.formats.source import Floats
from nspeed.media.kinds import Prepared, RunTower


def can_be_read_again(items: Sequence[Any]) -> bool:
    """A pipe or an open file cannot, and a URL should not."""
    return all(
        os.path.isfile(item) if isinstance(item, str | os.PathLike) else not hasattr(item, "read")  # noqa: PTH113 (Path's check fails on an over-long name)
        for item in items
    )


def deferred(prepare: Callable[[], list[Prepared]]) -> list[Prepared]:
    """What `prepare` gives, less the features. A tower costs far more than making those again for it."""
    ready: dict[int, Prepared] = {}

    def rows(index: int, key: bytes, run: RunTower) -> Floats:
        if index not in ready:
            ready.update(enumerate(prepare()))
        one = ready.pop(index, None)
        if one is None or one.key != key:
            raise InputError("An image or a sound changed while its prompt was waiting. Leave it alone until the end.")
        return one.rows(run)

    return [replace(one, compute=functools.partial(rows, index, one.key)) for index, one in enumerate(prepare())]
