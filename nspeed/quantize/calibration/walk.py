"""All calibration windows on their way through a model. Only the values that later nodes read are held."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.source import Floats
from nspeed.formats.weights import Loadable
from nspeed.quantize.calibration.route import FROM_TOKENS, Route
from nspeed.quantize.calibration.segment import Segment


class Walk:
    """Nodes run with whatever `weights` holds at that time, so each layer can see what the quantized ones give."""

    def __init__(
        self, route: Route, windows: Sequence[Sequence[int]], weights: Mapping[str, Loadable], threads: int
    ) -> None:
        self.route, self.windows, self.weights, self.threads = route, windows, weights, threads
        self.position = 0  # The first node that has not run.
        self.values: dict[int, Floats] = {}  # [tokens of all windows, width]

    def fork(self, weights: Mapping[str, Loadable]) -> "Walk":
        """A walk that goes on from here with other weights."""
        other = copy.copy(self)
        other.weights = weights
        return other

    def advance(self, stop: int) -> None:
        """Run the nodes before `stop`."""
        cuts = [cut for cut in self.route.cuts if self.position < cut < stop]
        for start, end in pairwise([self.position, *cuts, stop]):
            self._run(start, end)

    def logits(self) -> Floats:
        self.advance(len(self.route.nodes))
        return self.values[self.route.logits]

    def _run(self, start: int, stop: int) -> None:
        route = self.route
        live = [index for index in range(stop) if route.last_reads.get(index, -1) >= stop]
        wanted = [index for index in live if index >= start and route.nodes[index].op not in FROM_TOKENS]
        made: dict[int, Floats] = {}
        if wanted:
            segment = Segment(route.nodes, route.widths, self.values, wanted, self.weights, self.threads)
            made = segment.run([route.tokens_at(start, window) for window in self.windows], self.values)
        for index, rows in made.items():
            if not (np.isfinite(rows.min()) and np.isfinite(rows.max())):
                near = next(name for node in route.nodes[index::-1] for name in node.weights.values())
                raise ModelFileError(f"The model gives NaN or infinity after {near}, so it is damaged. Fetch it again.")
        self.values = {index: self.values[index] for index in live if index in self.values} | made
        self.position = stop
