"""Compiles the entries of a model file, and gives each a runner. All of them share the weights and the threads.

Whatever a decoder computes from the source alone, which is the keys and values of its cross-attention, moves to the
end of the encoder. That stores them in its own pages, once per prompt, and every beam and sample reads those.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nspeed import _native, ir
from nspeed.errors import ModelFileError
from nspeed.formats.model_file import ModelFile, read_on_demand
from nspeed.formats.weights.ggml_weights import GgmlWeight
from nspeed.formats.weights.lookup_tables import LazyTable
from nspeed.runtime.graph import Plan, compile_plan, plan_nodes
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.runtime.runner import Runner, Tower

# Not an entry of the file: the decoder's token table alone, for the text that shares a step with given rows.
TOKEN_TABLE = "token table"

_Part = tuple[Sequence[ir.Node], Sequence[int], int]  # Nodes, their widths, and the output's index.


def _move_cross_attention(encoder: ir.Entry, decoder: ir.Entry, shapes: ir.Shapes) -> tuple[_Part, _Part]:
    """The encoder with the keys and values of every cross-attention at its end, and the decoder without them."""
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
    return (nodes, widths, states), (rest, rest_widths, decoder.outputs[ir.LOGITS])


def further_towers(file: ModelFile, entries: Mapping[str, ir.Entry], beside: Runner) -> dict[str, Runner]:
    """Towers whose weights are in another file than the decoder's."""
    weights, shapes = NativeWeights(file.weights), {name: weight.shape for name, weight in file.weights.items()}
    return {name: _tower(name, entry, weights, shapes, beside) for name, entry in entries.items()}


def _tower(name: str, entry: ir.Entry, weights: NativeWeights, shapes: ir.Shapes, beside: Runner) -> Runner:
    plan = compile_plan(entry, ir.ROWS, shapes, lambda matrix: weights.matrix(matrix).operand)
    program = lower(plan, weights, _native.Program(beside.pages.program, plan.buffer_widths))
    return Tower(plan, program, beside, name=name)


def _token_table(file: ModelFile, lookup: ir.Node, beside: Runner) -> Runner:
    table = file.weights[name := lookup.weights["weight"]]
    if isinstance(table, GgmlWeight):  # Under tensor parallelism, only shards of it have been re-tiled.
        table = read_on_demand(table)
    entry = ir.Entry((ir.Node("tokens"), replace(lookup, inputs=(0,))), {ir.ROWS: 1})
    runner = _tower(TOKEN_TABLE, entry, NativeWeights({name: table}), {name: table.shape}, beside)
    runner.lazy_tables = [table] if isinstance(table, LazyTable) else []
    return runner


def _input_width(nodes: Sequence[ir.Node], op: str) -> int:
    node = ir.find(nodes, op)
    return int(node.attrs["width"]) if node else 0


class Encoder(Runner):
    """Its sequences are *sources*. Each is run once, whole, and then serves any number of decoder sequences."""

    def __init__(self, plan: Plan, program: _native.Program, graph: ir.Graph, shapes: ir.Shapes) -> None:
        super().__init__(plan, program, name="encoder")
        source = next(node for node in graph.entries[ir.DECODER].nodes if node.op == "source")
        self.start_token: int = source.attrs["start_token"]
        self.feature_width = _input_width(plan.nodes, "features")  # 0 if it takes tokens.
        self.most_rows = min(ir.table_sizes(plan.nodes, shapes, "positions"), default=0)


