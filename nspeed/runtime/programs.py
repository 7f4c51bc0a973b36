"""Turns a model file into native programs: a decoder, and the encoder or the towers that it may have."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nspeed import _native, ir
from nspeed.errors import ModelFileError
from nspeed.formats.model_file import ModelFile
from nspeed.runtime.encoder import Encoder, plan_both
from nspeed.runtime.graph import plan_nodes
from nspeed.runtime.kv_cache import PagePool
from nspeed.runtime.lowering import lower
from nspeed.runtime.native_weights import NativeWeights
from nspeed.runtime.plan import Plan, table_sizes
from nspeed.runtime.towers import Tower, plan_towers
from nspeed.runtime.variants import Variant


@dataclass(frozen=True)
class Programs:
    plan: Plan  # The decoder's, as are the pages.
    pages: PagePool
    encoder: Encoder | None
    shapes: ir.Shapes
    towers: dict[str, Tower] = field(default_factory=dict)
    variants: dict[str, Variant] = field(default_factory=dict)
    variant_entries: Sequence[ir.Entry] = ()

    def table_sizes(self, index_op: str, axis: int = 0) -> list[int]:
        """Those of the entries that read the prompt's tokens."""
        plans = [self.plan, *([self.encoder.plan] if self.encoder and not self.encoder.feature_width else [])]
        graphs = [*(plan.nodes for plan in plans), *(entry.nodes for entry in self.variant_entries)]
        return [size for nodes in graphs for size in table_sizes(nodes, self.shapes, index_op, axis)]


class Site:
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
    file: ModelFile, weights: NativeWeights, isa: str, threads: int, cache_type: str, site: Site | None = None
) -> Programs:
    site = site or Site()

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
        variants = {name: Variant(one, shapes, operand, weights, pages) for name, one in file.graph.variants.items()}
        return Programs(plan, pages, None, shapes, towers, variants, [*file.graph.variants.values()])
    first, plan = plan_both(file.graph, shapes, operand, site.plan)
    encoder = Encoder(file.graph, first, program(first), shapes)
    second = site.program(plan, weights, encoder.pages.program)
    return Programs(plan, PagePool(second, encoder.pages), encoder, shapes)
