"""Shares a number of bytes among the matrices, so that the expected KL divergence is least."""

import functools
import heapq
import math
from collections.abc import Mapping, Sequence

import numpy as np

from nspeed.formats import tiles
from nspeed.formats.codes import decode
from nspeed.formats.source import matrix_shape
from nspeed.formats.weight_format import Tiled
from nspeed.quantize.gptq import plan_feedback, round_with_feedback
from nspeed.quantize.sensitivity import Sensitivity, kind_of

# The share of plain rounding's loss that error feedback leaves, until a matrix of that kind has shown its own.
_USUAL_GAIN = 0.5


def stored_bytes(form: Tiled, shape: tuple[int, ...]) -> int:
    return math.prod(tiles.tiled_shape(form, *matrix_shape(shape)))


@functools.cache
def _distortion(form: Tiled) -> float:
    """The squared error on normal values, which is what rotated weights are."""
    width = form.group or 256
    values = np.random.default_rng(0).standard_normal((256, width), np.float32)
    no_feedback = plan_feedback(np.eye(width, dtype=np.float32), width, 0.0, False)
    return float(np.square(values - decode(form, round_with_feedback(form, values, no_feedback))).mean())


class Budget:
    """What error feedback gains on a matrix is known only when its turn comes, so the rest is then planned anew."""

    def __init__(
        self,
        nbytes: int,
        ladder: Sequence[Tiled],
        shapes: Mapping[str, tuple[int, ...]],
        sensitivities: Mapping[str, Sensitivity],
    ) -> None:
        """`ladder` has the formats to choose from, the smallest first. All matrices must fit in that one."""
        self._nbytes, self._ladder, self._open = nbytes, ladder, dict(sensitivities)
        self._sizes = {name: [stored_bytes(form, shapes[name]) for form in ladder] for name in sensitivities}
        self._savings = -np.diff([_distortion(form) for form in ladder])
        self._gains: dict[str, float] = {}

    def settle(self, gains: Mapping[str, float]) -> dict[str, Tiled]:
        """Fix the formats of these matrices."""
        rungs = self._plan(gains)
        for name, gain in gains.items():
            self._nbytes -= self._sizes[name][rungs[name]]
            self._gains[kind_of(name)] = (self._gains.get(kind_of(name), gain) + gain) / 2
            del self._open[name]
        return {name: self._ladder[rungs[name]] for name in gains}

    def _plan(self, gains: Mapping[str, float]) -> dict[str, int]:
        """Keep taking the step up that saves the most per byte."""
        rungs = dict.fromkeys(self._open, 0)
        left = self._nbytes - sum(self._sizes[name][0] for name in rungs)

        def next_step(name: str) -> list[tuple[float, int, str]]:
            rung, one = rungs[name], self._open[name]
            if rung == len(self._savings):
                return []
            gain = gains.get(name, self._gains.get(kind_of(name), _USUAL_GAIN))
            extra = self._sizes[name][rung + 1] - self._sizes[name][rung]
            return [(-(one.multiplied * gain + one.looked_up) * self._savings[rung] / extra, extra, name)]

        steps = sorted(step for name in rungs for step in next_step(name))
        while steps:
            _, extra, name = heapq.heappop(steps)
            if extra <= left:
                left -= extra
                rungs[name] += 1
                for step in next_step(name):
                    heapq.heappush(steps, step)
        return rungs