class Programs:
    """Compiles a file in one process. Under tensor parallelism, `Rank` overrides `_plan` and `_program`."""

    def __init__(self, file: ModelFile, weights: NativeWeights, isa: str, threads: int, cache_type: str) -> None:
        graph, settings = file.graph, (isa, threads, _native.CacheType[cache_type])
        self._file, self._weights = file, weights
        self._shapes = shapes = {name: weight.shape for name, weight in file.weights.items()}
        self.encoder: Encoder | None = None
        self.towers: dict[str, Runner] = {}
        self.modality_decoders: dict[str, Runner] = {}
        self.cross_kv_runners: dict[str, Runner] = {}
        if (entry := graph.decoder or graph.pooled) is None:
            raise ModelFileError(
                f"{file.path} has no decoder that gives logits; a newer nspeed may run it. Upgrade nspeed."
            )
        widths = ir.check_graph(graph, shapes)
        if graph.pooled:  # It takes the decoder's place, and its rows that of the logits.
            plan = plan_nodes(
                entry.nodes, widths[ir.POOLED], entry.outputs[graph.output], self._operand, has_head=False
            )
            self.decoder = Runner(plan, self._program(plan, *settings))
        elif graph.encoder:
            first, plan = (self._plan(*part) for part in _move_cross_attention(graph.encoder, entry, shapes))
            self.encoder = Encoder(first, self._program(first, *settings), graph, shapes)
            self.decoder = Runner(plan, self._program(plan, self.encoder.pages.program), self.encoder)
        else:
            plan = self._plan(entry.nodes, widths[ir.DECODER], entry.outputs[ir.LOGITS])
            self.decoder = Runner(plan, self._program(plan, *settings))
            for name, entry in graph.of_kind(ir.EntryKind.TOWER).items():
                self.towers[name] = _tower(name, entry, weights, shapes, self.decoder)
            for name, entry in graph.of_kind(ir.EntryKind.MODALITY_DECODER).items():
                self._add_modality_decoder(name, entry)
        runners = (self.encoder, self.decoder, *self.towers.values(), *self.modality_decoders.values())
        for runner in filter(None, runners):
            self._find_lazy_tables(runner)
        nodes = graph.decoder.nodes if graph.decoder else ()
        lookups = [node for node in ir.lookups(nodes, "tokens") if not node.attrs.get("ids_only")]
        if lookups and (self.towers or ir.is_built_for_images(nodes)):
            self.towers[TOKEN_TABLE] = _token_table(file, lookups[0], self.decoder)

    def table_sizes(self, index_op: str, axis: int = 0) -> list[int]:
        """The sizes of the embedding tables in the entries that read the prompt's tokens."""
        runners = [self.decoder, *self.modality_decoders.values()]
        if self.encoder and not self.encoder.feature_width:
            runners.append(self.encoder)
        return [size for one in runners for size in ir.table_sizes(one.plan.nodes, self._shapes, index_op, axis)]

    def compile_mtp(self) -> Runner | None:
        """None unless the file has an MTP layer that can be cut back to any token."""
        if (entry := self._file.graph.of_kind(ir.EntryKind.MTP).get(ir.MTP)) is None:
            return None
        plan = compile_plan(entry, ir.DRAFT_LOGITS, self._shapes, self._operand)
        runner = self._unsharded(plan, self.decoder)
        self._find_lazy_tables(runner)
        return None if runner.states or runner.attention_mask or not (plan.head and self.decoder.plan.head) else runner

    def _find_lazy_tables(self, runner: Runner) -> None:
        tables = (self._file.weights.get(node.weights["weight"]) for node in ir.lookups(runner.plan.nodes, "tokens"))
        runner.lazy_tables = [table for table in tables if isinstance(table, LazyTable)]

    def _add_modality_decoder(self, name: str, entry: ir.Entry) -> None:
        beside = self.decoder
        if width := _input_width(entry.nodes, "source"):
            # Its encoder only turns given rows into the keys and values of each cross-attention.
            given = ir.Entry((ir.Node("features", attrs={"width": width}),), {ir.STATES: 0})
            parts = _move_cross_attention(given, entry, self._shapes)
            first, plan = (plan_nodes(*part, self._operand) for part in parts)
            beside = self.cross_kv_runners[name] = self._unsharded(first, beside)
        else:
            plan = compile_plan(entry, ir.LOGITS, self._shapes, self._operand)
        self.modality_decoders[name] = self._unsharded(plan, beside)

    def _unsharded(self, plan: Plan, beside: Runner) -> Runner:
        """Only the decoder and the encoder are ever sharded."""
        program = lower(plan, self._weights, _native.Program(beside.pages.program, plan.buffer_widths))
        return Runner(plan, program, beside)

    def _operand(self, name: str) -> Hashable:
        return self._weights.matrix(name).operand

    def _plan(self, nodes: Sequence[ir.Node], widths: Sequence[int], output: int) -> Plan:
        return plan_nodes(nodes, widths, output, self._operand)

    def _program(self, plan: Plan, *arguments: Any) -> _native.Program:
        """`arguments` are those of a native program, without the buffers' widths."""
        every_argument: list[Any] = [*arguments, plan.buffer_widths]
        return lower(plan, self._weights, _native.Program(*every_argument))
