"""What a rank does on rank 0's messages: `Load` a shard of a model, `Run` a step, `Drop` the shard. `None` ends it."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nspeed import __version__, _native, ir
from nspeed.errors import Error, ModelFileError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights.sharding import load_shards
from nspeed.runtime.graph import Plan
from nspeed.runtime.lowering import NativeWeights, lower
from nspeed.runtime.parallel.process_group import ProcessGroup
from nspeed.runtime.parallel.sharding import ShardedGraph
from nspeed.runtime.programs import Programs

_SAMPLED_BYTES = 64


class Load(NamedTuple):
    model: int
    path: Path
    fingerprint: int
    graph: str  # Sent along, because another tool's GGUF file holds no graph.
    isa: str
    threads: int | None
    cache_type: str
    pin_threads: bool
    interleave: bool


class Run(NamedTuple):
    model: int
    program: int
    calls: list[tuple[str, tuple[int, ...]]]  # Those that have changed the program's cache since its last step.
    requests: list[_native.Request]
    out_shape: tuple[int, ...]


class Drop(NamedTuple):
    model: int


def fingerprint(file: ModelFile) -> int:
    """Enough to tell another model or another quantization under the same name, without reading it all."""
    value = zlib.crc32(__version__.encode())
    for name, weight in file.weights.items():
        value = zlib.crc32(f"{name} {weight.shape} {weight.format}".encode(), value)
        value = zlib.crc32(weight.file.read(name, 0, min(weight.nbytes, _SAMPLED_BYTES)).data, value)
    return value


class Rank(Programs):
    """Compiles this rank's shard of the decoder and the encoder."""

    def __init__(
        self, group: ProcessGroup, file: ModelFile, message: Load, new_program: Callable[..., _native.Program]
    ) -> None:
        self._group, self._new_program = group, new_program
        self._threads = group.thread_count(message.threads)
        self._stored = dict(file.weights)  # Planning adds the shards.
        weights = NativeWeights(self._stored, interleave=message.interleave)
        super().__init__(file, weights, message.isa, self._threads, message.cache_type)

    def _plan(self, nodes: Sequence[ir.Node], widths: Sequence[int], output: int) -> Plan:
        transformed = {name for name, weight in self._file.weights.items() if weight.transform}
        sharded = ShardedGraph(nodes, widths, output, self._shapes, self._group.rank, self._group.ranks, transformed)
        new = {name: shard for name, shard in sharded.shards.items() if name not in self._stored}
        self._stored.update(load_shards(self._file.weights, new, self._threads))
        return super()._plan(sharded.nodes, sharded.widths, sharded.output)

    def _program(self, plan: Plan, *arguments: object) -> _native.Program:
        program = self._new_program(*arguments, plan.buffer_widths)
        program.vote(self._group.channel)
        return lower(plan, self._weights, program, self._group.channel)


class Follower:
    """A rank other than 0. It prints nothing: its errors go to rank 0, which raises them."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._models: dict[int, list[_native.Program]] = {}
        self._pending: dict[tuple[int, int], list[tuple[str, tuple[int, ...]]]] = {}

    def follow(self) -> None:
        while (message := self._group.receive(0)) is not None:
            if isinstance(message, Run):
                self._run(message)
            elif isinstance(message, Drop):
                self._models.pop(message.model, None)
            else:
                self._group.report(self._try_load(message))

    def _try_load(self, message: Load) -> Exception | None:
        try:
            self._models[message.model] = self._load(message)
        except Exception as error:
            return error
        return None

    def _load(self, message: Load) -> list[_native.Program]:
        programs: list[_native.Program] = []

        def new_program(*arguments: Any) -> _native.Program:
            programs.append(_native.Program(*arguments))
            return programs[-1]

        # Instruction sets differ in their last bits, and the ranks could then choose different experts.
        if message.isa not in (offered := _native.available_isas()):
            raise Error(
                f"Its CPU lacks {message.isa}. Set NSPEED_ISA to one that all hosts have: {', '.join(offered)}."
            )
        with ModelFile(message.path, lambda _: {ir.GRAPH_KEY: message.graph}) as file:
            if fingerprint(file) != message.fingerprint:
                raise ModelFileError(f"Its {message.path}, or its nspeed, is not the same as rank 0's. Copy it again.")
            Rank(self._group, file, message, new_program)
        if message.pin_threads:
            programs[0].pin_threads(self._group.pinning_order(self._group.thread_count(message.threads)))
        return programs

    def _run(self, message: Run) -> None:
        channel, program, problem = self._group.channel, self._models[message.model][message.program], None
        # A call that fails for want of memory is made again before the next step, so the pages keep their numbers.
        calls = self._pending.pop((message.model, message.program), []) + message.calls
        done = 0
        try:
            for name, arguments in calls:
                getattr(program, name)(*arguments)
                done += 1
            program.run(message.requests, np.empty(message.out_shape, np.float32), False)
        except Exception as error:
            self._pending[message.model, message.program], problem = calls[done:], error
            channel.vote(False)
        if channel.vetoed:
            self._group.report(problem)
