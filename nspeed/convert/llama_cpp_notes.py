"""Notes on how a file would fare in llama.cpp, which are of no use to one who only names a model to run it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_are_wanted = ContextVar("llama_cpp_notes", default=True)

log = logging.getLogger("nspeed")


def note(message: str) -> None:
    if _are_wanted.get():
        log.info(message)


@contextmanager
def without_notes() -> Iterator[None]:
    previous = _are_wanted.set(False)
    try:
        yield
    finally:
        _are_wanted.reset(previous)
