"""Turns a model file into native programs: a decoder, and the encoder or the towers that it may have.

Whatever the decoder computes from the source alone, which is the keys and values of its cross-attention, moves to the
end of the encoder. That stores them in pages of its own, once per prompt, and every beam and sample reads those.

Each has its own pages, since its keys and values are of no use to another. All share the weights and the threads.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nspeed import _native, ir
from nspeed.errors import ModelFileError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Floats
from nspeed.runtime.cache.kv_cache import CachedSequence, PagePool
from nspeed.runtime.graph import Plan, compile_plan, plan_nodes, table_sizes
from nspeed.runtime.lowering import NativeWeights, lower, step_label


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
                requests[-1].set_key_ranges([0] * len(ids), [len(ids)] * len(ids))
        seconds = self.pages.program.run(requests, np.empty((0, self.plan.buffer_widths[0]), np.float32), timed)
        for source, ids, _ in inputs:
            source.length = len(ids)
        return seconds


# Not an entry of the file: the decoder's token table alone, for the text that shares a step with given rows.
TOKEN_TABLE = "token table"


class Tower:
    def __init__(self, name: str, plan: Plan, weights: NativeWeights, beside: PagePool) -> None:
        self.pages = PagePool(lower(plan, weights, _native.Program(beside.program, plan.buffer_widths)), beside)
        self.labels = [f"{name} {step_label(step)}" for step in plan.steps]
        self._name, self._width = name, plan.buffer_widths[0]
        self._causal = all(node.attrs.get("causal", True) for node in plan.nodes)
        # A convolution saves its state, though nothing goes on from there.
        self._state = self.pages.program.add_state() if self.pages.program.state_bytes else None

    def run(self, ids: Sequence[int], features: Floats | None, timed: bool) -> tuple[Floats, list[float]]:
        """A row for each token, and the seconds of each step. The caller holds the pages' lock."""
        count, sequence = len(ids), CachedSequence(self.pages)
        rows = np.empty((count, self._width), np.float32)
        try:
            sequence.make_room(count)
            request = _native.Request(list(ids), 0, count, count, sequence.pages, features)
            if not self._causal:
                request.set_key_ranges([0] * count, [count] * count)
            if self._state is not None:
                request.set_states(-1, [(count, self._state)])
            return rows, self.pages.program.run([request], rows, timed)
        except ValueError as error:
            raise ModelFileError(
                f"The model's entry {self._name!r} does not fit its settings: {error}. Convert the checkpoint again."
            ) from None
        finally:
            sequence.release()


def plan_towers(graph: ir.Graph, shapes: ir.Shapes, operand: Callable[[str], Hashable]) -> dict[str, Plan]:
    entries = {name: entry for name, entry in graph.entries.items() if ir.ROWS in entry.outputs}
    nodes = graph.entries[ir.DECODER].nodes
    lookups = [node for node in nodes if node.op == "embed" and nodes[node.inputs[0]].op == "tokens"]
    if entries and lookups:
        table = ir.Node("embed", (0,), lookups[0].weights, lookups[0].attrs)
        entries[TOKEN_TABLE] = ir.Entry((ir.Node("tokens"), table), {ir.ROWS: 1})
    return {name: compile_plan(entry, ir.ROWS, shapes, operand) for name, entry in entries.items()}


_STORED_AT_ONCE = 512


class CrossAttentionContext(NamedTuple):
    """What the tokens of a feed attend to: the first `length` rows of a source."""

    source: CachedSequence
    length: int
    reached: bool  # Whether they come from the first placeholder on.

    def describe(self, request: _native.Request, tokens: int) -> None:
        request.set_source(self.source.pages, self.length)
        request.set_axes([[int(self.reached)] * tokens])


