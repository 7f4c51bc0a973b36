"""The calibration text, as windows of tokens: a data set's, or a mix from the package's own corpus."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, count, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nspeed.errors import InputError
from nspeed.quantize.calibration.chat_rows import chat_encoder
from nspeed.quantize.calibration.corpus import CHATS, Document, documents, held_out_documents
from nspeed.quantize.calibration.corpus.chats import templated, transcript
from nspeed.quantize.options import USUAL_WINDOWS, QuantizeOptions
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nspeed.datasets import Corpus

# The share of the tokens that each kind of document in the corpus gets.
SHARES = {"encyclopedia": 0.25, "prose": 0.17, CHATS: 0.20, "code": 0.15, "technical": 0.10, "languages": 0.13}
# A script that is spelled in bytes takes several times the tokens, so documents are cut to this many.
_LONGEST_DOCUMENT = 512
# Languages take turns of this many tokens, so that a short run meets a dozen of them.
_TURNS = {"languages": 128}
# A document is left out if the tokenizer has no tokens for more than this share of its letters.
_MOST_UNKNOWN = 0.1
_HELD_OUT_LENGTH = 256
# A shuffle draws from this many times the text that it needs, so a huge data set is not read to its end.
_POOL = 32
_CHATS_PER_WINDOW = 4  # About as many as fit, if each is a question and a short answer.
_FEW_TOKENS = 2048

_log = logging.getLogger("nspeed")


def calibration_windows(options: QuantizeOptions, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """Windows of at most `length` tokens. From the corpus, each prefix keeps to `SHARES` within a document or so."""
    if options.calib is not None:
        return read_windows(options, tokenizer, length)
    windows = list(islice(_mixed_windows(_Encoder(tokenizer, length), options.calib_seed), options.window_count))
    if not windows:
        raise InputError("This model's tokenizer cannot spell the built-in text. Name a text that it can with calib.")
    if len(windows) < options.window_count != USUAL_WINDOWS[options.method]:
        message = "The built-in text fills only %d of the %d windows that were asked for. For more, use --calib FILE."
        _log.warning(message, len(windows), options.window_count)
    return windows


def held_out_windows(tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """Text to measure the loss on: 256 tokens each of prose, code, a chat and another language."""
    encoder = _Encoder(tokenizer, min(length, _HELD_OUT_LENGTH))
    windows = []
    for document in held_out_documents():
        ids = encoder.framed(document)[: _HELD_OUT_LENGTH - len(encoder.after)]
        while len(ids) > len(encoder.before):
            windows.append([*ids[: encoder.room], *encoder.after])
            ids = [*encoder.before, *ids[encoder.room :]]
    return windows


def check_exists(calib: str) -> None:
    """A mistyped file should not wait for a model's download. It is not opened, since it may be a pipe."""
    from nspeed.datasets.hub import is_hub_name

    if not is_hub_name(calib):
        try:
            Path(calib).stat()
        except (OSError, ValueError):
            raise InputError(f"{calib} does not exist. Name a text file or a hub data set.") from None


def framing(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the model expects before a text, and after it."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", False)
    start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), len(framed))
    return framed[:start], framed[start + len(bare) :]


