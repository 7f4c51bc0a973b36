"""Turns whatever the libraries for tokenizers and grammars raise into our errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from nspeed.errors import Error


@contextmanager
def failing_as(kind: type[Error], what: str, way_out: str = "") -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except BaseException as error:
        # They raise plain Exception, and for a Rust panic a BaseException that cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{what}: {str(error)[:200]!r}. {way_out}".rstrip()) from None