class ModalityDecoder:
    def __init__(
        self,
        entry: ir.Entry,
        shapes: ir.Shapes,
        operand: Callable[[str], Hashable],
        weights: NativeWeights,
        beside: PagePool,
    ) -> None:
        def pool(plan: Plan, before: PagePool) -> PagePool:
            return PagePool(lower(plan, weights, _native.Program(before.program, plan.buffer_widths)), before)

        self.sources: PagePool | None = None
        self._width = next((node.attrs["width"] for node in entry.nodes if node.op == "source"), 0)
        if self._width:
            # Its encoder only turns given rows into the keys and values of each cross-attention.
            given = ir.Entry((ir.Node("features", attrs={"width": self._width}),), {ir.STATES: 0})
            storing, plan = plan_both(ir.Graph({ir.ENCODER: given, ir.DECODER: entry}, 1), shapes, operand)
            self.sources = pool(storing, beside)
        else:
            plan = compile_plan(entry, ir.LOGITS, shapes, operand)
        self.pages = pool(plan, self.sources or beside)
        self.labels = [step_label(step) for step in plan.steps]

    def store(self, source: CachedSequence, rows: Floats) -> None:
        """Append rows to a sequence in `sources`."""
        for start in range(0, len(rows), _STORED_AT_ONCE):
            part = np.ascontiguousarray(rows[start : start + _STORED_AT_ONCE])
            with source.pool.lock:
                source.make_room(len(part))
                end = source.length + len(part)
                request = _native.Request([0] * len(part), source.length, end, 0, source.pages, part)
                source.pool.program.run([request], np.empty((0, self._width), np.float32), False)
                source.length = end

    def close(self) -> None:
        self.pages.close()
        if self.sources:
            self.sources.close()


@dataclass(frozen=True)
class Programs:
    plan: Plan  # The decoder's, as are the pages.
    pages: PagePool
    encoder: Encoder | None
    shapes: ir.Shapes
    towers: dict[str, Tower] = field(default_factory=dict)
    variants: dict[str, ModalityDecoder] = field(default_factory=dict)
    variant_entries: Sequence[ir.Entry] = ()

    def table_sizes(self, index_op: str, axis: int = 0) -> list[int]:
        """Those of the entries that read the prompt's tokens."""
        plans = [self.plan, *([self.encoder.plan] if self.encoder and not self.encoder.feature_width else [])]
        graphs = [*(plan.nodes for plan in plans), *(entry.nodes for entry in self.variant_entries)]
        return [size for nodes in graphs for size in table_sizes(nodes, self.shapes, index_op, axis)]


class ProgramBuilder:
    """Makes the plans and programs of a decoder and its encoder. A rank of a split model makes others."""

    def plan(
        self, nodes: Sequence[ir.Node], widths: Sequence[int], output: int, operand: Callable[[str], Hashable]
    ) -> Plan:
        return plan_nodes(nodes, widths, output, operand)

    def program(self, plan: Plan, weights: NativeWeights, *arguments: Any) -> _native.Program:
        """`arguments` are those of a native program, but for the buffers' widths."""
        every_argument: list[Any] = [*arguments, plan.buffer_widths]
        return lower(plan, weights, _native.Program(*every_argument))


def compile_programs(
    file: ModelFile, weights: NativeWeights, isa: str, threads: int, cache_type: str, site: ProgramBuilder | None = None
) -> Programs:
    site = site or ProgramBuilder()

    def operand(name: str) -> Hashable:
        return weights.matrix(name).operand

    def program(plan: Plan) -> _native.Program:
        return site.program(plan, weights, isa, threads, _native.CacheType[cache_type])

    decoder = file.graph.entries.get(ir.DECODER)
    if decoder is None or ir.LOGITS not in decoder.outputs:
        raise ModelFileError(
            f"{file.path} has no decoder that gives logits; a newer nspeed may run it. Upgrade nspeed."
        )
    shapes = {name: weight.shape for name, weight in file.weights.items()}
    widths = ir.check_graph(file.graph, shapes)
    if ir.ENCODER not in file.graph.entries:
        plan = site.plan(decoder.nodes, widths[ir.DECODER], decoder.outputs[ir.LOGITS], operand)
        pages, plans = PagePool(program(plan)), plan_towers(file.graph, shapes, operand)
        towers = {name: Tower(name, plans[name], weights, pages) for name in plans}
        variants = {
            name: ModalityDecoder(one, shapes, operand, weights, pages) for name, one in file.graph.variants.items()
        }
        return Programs(plan, pages, None, shapes, towers, variants, [*file.graph.variants.values()])
    first, plan = plan_both(file.graph, shapes, operand, site.plan)
    encoder = Encoder(file.graph, first, program(first), shapes)
    second = site.program(plan, weights, encoder.pages.program)
    return Programs(plan, PagePool(second, encoder.pages), encoder, shapes)