def read_windows(options: QuantizeOptions, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    from nspeed.datasets import Corpus, Dataset

    assert options.calib is not None
    before, after = framing(tokenizer)
    size = max(1, length - len(before) - len(after))
    part = {"field": options.calib_field, "config": options.calib_config, "split": options.calib_split}
    dataset = Dataset(options.calib, encoding=options.encoding, **part)
    with Corpus(dataset, ("train", "validation")) as corpus:
        wanted, pool = size * options.window_count, _POOL if options.calib_shuffle else 1
        if corpus.holds_chats():
            return _chat_windows(corpus, options, tokenizer, length)
        ids = corpus.tokens(lambda text: tokenizer.encode(text, False), wanted * pool)
    if not ids:
        raise InputError(f"{options.calib} is empty: it holds no tokens. Name a data set that has some.")
    if len(ids) < wanted:
        _warn_of_few(options.calib, len(ids), wanted)
    starts = np.arange(0, len(ids) if len(ids) < wanted else len(ids) - size + 1, size)
    if options.calib_shuffle:
        starts = np.random.default_rng(options.calib_seed).permutation(starts)
    return [[*before, *ids[start : start + size], *after] for start in starts[: options.window_count]]


def _warn_of_few(name: str, found: int, wanted: int) -> None:
    advice = " Expect little gain from so few." if found < _FEW_TOKENS else ""
    _log.warning("%s has only %d of the %d tokens that were asked for.%s", name, found, wanted, advice)


def _chat_windows(corpus: "Corpus", options: QuantizeOptions, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """A model meets a chat at the start of its context, so a chat that does not fit a window's rest starts the next.

    One that is longer than a window goes on in further ones.
    """
    chats, wanted = corpus.chats(), length * options.window_count
    if options.calib_shuffle:
        pool = list(islice(chats, _POOL * _CHATS_PER_WINDOW * options.window_count))
        order = np.random.default_rng(options.calib_seed).permutation(len(pool))
        chats = chain((pool[index] for index in order), chats)
    before, windows = framing(tokenizer)[0], list[list[int]]()
    for ids in map(chat_encoder(tokenizer), chats):
        if windows and len(windows[-1]) + len(ids) <= length:
            windows[-1] += ids
            continue
        if len(windows) >= options.window_count:
            break
        step = max(1, length - len(before))
        windows += [ids[:length], *([*before, *ids[at : at + step]] for at in range(length, len(ids), step))]
    if len(windows) < options.window_count:
        _warn_of_few(corpus.name, sum(map(len, windows)), wanted)
    return windows[: options.window_count]


class _Encoder:
    """Turns the corpus's documents into tokens for windows of one length."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer = tokenizer
        self.before, self.after = framing(tokenizer)
        self.room = max(len(self.before) + 1, length - len(self.after))  # For all that comes before `after`.
        # In a short window, a template's preamble would be all that is seen of each chat.
        shortest = templated(tokenizer, {"messages": [{"role": "user", "content": "Hello"}]})
        self.uses_template = shortest is not None and len(shortest) <= length // 2

    def framed(self, document: Document) -> list[int]:
        """A document as it starts a window. A chat gets the model's template, which brings its own framing."""
        if not (ids := self.plain(document)):
            return []
        chat = templated(self._tokenizer, document) if self.uses_template and not isinstance(document, str) else None
        return chat or [*self.before, *ids]

    def plain(self, document: Document) -> list[int]:
        """The tokens of a document and a blank line, or none if the tokenizer lacks its script."""
        text = document if isinstance(document, str) else transcript(document)
        try:
            ids = self._with_blank_line(text)
        except InputError:
            return []
        kept, letters = (sum(map(str.isalpha, one)) for one in (self._tokenizer.decode(ids, True), text))
        if kept < (1 - _MOST_UNKNOWN) * letters:
            return []
        return ids if len(ids) <= _LONGEST_DOCUMENT else ids[:_LONGEST_DOCUMENT] + self.blank_line

    @cached_property
    def blank_line(self) -> list[int]:
        return self._with_blank_line("a")[len(self._tokenizer.encode("a", False)) :]

    def _with_blank_line(self, text: str) -> list[int]:
        """Many tokenizers spell a blank line otherwise at the very end of a text, so a letter follows it here."""
        return self._tokenizer.encode(f"{text}\n\nA", False)[:-1]


class _Queue:
    """One kind's documents, shuffled, and encoded only when due. Cut-off ends wait until each has had a turn."""

    def __init__(self, kind: str, encode: Callable[[Document], list[int]], seed: int) -> None:
        found = documents(kind)
        order = np.random.default_rng([seed, *kind.encode()]).permutation(len(found))
        self._fresh = filter(None, (encode(found[index]) for index in order))
        self._rests: deque[list[int]] = deque()
        self._next: list[int] = []
        self.used = 0

    def peek(self) -> list[int]:
        """The next document, which is empty if none is left."""
        self._next = self._next or next(self._fresh, []) or (self._rests.popleft() if self._rests else [])
        return self._next

    def take(self, most: int) -> list[int]:
        ids, self._next = self.peek(), []
        if len(ids) > most:
            self._rests.append(ids[most:])
        self.used += min(len(ids), most)
        return ids[:most]


def _mixed_windows(encoder: _Encoder, seed: int) -> Iterator[list[int]]:
    """Packs the whole corpus. The kind that is furthest behind its share goes next, for as long as it lasts."""
    room, plain = encoder.room, {kind: _Queue(kind, encoder.plain, seed) for kind in SHARES if SHARES[kind]}
    chats = None
    if encoder.uses_template and CHATS in plain:
        del plain[CHATS]
        chats = _Queue(CHATS, lambda chat: encoder.framed(chat)[:room], seed)

    def left() -> list[str]:
        return [kind for kind in plain if plain[kind].peek()]

    for number in count(1):
        # A model meets a chat only at the start of its context, so the window's chats are settled first.
        window: list[int] = []
        due = SHARES[CHATS] / sum(SHARES.values()) * number * room
        while chats and 0 < (size := len(chats.peek())) <= room - len(window):
            if chats.used + size / 2 > due and left():
                break
            window += chats.take(size)
        if not window and not left():
            return
        window = window or [*encoder.before]
        while len(window) < room and (kinds := left()):
            kind = min(kinds, key=lambda one: plain[one].used / SHARES[one])
            size = len(plain[kind].peek())
            piece = plain[kind].take(min(room - len(window), _TURNS.get(kind, size)))
            window += piece if len(piece) == size else piece + encoder.blank_line
        yield [*window[:room], *encoder.after]
