"""Shares a number of bytes among the matrices, so that the expected KL divergence is least."""

import functools
import heapq
import math
from collections.abc import Mapping, Sequence

import numpy as np

from nspeed.formats.source import matrix_shape
from nspeed.formats.weights import tiles
from nspeed.formats.weights.codes import decode
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.gptq import factor_hessian, round_gptq


def stored_bytes(form: Tiled, shape: tuple[int, ...]) -> int:
    return math.prod(tiles.tiled_shape(form, *matrix_shape(shape)))


@functools.cache
def _distortion(form: Tiled) -> float:
    """The squared error on normal values, which is what rotated weights are."""
    width = form.group or 256
    values = np.random.default_rng(0).standard_normal((256, width), np.float32)
    no_feedback = factor_hessian(np.eye(width, dtype=np.float32), width, 0.0, False)
    return float(np.square(values - decode(form, round_gptq(form, values, no_feedback))).mean())


def allocate_bits(
    nbytes: int, ladder: Sequence[Tiled], shapes: Mapping[str, tuple[int, ...]], losses: Mapping[str, float]
) -> dict[str, Tiled]:
    """Greedily takes the upgrade that saves the most per byte.

    `losses` are what equally coarse codes cost each matrix. `ladder` has the formats to choose from, the smallest
    first. All matrices must fit in that one.
    """
    sizes = {name: [stored_bytes(form, shape) for form in ladder] for name, shape in shapes.items()}
    savings = -np.diff([_distortion(form) for form in ladder])
    rungs = dict.fromkeys(shapes, 0)
    left = nbytes - sum(one[0] for one in sizes.values())

    def next_upgrade(name: str) -> list[tuple[float, int, str]]:
        if (rung := rungs[name]) == len(savings):
            return []
        extra = sizes[name][rung + 1] - sizes[name][rung]
        return [(-losses[name] * savings[rung] / extra, extra, name)]

    upgrades = sorted(one for name in rungs for one in next_upgrade(name))
    while upgrades:
        _, extra, name = heapq.heappop(upgrades)
        if extra <= left:
            left -= extra
            rungs[name] += 1
            for upgrade in next_upgrade(name):
                heapq.heappush(upgrades, upgrade)
    return {name: ladder[rung] for name, rung in rungs.items()}
