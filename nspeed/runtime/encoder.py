"""The encoder of an encoder-decoder model.

Whatever the decoder computes from the source alone, which is the keys and values of its cross-attention, moves to the
end of the encoder. That stores them in pages of its own, once per prompt, and every beam and sample reads those.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from nspeed import _native, ir
from nspeed.formats.source import Floats
from nspeed.runtime.graph import plan_nodes
from nspeed.runtime.kv_cache import CachedSequence, PagePool
from nspeed.runtime.lowering import step_label
from nspeed.runtime.plan import Plan


def plan_both(
    graph: ir.Graph, shapes: ir.Shapes, operand: Callable[[str], Hashable], plan: Callable[..., Plan] = plan_nodes
) -> tuple[Plan, Plan]:
    """The plans of the encoder and the decoder."""
    encoder, decoder = graph.entries[ir.ENCODER], graph.entries[ir.DECODER]
    nodes, widths, states = list(encoder.nodes), ir.infer_widths(encoder, shapes), encoder.outputs[ir.STATES]
    rest, rest_widths = list(decoder.nodes), ir.infer_widths(decoder, shapes)
    crossings = [index for index, node in enumerate(rest) if node.op == "cross_attention"]
    for number, index in enumerate(crossings):
        q, k, v = rest[index].inputs
        moved: dict[int, int] = {}
        for one in sorted(ir.ancestors(decoder.nodes, (k, v))):
            node = replace(rest[one], inputs=tuple(moved[source] for source in rest[one].inputs))
            if node.op == "source":
                # Each layer has a view of its own. Otherwise all would become one matmul, with a buffer for each.
                node = ir.Node("slice", (states,), attrs={"start": 0, "stop": widths[states]})
            moved[one] = len(nodes)
            nodes.append(node)
            widths.append(rest_widths[one])
        nodes.append(ir.Node("store", (moved[k], moved[v]), attrs=rest[index].attrs))
        widths.append(1)
        rest[index] = replace(rest[index], inputs=(q,), attrs={**rest[index].attrs, "store": number})
    return plan(nodes, widths, states, operand), plan(rest, rest_widths, decoder.outputs[ir.LOGITS], operand)


class Encoder:
    """A source is a sequence in `pages`. It is fed once, whole, and then serves any number of decoder sequences."""

    def __init__(self, graph: ir.Graph, plan: Plan, program: _native.Program, shapes: ir.Shapes) -> None:
        self.pages = PagePool(program)
        self.plan = plan
        self.labels = [f"encoder {step_label(step)}" for step in plan.steps]
        source = next(node for node in graph.entries[ir.DECODER].nodes if node.op == "source")
        self.start_token: int = source.attrs["start_token"]
        # Not 0 if it takes rows of features, and no tokens.
        self.feature_width: int = next((node.attrs["width"] for node in plan.nodes if node.op == "features"), 0)
        self.most_rows = min(plan.table_sizes(shapes, "positions"), default=0)
        self._causal = all(node.attrs.get("causal", True) for node in plan.nodes)

    def new_source(self) -> CachedSequence:
        return CachedSequence(self.pages)

    def run(self, inputs: Sequence[tuple[CachedSequence, list[int], Floats | None]], timed: bool) -> list[float]:
        """Encode each source's tokens, or the embeddings that stand in for them. The caller holds the pages' lock."""
        requests = []
        for source, ids, embeddings in inputs:
            source.release()
            source.make_room(len(ids))
            requests.append(_native.Request(ids, 0, len(ids), 0, source.pages, embeddings))
            if not self._causal:
                requests[-1].set_sights([0] * len(ids), [len(ids)] * len(ids))
        seconds = self.pages.program.run(requests, np.empty((0, self.plan.buffer_widths[0]), np.float32), timed)
        for source, ids, _ in inputs:
            source.length = len(ids)
        return seconds
