"""Compiles some of a graph's nodes for the native kernels, and runs them over windows of text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nspeed import _native, ir
from nspeed.formats.source import Floats
from nspeed.formats.weights.stored import Loadable
from nspeed.runtime.graph import plan_nodes
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.runtime.runner import Runner
from nspeed.utils import system


class Subgraph:
    """Computes the values `outputs` from those of `given` that they depend on. `has_head` is as for `plan_nodes`."""

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        widths: Sequence[int],
        given: Iterable[int],
        outputs: Sequence[int],
        weights: Mapping[str, Loadable],
        threads: int,
        *,
        has_head: bool = False,
    ) -> None:
        given, leaf = set(given), ir.Node("")
        reached = sorted(ir.ancestors([leaf if at in given else node for at, node in enumerate(nodes)], outputs))
        self.nodes = [nodes[index] for index in reached if index not in given]
        self._inputs = [index for index in reached if index in given]
        self._outputs = _side_by_side(outputs, widths)
        own, own_widths = _cut_out(nodes, widths, reached, _side_by_side(self._inputs, widths), outputs)
        native = NativeWeights(weights)
        plan = plan_nodes(own, own_widths, len(own) - 1, lambda name: native.matrix(name).operand, has_head=has_head)
        program = _native.Program(system.chosen_isa(), threads, _native.CacheType["f32"], plan.buffer_widths)
        self._runner = Runner(plan, lower(plan, native, program), mask_nodes=nodes)

    def run(
        self,
        windows: Sequence[Sequence[int]],
        values: Mapping[int, Floats],
        on_tokens: Callable[[int], None] | None = None,
    ) -> dict[int, Floats]:
        """Each value has the rows of all windows in turn. They run one by one, which keeps the buffers small."""
        tokens, start = sum(map(len, windows)), 0
        # Each has memory of its own, so that one which lives on does not hold the others.
        outs = {index: np.empty((tokens, at.stop - at.start), np.float32) for index, at in self._outputs.items()}
        for window in windows:
            rows = slice(start, start + len(window))
            parts = [values[index][rows] for index in self._inputs]
            features = np.concatenate(parts, axis=1) if len(parts) > 1 else next(map(np.ascontiguousarray, parts), None)
            if len(outs) == 1:
                self._runner.run_whole([(window, features)], next(iter(outs.values()))[rows])
            else:
                joined = self._runner.run_whole([(window, features)])
                for index, columns in self._outputs.items():
                    outs[index][rows] = joined[:, columns]
            start = rows.stop
            if on_tokens:
                on_tokens(len(window))
        return outs


def _side_by_side(values: Sequence[int], widths: Sequence[int]) -> dict[int, slice]:
    stops = np.cumsum([widths[index] for index in values]).tolist()
    return {index: slice(stop - widths[index], stop) for index, stop in zip(values, stops, strict=True)}


def _cut_out(
    nodes: Sequence[ir.Node],
    widths: Sequence[int],
    reached: Sequence[int],
    inputs: Mapping[int, slice],
    outputs: Sequence[int],
) -> tuple[list[ir.Node], list[int]]:
    """A graph whose inputs are slices of its features, and whose last node joins the outputs."""
    own_widths = [sum(widths[index] for index in inputs)] if inputs else []
    own = [ir.Node("features", attrs={"width": width}) for width in own_widths]
    renamed: dict[int, int] = {}
    for index in reached:
        if index in inputs:
            own.append(ir.Node("slice", (0,), attrs={"start": inputs[index].start, "stop": inputs[index].stop}))
        else:
            own.append(replace(nodes[index], inputs=tuple(renamed[source] for source in nodes[index].inputs)))
        renamed[index] = len(own_widths)
        own_widths.append(widths[index])
    own.append(ir.Node("concat", tuple(renamed[index] for index in outputs)))
    return own, [*own_widths, sum(widths[index] for index in outputs)]
