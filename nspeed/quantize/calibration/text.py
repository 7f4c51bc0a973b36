"""Reads calibration text from a data set, and cuts it into windows of tokens."""

import logging
from pathlib import Path

import numpy as np

from nspeed.errors import InputError
from nspeed.quantize.options import QuantizeOptions
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

# A shuffle draws from this many times the text that it needs, so a huge data set is not read to its end.
_POOL = 32
_FEW_TOKENS = 2048

_log = logging.getLogger("nspeed")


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
        wanted, pool = size * options.calib_iters, _POOL if options.calib_shuffle else 1
        ids = corpus.tokens(lambda text: tokenizer.encode(text, False), wanted * pool)
    if not ids:
        raise InputError(f"{options.calib} is empty: it holds no tokens. Name a data set that has some.")
    if len(ids) < wanted:
        advice = " Expect little gain from so few." if len(ids) < _FEW_TOKENS else ""
        _log.warning("%s has only %d of the %d tokens that were asked for.%s", options.calib, len(ids), wanted, advice)
    starts = np.arange(0, len(ids) if len(ids) < wanted else len(ids) - size + 1, size)
    if options.calib_shuffle:
        starts = np.random.default_rng(options.calib_seed).permutation(starts)
    return [[*before, *ids[start : start + size], *after] for start in starts[: options.calib_iters]]
