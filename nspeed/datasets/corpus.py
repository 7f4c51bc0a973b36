"""A data set as one long text, which is read and tokenized only as far as it is needed."""

import os
from collections.abc import Callable, Generator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Self

from nspeed.datasets.files import ROW_SEPARATOR, file_text
from nspeed.datasets.hub import is_hub_name, split_files
from nspeed.errors import InputError, OptionError

_CHARACTERS_PER_TOKEN = 5  # A first guess, a little above what English takes.
_MARGIN = 4096  # Characters. Far more than a word, which is how far a cut can change the tokens before it.


@dataclass(frozen=True)
class Dataset:
    """A file, or a hub data set with its `config` and `split`. `field` names the text in JSON or Parquet rows."""

    name: str | os.PathLike[str]
    _: KW_ONLY
    field: str | None = None
    config: str | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | os.PathLike) or self.name == "":
            raise OptionError(f"The data set must be a file or a hub name, not {self.name!r}.")


class Corpus:
    """Keeps the text that it has read, so that several tokenizers get the same text even from a pipe.

    `usual_splits` are tried in order for a hub data set that has several and names none.
    """

    def __init__(self, dataset: Dataset, usual_splits: tuple[str, ...]) -> None:
        self.name = os.fspath(dataset.name)
        self._pieces = _pieces(dataset, usual_splits)
        self._text = ""

    def text(self, length: int | None = None) -> str:
        """The first `length` characters, or all."""
        pieces, held = [self._text], len(self._text)
        while (length is None or held < length) and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            held += len(piece)
        self._text = "".join(pieces)
        if (length is None or held < length) and not self._text.strip():
            raise InputError(f"{self.name} is empty: it holds no text. Name a data set that has some.")
        return self._text[:length]

    def tokens(self, encode: Callable[[str], list[int]], count: int | None = None) -> list[int]:
        """The first `count` ids of the whole text, or as many as there are."""
        if count is None:
            return encode(self.text())
        # The ids near a cut may not be the whole text's, so they count only once a later cut gives them again.
        length, earlier = count * _CHARACTERS_PER_TOKEN + _MARGIN, None
        while True:
            text = self.text(length)
            ids = encode(text)[:count]
            if len(text) < length or (len(ids) == count and ids == earlier):
                return ids
            length += _MARGIN if len(ids) == count and earlier is None else length
            earlier = ids if len(ids) == count else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pieces.close()


def _pieces(dataset: Dataset, usual_splits: tuple[str, ...]) -> Generator[str, None, None]:
    if is_hub_name(dataset.name):
        name = os.fspath(dataset.name)
        for index, path in enumerate(split_files(name, dataset.config, dataset.split, usual_splits)):
            yield ROW_SEPARATOR if index else ""
            yield from file_text(path, dataset.field, name)
    elif dataset.config is not None or dataset.split is not None:
        raise OptionError(f"A config or a split applies only to a hub data set, and {dataset.name} is a path.")
    else:
        yield from file_text(Path(dataset.name), dataset.field, os.fspath(dataset.name))
