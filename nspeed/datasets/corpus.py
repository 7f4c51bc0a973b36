"""A data set as one long text or as chats, which is read and tokenized only as far as it is needed."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Self, TypeAlias

from nspeed.datasets.chats import Chat
from nspeed.datasets.files import ROW_SEPARATOR, file_text
from nspeed.datasets.hub import is_hub_name, split_files
from nspeed.datasets.text import check_encoding
from nspeed.errors import InputError, OptionError

Encode: TypeAlias = Callable[[str], list[int]]

# These are counts of characters.
PART = 32768
_MARGIN = 256  # Far more than a token. At the edge of a word, text further off than this does not change the ids.
_SEARCHED = 2048  # How far from the end of a part a place to cut is looked for.

_WORD_EDGE = re.compile(r"\b")
_TRIES = 16


def encoded_parts(pieces: Iterable[str], encode: Encode) -> Iterator[list[int]]:
    """Lists that join to the ids of the whole text. `encode` must add no special token at the end."""
    # Each part begins with the end of the last, whose ids are skipped: a text's start is encoded differently.
    held: list[str] = []
    length, skipped, enough = 0, 0, PART
    for piece in pieces:
        held.append(piece)
        length += len(piece)
        if length < enough:
            continue
        text = "".join(held)
        if seam := _seam(text, encode):
            cut, overlap = seam
            yield encode(text[:cut])[skipped:]
            text, skipped = text[cut - _MARGIN :], overlap
        held, length, enough = [text], len(text), max(PART, 2 * len(text))
    yield encode("".join(held))[skipped:]


def _seam(text: str, encode: Encode) -> tuple[int, int] | None:
    """A place near the end where what follows changes no earlier id, and the number of ids in the margin before it."""
    for edge in islice(_WORD_EDGE.finditer(text, len(text) - _SEARCHED), _TRIES):
        cut = edge.start()
        if cut + _MARGIN > len(text):
            break
        before = encode(text[cut - _MARGIN : cut])
        if encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
            return cut, len(before)
    return None


@dataclass(frozen=True)
class Dataset:
    """A file, or a hub data set with its `config` and `split`. `field` names the text in a row."""

    name: str | os.PathLike[str]
    _: KW_ONLY
    field: str | None = None
    config: str | None = None
    split: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | os.PathLike) or self.name == "":
            raise OptionError(f"The data set must be a file or a hub name, not {self.name!r}.")
        check_encoding(self.encoding)


class Corpus:
    """Keeps the text that it has read, so that several tokenizers get the same text even from a pipe.

    `usual_splits` are tried in order for a hub data set that has several and names none.
    """

    def __init__(self, dataset: Dataset, usual_splits: tuple[str, ...]) -> None:
        self.name = os.fspath(dataset.name)
        self._unread = _pieces(dataset, usual_splits)
        self._read: list[str] = []
        self._chats: list[Chat] = []

    def holds_chats(self) -> bool:
        """Whether to ask for `chats` rather than for text. An empty data set is an error."""
        if not (self._read or self._chats or self._read_on()):
            raise self._empty()
        return bool(self._chats)

    def chats(self) -> Iterator[Chat]:
        position = 0
        while position < len(self._chats) or self._read_on():
            yield self._chats[position]
            position += 1

    def text(self, length: int | None = None) -> str:
        """The first `length` characters, or all."""
        pieces, held = [], 0
        for piece in self._from_start():
            pieces.append(piece)
            held += len(piece)
            if length is not None and held >= length:
                break
        return "".join(pieces)[:length]

    def token_ids(self, encode: Encode) -> Iterator[int]:
        """The ids of the whole text, which is read and tokenized as they are asked for."""
        return chain.from_iterable(encoded_parts(self._from_start(), encode))

    def tokens(self, encode: Encode, count: int | None = None) -> list[int]:
        """The first `count` ids of the whole text, or as many as there are."""
        return list(islice(self.token_ids(encode), count))

    def _from_start(self) -> Iterator[str]:
        position = 0
        while not self.holds_chats() and (position < len(self._read) or self._read_on()):
            yield self._read[position]
            position += 1
        if not any(map(str.strip, self._read)):
            raise self._empty()

    def _empty(self) -> InputError:
        return InputError(f"{self.name} is empty: it holds no text. Name a data set that has some.")

    def _read_on(self) -> bool:
        piece = next((one for one in self._unread if one and not (self._chats and one == ROW_SEPARATOR)), "")
        if piece and (self._read if isinstance(piece, Chat) else self._chats):
            raise InputError(f"{self.name} has both chats and rows of text. Keep one kind.")
        if isinstance(piece, Chat):
            self._chats.append(piece)
            return True
        self._read += [piece[start : start + PART] for start in range(0, len(piece), PART)]  # A row may be a book.
        return bool(piece)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._unread.close()


def _pieces(dataset: Dataset, usual_splits: tuple[str, ...]) -> Generator[str | Chat, None, None]:
    if is_hub_name(dataset.name):
        name = os.fspath(dataset.name)
        for index, path in enumerate(split_files(name, dataset.config, dataset.split, usual_splits)):
            yield ROW_SEPARATOR if index else ""
            yield from file_text(path, dataset.field, dataset.encoding, name)
    elif dataset.config is not None or dataset.split is not None:
        raise OptionError(f"A config or a split applies only to a hub data set, and {dataset.name} is a path.")
    else:
        yield from file_text(Path(dataset.name), dataset.field, dataset.encoding, os.fspath(dataset.name))
