"""Cuts a text into the windows that perplexity is measured on, as llama-perplexity does."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from nspeed.datasets import Corpus
from nspeed.quantize.calibration.text import framing
from nspeed.runtime.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenizedText:
    """A data set in one model's tokens. `bos` is the token that its tokenizer puts first, if it puts one."""

    ids: "array[int]"  # A list would take nine times the memory.
    bos: int | None
    most_chunks: int | None

    def chunks(self, size: int) -> int:
        return min(len(self.ids) // size, self.most_chunks or len(self.ids))

    def windows(self, size: int) -> Iterator[list[int]]:
        for start in range(0, self.chunks(size) * size, size):
            # BOS replaces a token that is never scored, so that windows start where llama-perplexity's do.
            yield [self.ids[start] if self.bos is None else self.bos, *self.ids[start + 1 : start + size]]


def tokenize(corpus: Corpus, tokenizer: Tokenizer, size: int, chunks: int | None) -> TokenizedText:
    """Enough of the text for `chunks` windows of up to `size` tokens, or all of it."""
    before, after = framing(tokenizer)
    ids = chain(before, corpus.token_ids(lambda text: tokenizer.encode(text, False)), after)
    bos = tokenizer.bos_token_id if before[:1] == [tokenizer.bos_token_id] else None
    return TokenizedText(array("I", islice(ids, None if chunks is None else chunks * size)), bos, chunks)
