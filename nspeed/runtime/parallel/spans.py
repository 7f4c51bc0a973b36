"""How columns and heads are dealt out to ranks."""

from itertools import pairwise
from typing import TypeAlias

from nspeed.formats.tiles import PANEL_ROWS, ceil_div

# One run for each rank. Neighbours' runs either touch or, where there are more ranks than parts, are the same.
Spans: TypeAlias = tuple[range, ...]


def dealt(count: int, ranks: int) -> Spans:
    """As evenly as can be. Rank 0 also picks the tokens, so it never gets more than another."""
    borders = [count * rank // ranks for rank in range(ranks + 1)]
    return tuple(range(start, max(stop, start + 1)) for start, stop in pairwise(borders))


def scaled(spans: Spans, factor: int) -> Spans:
    return tuple(range(span.start * factor, span.stop * factor) for span in spans)


def shifted(spans: Spans, offset: int) -> Spans:
    return tuple(range(span.start + offset, span.stop + offset) for span in spans)


def in_units(spans: Spans, unit: int) -> Spans | None:
    """None if a border falls inside a unit."""
    units = tuple(range(span.start // unit, span.stop // unit) for span in spans)
    return units if scaled(units, unit) == spans else None


def by_panels(rows: int, ranks: int) -> Spans | None:
    """A matrix's rows in whole panels, or None if there are too few for all ranks."""
    panels = ceil_div(rows, PANEL_ROWS)
    if panels < ranks:
        return None
    return tuple(range(span.start, min(span.stop, rows)) for span in scaled(dealt(panels, ranks), PANEL_ROWS))


def by_heads(heads: int, kv_heads: int, ranks: int) -> tuple[Spans, Spans]:
    """Each rank's query heads and KV heads. With too few KV heads, several ranks keep one and divide its queries."""
    group, kv_spans = heads // kv_heads, dealt(kv_heads, ranks)
    if kv_heads >= ranks:
        return scaled(kv_spans, group), kv_spans
    queries = (shifted(dealt(group, kv_spans.count(range(kv, kv + 1))), kv * group) for kv in range(kv_heads))
    return tuple(span for spans in queries for span in spans), kv_spans


def given_widths(spans: Spans) -> list[int]:
    """What each rank gives to an all-gather: nothing, if it repeats the rank before it."""
    return [0 if span == before else len(span) for before, span in zip((None, *spans), spans, strict=False)]
