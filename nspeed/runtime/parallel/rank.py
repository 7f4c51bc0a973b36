"""Compiles one rank's share of a model."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nspeed import _native, ir
from nspeed.errors import Error, ModelFileError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights.sharding import load_shares
from nspeed.runtime.graph import Plan
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.runtime.parallel.messages import Drop, Load, Run, fingerprint
from nspeed.runtime.parallel.process_group import ProcessGroup
from nspeed.runtime.parallel.sharding import Split
from nspeed.runtime.programs import ProgramBuilder


class Rank(ProgramBuilder):
    """Compiles this rank's shard of the decoder and the encoder."""

    def __init__(
        self, team: ProcessGroup, file: ModelFile, order: Load, new_program: Callable[..., _native.Program]
    ) -> None:
        self._team, self._new_program = team, new_program
        self._threads = team.thread_count(order.threads)
        self._stored = dict(file.weights)  # Planning adds the shards.
        weights = NativeWeights(self._stored, interleave=order.interleave)
        super().__init__(file, weights, order.isa, self._threads, order.cache_type)

    def _plan(
        self, nodes: Sequence[ir.Node], widths: Sequence[int], output: int, operand: Callable[[str], Hashable]
    ) -> Plan:
        split = Split(nodes, widths, output, self._shapes, self._team.rank, self._team.ranks)
        new = {name: share for name, share in split.shares.items() if name not in self._stored}
        self._stored.update(load_shares(self._file.weights, new, self._threads))
        return super()._plan(split.nodes, split.widths, split.output, operand)

    def _program(self, plan: Plan, *arguments: object) -> _native.Program:
        program = self._new_program(*arguments, plan.buffer_widths)
        program.vote(self._team.channel)
        return lower(plan, self._weights, program, self._team.channel)


class Follower:
    """It prints nothing. Its errors go to rank 0, which raises them."""

    def __init__(self, team: ProcessGroup) -> None:
        self._team = team
        self._models: dict[int, list[_native.Program]] = {}
        self._owed: dict[tuple[int, int], list[tuple[str, tuple[int, ...]]]] = {}

    def follow(self) -> None:
        while (order := self._team.receive(0)) is not None:
            if isinstance(order, Run):
                self._run(order)
            elif isinstance(order, Drop):
                self._models.pop(order.model, None)
            else:
                self._team.report(self._try_load(order))

    def _try_load(self, order: Load) -> Exception | None:
        try:
            self._models[order.model] = self._load(order)
        except Exception as error:
            return error
        return None

    def _load(self, order: Load) -> list[_native.Program]:
        programs: list[_native.Program] = []

        def new_program(*arguments: Any) -> _native.Program:
            programs.append(_native.Program(*arguments))
            return programs[-1]

        # Instruction sets differ in their last bits, and the ranks could then choose different experts.
        if order.isa not in (offered := _native.available_isas()):
            raise Error(f"Its CPU lacks {order.isa}. Set NSPEED_ISA to one that all hosts have: {', '.join(offered)}.")
        with ModelFile(order.path, lambda _: {ir.GRAPH_KEY: order.graph}) as file:
            if fingerprint(file) != order.fingerprint:
                raise ModelFileError(f"Its {order.path}, or its nspeed, is not the same as rank 0's. Copy it again.")
            Rank(self._team, file, order, new_program).compile()
        if order.pin_threads:
            programs[0].pin_threads(self._team.pinning_order(self._team.thread_count(order.threads)))
        return programs

    def _run(self, order: Run) -> None:
        channel, program, problem = self._team.channel, self._models[order.model][order.program], None
        # A call that fails for want of memory is made again before the next step, so the pages keep their numbers.
        calls = self._owed.pop((order.model, order.program), []) + order.calls
        done = 0
        try:
            for name, arguments in calls:
                getattr(program, name)(*arguments)
                done += 1
            program.run(order.requests, np.empty(order.out_shape, np.float32), False)
        except Exception as error:
            self._owed[order.model, order.program], problem = calls[done:], error
            channel.vote(False)
        if channel.vetoed:
            self._team.report(problem)
