"""Compares a quantized model's predictions with the unquantized model's, a layer and a block of logits at a time."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from nspeed import ir
from nspeed.formats.source import Floats
from nspeed.formats.weights.codes import PANEL_ROWS, panel_layout
from nspeed.formats.weights.stored import HeldWeight, Loadable
from nspeed.formats.weights.weight_format import Tiled
from nspeed.ir.ops import Sharding
from nspeed.quantize.calibration.floats import FloatWeight
from nspeed.quantize.calibration.graph import LayerwiseRunner

_HEAD_ROWS = 128 * PANEL_ROWS


def compare(exact: LayerwiseRunner, rounded: LayerwiseRunner) -> tuple[float, float, int]:
    """The mean KL divergence, the top-1 agreement, and the number of tokens.

    As in perplexity, the last token of a window is only predicted.
    """
    blocks = [_summary(*pair) for pair in zip(_logit_blocks(exact), _logit_blocks(rounded), strict=True)]
    peaks, best, totals, gaps = np.stack(blocks, axis=2)  # Each is [model, block, token].
    peak = peaks.max(axis=1, keepdims=True)
    factors = np.exp(peaks - peak)
    total = (factors * totals).sum(axis=1)
    log_total = peak[:, 0] + np.log(total)
    divergences = (factors[0] * gaps[0]).sum(axis=0) / total[0] - log_total[0] + log_total[1]
    block = peaks.argmax(axis=1, keepdims=True)
    agrees = np.equal(*block)[0] & np.equal(*np.take_along_axis(best, block, axis=1))[0]
    lasts = [end - 1 for end in accumulate(map(len, exact.windows))]
    divergences, agrees = np.delete(divergences, lasts), np.delete(agrees, lasts)
    # Rounding can leave the divergence of two nearly equal models a hair below 0.
    return max(float(divergences.mean()), 0.0), float(agrees.mean()), len(agrees)


def _summary(exact: Floats, rounded: Floats) -> NDArray[np.float64]:
    """[4, model, token]: the largest logit, its place, and the sums of the exponentials and of those times the gaps."""
    gaps, rows = exact - rounded, []
    for logits in (exact, rounded):
        peak = logits.max(axis=1)
        exponentials = np.exp(logits - peak[:, None])
        sums = (terms.sum(axis=1, dtype=np.float64) for terms in (exponentials, exponentials * gaps))
        rows.append([peak, logits.argmax(axis=1), *sums])
    return np.array(rows, np.float64).swapaxes(0, 1)


def _logit_blocks(runner: LayerwiseRunner) -> Iterator[Floats]:
    """The logits of all tokens, for a run of the vocabulary at a time."""
    graph = runner.graph
    needed = sorted(graph.last_reads)
    head = max(index for index in needed if any(use.is_linear for _, use in graph.nodes[index].weight_uses))
    runner.advance(head)
    node = graph.nodes[head]
    if node.op != "linear" or not _are_columnwise([graph.nodes[index] for index in needed if index > head]):
        yield runner.compute([graph.logits], has_head=True)[graph.logits]
        return
    for start in range(0, graph.widths[head], _HEAD_ROWS):
        stop = min(start + _HEAD_ROWS, graph.widths[head])
        part = copy.copy(runner)
        part.weights = {name: _rows(runner.weights[name], start, stop) for name in node.weights.values()}
        part.graph = replace(graph, widths=(*graph.widths[:head], *[stop - start] * (len(graph.widths) - head)))
        yield part.compute([graph.logits], has_head=True)[graph.logits]


def _are_columnwise(nodes: Sequence[ir.Node]) -> bool:
    return all(
        node.definition.sharding is Sharding.ELEMENTWISE and len(node.inputs) == 1 and not node.weights
        for node in nodes
    )


def _rows(weight: Loadable, start: int, stop: int) -> HeldWeight:
    if isinstance(weight, FloatWeight):
        return weight.part(start, stop)
    assert isinstance(weight, HeldWeight)
    assert isinstance(weight.format, Tiled)
    size = panel_layout(weight.format, weight.shape[1]).nbytes
    panels = slice(start // PANEL_ROWS * size, -(-stop // PANEL_ROWS) * size)
    shape = (stop - start, weight.shape[1])
    return replace(weight, shape=shape, data=lambda: weight.data()[panels], read=lambda: weight.read()[start:stop])
