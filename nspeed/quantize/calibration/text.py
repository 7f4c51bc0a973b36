"""Which text to calibrate on, and how it is cut into windows of tokens."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nspeed.errors import InputError, OptionError
from nspeed.runtime.base_engine import MAX_STEP_TOKENS
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.validation import flag, whole_number

USUAL_LENGTH = 512
# A shuffle draws from this many times the text that it needs, so a huge data set is not read to its end.
_POOL = 32
_FEW_TOKENS = 2048

_log = logging.getLogger("nspeed")


@dataclass(frozen=True)
class CalibrationText:
    """With no `calib`, the model writes its own text. With no length, it is 512 or all that the context holds."""

    calib: str | None = None
    calib_iters: int = 32
    calib_len: int | None = None
    calib_seed: int = 0
    calib_shuffle: bool = True
    calib_field: str | None = None
    calib_config: str | None = None
    calib_split: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.calib, os.PathLike):
            object.__setattr__(self, "calib", os.fspath(self.calib))
        for name in ("calib", "calib_field", "calib_config", "calib_split", "encoding"):
            if (value := getattr(self, name)) is not None and (not isinstance(value, str) or not value):
                raise OptionError(f"{name} cannot be {value!r:.60}. Give a name.")
        object.__setattr__(self, "calib_iters", whole_number("calib_iters", self.calib_iters, 1))
        object.__setattr__(self, "calib_seed", whole_number("calib_seed", self.calib_seed, 0, 2**31))
        if self.calib_len is not None:
            object.__setattr__(self, "calib_len", whole_number("calib_len", self.calib_len, 8, MAX_STEP_TOKENS))
        object.__setattr__(self, "calib_shuffle", flag("calib_shuffle", self.calib_shuffle))
        part = self.calib_field or self.calib_config or self.calib_split
        if self.calib is None and (part or self.encoding or not self.calib_shuffle):
            raise OptionError("A field, config, split, encoding or order applies to a data set. Name one with calib.")
        if self.encoding is not None:
            from nspeed.datasets.text import check_encoding

            check_encoding(self.encoding)

    def check_exists(self) -> None:
        """A mistyped file should not wait for a model's download. It is not opened, since it may be a pipe."""
        if self.calib is None:
            return
        from nspeed.datasets.hub import is_hub_name

        if not is_hub_name(self.calib):
            try:
                Path(self.calib).stat()
            except (OSError, ValueError):
                raise InputError(f"{self.calib} does not exist. Name a text file or a hub data set.") from None

    def length(self, context_length: int) -> int:
        if self.calib_len is not None and self.calib_len > context_length:
            raise OptionError(f"calib_len {self.calib_len} is more than this model's context of {context_length}.")
        return self.calib_len or min(USUAL_LENGTH, context_length)


def framing(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the model expects before a text, and after it."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", False)
    start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), len(framed))
    return framed[:start], framed[start + len(bare) :]


def read_windows(text: CalibrationText, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    from nspeed.datasets import Corpus, Dataset

    assert text.calib is not None
    before, after = framing(tokenizer)
    size = max(1, length - len(before) - len(after))
    dataset = Dataset(
        text.calib, field=text.calib_field, config=text.calib_config, split=text.calib_split, encoding=text.encoding
    )
    with Corpus(dataset, ("train", "validation")) as corpus:
        wanted = size * text.calib_iters
        ids = corpus.tokens(lambda part: tokenizer.encode(part, False), wanted * (_POOL if text.calib_shuffle else 1))
    if not ids:
        raise InputError(f"{text.calib} is empty: it holds no tokens. Name a data set that has some.")
    if len(ids) < wanted:
        advice = " Expect little gain from so few." if len(ids) < _FEW_TOKENS else ""
        _log.warning("%s has only %d of the %d tokens that were asked for.%s", text.calib, len(ids), wanted, advice)
    starts = np.arange(0, len(ids) if len(ids) < wanted else len(ids) - size + 1, size)
    if text.calib_shuffle:
        starts = np.random.default_rng(text.calib_seed).permutation(starts)
    return [[*before, *ids[start : start + size], *after] for start in starts[: text.calib_iters]]
