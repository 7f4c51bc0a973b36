"""Compiles one rank's share of a model."""

from collections.abc import Callable, Hashable, Sequence

from nspeed import _native, ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.shares import load_shares
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.runtime.parallel.orders import Load
from nspeed.runtime.parallel.split import Split
from nspeed.runtime.parallel.team import Team
from nspeed.runtime.plan import Plan
from nspeed.runtime.programs import Programs, Site, compile_programs


class Rank(Site):
    def __init__(self, team: Team, file: ModelFile, order: Load, new_program: Callable[..., _native.Program]) -> None:
        self._team, self._file, self._order, self._new_program = team, file, order, new_program
        self._threads = team.thread_count(order.threads)
        self._weights = dict(file.weights)

    def compile(self) -> Programs:
        order = self._order
        weights = NativeWeights(self._weights, interleave=order.interleave)
        return compile_programs(self._file, weights, order.isa, self._threads, order.cache_type, self)

    def plan(
        self, nodes: Sequence[ir.Node], widths: Sequence[int], output: int, operand: Callable[[str], Hashable]
    ) -> Plan:
        shapes = {name: weight.shape for name, weight in self._file.weights.items()}
        split = Split(nodes, widths, output, shapes, self._team.rank, self._team.ranks)
        new = {name: share for name, share in split.shares.items() if name not in self._weights}
        self._weights.update(load_shares(self._file.weights, new, self._threads))
        return super().plan(split.nodes, split.widths, split.output, operand)

    def program(self, plan: Plan, weights: NativeWeights, *arguments: object) -> _native.Program:
        program = self._new_program(*arguments, plan.buffer_widths)
        program.vote(self._team.channel)
        return lower(plan, weights, program, self._team.channel)
