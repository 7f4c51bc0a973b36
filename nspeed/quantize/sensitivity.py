"""Measures how much a model's predictions suffer from errors in each matrix.

Probing each matrix by itself would take hundreds of passes. So one probe coarsens all matrices of a kind, such as every
V projection, and one all matrices of a block; a kind's loss is then shared out in the ratio of its blocks'.
"""

import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nspeed.formats.source import Progress
from nspeed.formats.weights import Loadable
from nspeed.quantize.calibration.route import Route
from nspeed.quantize.calibration.sites import Site
from nspeed.quantize.calibration.statistics import variety
from nspeed.quantize.calibration.walk import Walk

# A bit more cuts a matrix's loss to a quarter, so a measurement that is off by a third costs little.
_WINDOWS, _WINDOW_TOKENS = 2, 128
_MOST_BLOCKS = 40  # Each probe runs the rest of the model, so their cost would grow with the square of the depth.
_CLOSING_TOKENS = 2
_FEWEST_TOKENS = 8
_LEAST_LOSS = 1e-12


@dataclass(frozen=True)
class Sensitivity:
    """The KL divergence that coarse codes cause. Error feedback lowers only the first part."""

    multiplied: float
    looked_up: float


def kind_of(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def probe_windows(windows: Sequence[Sequence[int]]) -> list[list[int]]:
    """The first few that are varied enough to show what each matrix does. There may be none."""
    keep = _WINDOW_TOKENS - _CLOSING_TOKENS  # Some models need the special tokens that close a text.
    shortened = ([*window[:keep], *window[keep:][-_CLOSING_TOKENS:]] for window in windows)
    return [one for one in shortened if len(set(one)) >= _FEWEST_TOKENS and variety([one]) > 1 / 3][:_WINDOWS]


def equal_sensitivity(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Sensitivity]:
    return {name: Sensitivity(0.0, math.prod(shape)) for name, shape in shapes.items()}


def measure_sensitivity(
    start: Walk, sites: Sequence[Site], coarse: Mapping[str, Loadable], progress: Progress
) -> dict[str, Sensitivity]:
    """`start` has not yet moved, and has fine weights."""
    from scipy.special import log_softmax

    route, fine = start.route, start.weights
    blocks = _blocks(route, sites)
    multiplied = [_used(route, block, coarse, looked_up=False) for block in blocks]
    kinds: dict[str, dict[str, int]] = defaultdict(dict)
    for number, names in enumerate(multiplied):
        for name in names:
            kinds[kind_of(name)][name] = number
    reference = log_softmax(start.fork(fine).logits(), axis=1)
    likely = np.exp(reference)
    done, total = 0, sum(len(route.nodes) - block.start for block in blocks) + len(kinds) * len(route.nodes)

    def loss(walk: Walk, names: Collection[str], stop: int) -> float:
        nonlocal done
        done += len(route.nodes) - walk.position
        probe = walk.fork(ChainMap({name: coarse[name] for name in names}, fine))  # type: ignore[arg-type]  # Only read.
        probe.advance(stop)
        gaps = reference - log_softmax(probe.fork(fine).logits(), axis=1)
        progress(done, total)
        return max(float(np.einsum("ij,ij->i", likely, gaps).mean()), _LEAST_LOSS)

    walk, of_blocks = start.fork(fine), []
    of_tables: dict[str, float] = {}
    for block, names in zip(blocks, multiplied, strict=True):
        walk.advance(block.start)
        of_blocks.append(loss(walk, names, block.stop) if names else 0.0)
        of_tables |= {name: loss(walk, [name], block.stop) for name in _used(route, block, coarse, looked_up=True)}
    shares: dict[str, float] = {}
    for members in kinds.values():
        first = min(members.values())
        is_block = list(members) == multiplied[first]
        of_kind = of_blocks[first] if is_block else loss(start, members, len(route.nodes))
        of_all = sum(of_blocks[number] for number in members.values())
        shares |= {name: of_kind * of_blocks[number] / of_all for name, number in members.items()}
    return {name: Sensitivity(shares.get(name, 0.0), of_tables.get(name, 0.0)) for name in coarse}


def _blocks(route: Route, sites: Sequence[Site]) -> list[range]:
    """A block begins where matrices read a norm: an attention or an MLP, or several of them in a deep model."""
    starts = [site.at for site in sites if route.nodes[route.nodes[site.at].inputs[0]].op == "norm"]
    starts = starts[:: 1 + len(starts) // (_MOST_BLOCKS + 1)]
    return [range(*ends) for ends in pairwise(sorted({0, *starts, sites[-1].at, len(route.nodes)}))]


def _used(route: Route, block: range, names: Collection[str], *, looked_up: bool) -> list[str]:
    nodes = (route.nodes[index] for index in block if (route.nodes[index].op == "embed") == looked_up)
    return list(dict.fromkeys(name for node in nodes for name in node.weights.values() if name in names))
