"""Learns the n-gram table of speculative decoding from the package's own calibration text.

The table ships in the file. So it sees neither a user's text nor the weights, which may have been rounded for that.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.formats.draft_table import ANY_TOKEN, ROW_BYTES, DraftTable, draft_table_metadata
from nspeed.formats.source import Metadata
from nspeed.quantize.calibration.corpus import REPLIES, documents
from nspeed.quantize.calibration.corpus.chats import transcript
from nspeed.quantize.calibration.graph import reads_text
from nspeed.quantize.calibration.session import FloatModel
from nspeed.quantize.calibration.text import SHARES

# The kinds of document. What is guessed is mostly an assistant's reply, so those count twice.
_KINDS = (*SHARES, REPLIES, REPLIES)
_MOST_ROWS = 8192
_LEAST_ROWS = 256
_WEIGHTS_PER_BYTE = 2000  # So the table is at most a thousandth of a 4-bit file.
# What follows a context counts as much as what a shorter one says, once the context has come up this often.
_SMOOTHING = 4


def learned_metadata(model: FloatModel) -> Metadata:
    """Nothing for a model that is tiny, that writes no text, or whose tokenizer cannot be read."""
    weights = sum(math.prod(tensor.shape) for tensor in model.tensors.values())
    rows = min(_MOST_ROWS, weights // _WEIGHTS_PER_BYTE // ROW_BYTES)
    if rows < _LEAST_ROWS or not reads_text(model.graph):
        return {}
    try:
        return draft_table_metadata(learn_table(_texts(model), rows))
    except (ModelFileError, OptionError):
        return {}


def _texts(model: FloatModel) -> Iterator[list[int]]:
    known = model.calibration_graph.vocab_size  # A tokenizer may have added tokens that the embedding lacks.
    for document in (one for kind in _KINDS for one in documents(kind)):
        with suppress(InputError):
            ids = model.tokenizer.encode(document if isinstance(document, str) else transcript(document), False)
            yield [token for token in ids if token < known]


def learn_table(texts: Iterable[Sequence[int]], most_rows: int) -> DraftTable:
    """The likeliest follower of each token and pair of tokens, by interpolated counts. The most useful rows stay."""
    counts: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for ids in texts:
        for at in range(1, len(ids)):
            counts[ANY_TOKEN, ids[at - 1]][ids[at]] += 1
            if at > 1:
                counts[ids[at - 2], ids[at - 1]][ids[at]] += 1
    totals = {context: followers.total() + _SMOOTHING for context, followers in counts.items()}
    usual = {last: one.most_common(1)[0][0] for (before, last), one in counts.items() if before == ANY_TOKEN}
    rows = []
    for context, followers in counts.items():
        shorter = ANY_TOKEN, context[1]
        prior = 0.0 if context == shorter else _SMOOTHING / totals[shorter]
        chances = {
            token: (followers[token] + prior * counts[shorter][token]) / totals[context]
            for token in (*followers, usual[context[1]])
        }
        best = max(chances, key=chances.__getitem__)
        # What the row adds: its hits in the text, less those that the shorter context would have had.
        gain = followers[best] - prior / _SMOOTHING * counts[shorter][best] * followers.total()
        rows.append((gain * chances[best], context, (best, min(99, max(1, round(100 * chances[best]))))))
    return {context: guess for _, context, guess in sorted(rows, reverse=True)[:most_rows]}
