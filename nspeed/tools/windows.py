"""Cuts a text into the windows that perplexity is measured on, as llama-perplexity does."""

from collections.abc import Iterator
from dataclasses import dataclass

from nspeed.datasets import Corpus
from nspeed.runtime.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenizedText:
    """A data set in one model's tokens. `bos` is the token that its tokenizer puts first, if it puts one."""

    ids: list[int]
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
    ids = corpus.tokens(tokenizer.encode, None if chunks is None else chunks * size)
    adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] != tokenizer.encode("a", False)[:1]
    return TokenizedText(ids, tokenizer.bos_token_id if adds_bos else None, chunks)
