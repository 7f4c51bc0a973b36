"""Measure a model that is split over MPI ranks against one process with as many threads. Prints Markdown.

    python benchmarks/parallel.py speed -m model-int4-g128.gguf [--ranks 2]
    python benchmarks/parallel.py memory -m model-int4-g128.gguf [--ranks 3]
    mpiexec -n 2 python benchmarks/parallel.py collectives

A shared machine's speed drifts, so the contenders take turns, and a ratio is the median of the rounds' ratios.
Memory is read from /proc, so that part needs Linux.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

import nspeed
from nspeed import _native
from nspeed.api.load import open_model_file
from nspeed.runtime.engine import Engine
from nspeed.runtime.parallel.job import current_leader
from nspeed.runtime.parallel.launch import launch
from nspeed.runtime.parallel.process_group import ProcessGroup, world
from nspeed.tools.bench.timing import RandomBatch
from nspeed.utils.platform.memory import peak_rss_mb, reset_peak_rss
from nspeed.utils.system import chosen_isa, cpu_name

# The widths of a layer's residual and of its MLP.
LAYERS = {"1.7B": (2048, 8192), "70B": (8192, 28672)}


def engine_for(model: str, threads: int) -> Engine:
    with open_model_file(model) as file:
        return Engine(file, threads=threads)


def rates(args: argparse.Namespace) -> dict[str, float]:
    with closing(engine_for(args.model, args.threads)) as engine, closing(RandomBatch(engine, 1, 0)) as batch:
        batch.decode(4)
        return {"prefill": args.p / sum(batch.prefill(args.p)), "decode": args.n / sum(batch.decode(args.n))}


def footprint(model: str) -> dict[str, Any] | None:
    """How much each rank grows by loading the model and running one token, and what rank 0 sends for it."""

    def one_token() -> int:
        with closing(engine_for(model, 1)) as engine:
            engine.extend(engine.new_sequence(), [0])
        return leader.group.channel.bytes_sent if (leader := current_leader()) else 0

    comm = world() if launch().ranks > 1 else None
    reset_peak_rss()
    before = peak_rss_mb() or 0.0
    sent = nspeed.run_parallel(one_token)
    growth = (peak_rss_mb() or 0.0) - before
    growths = comm.gather(growth) if comm else [growth]
    return {"mb": growths, "sent": sent} if growths else None


def work(args: argparse.Namespace, job: str, ranks: int, threads: int) -> dict[str, Any]:
    launcher = [*shlex.split(args.mpiexec), "-n", str(ranks)] if ranks > 1 else []
    flags = ["-m", args.model, "-p", str(args.p), "-n", str(args.n), "--threads", str(threads)]
    command = [*launcher, sys.executable, __file__, job, *flags]
    return json.loads(subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True).stdout)


def speed(args: argparse.Namespace) -> None:
    alone, split = (1, args.ranks * args.threads), (args.ranks, args.threads)
    runs: dict[tuple[int, int], list[dict[str, float]]] = {alone: [], split: []}
    for number in range(args.rounds):
        for shape in (split, alone) if number % 2 else (alone, split):
            runs[shape].append(work(args, "rates", *shape))
    print(f"{cpu_name()}, {chosen_isa()}; {args.p} prompt tokens, {args.n} new tokens, {args.rounds} rounds\n")
    print("| Tokens/s | {} rank of {} threads | {} ranks of {} | Ratio | Its range |".format(*alone, *split))
    print("|---|--:|--:|--:|--:|")
    for half in ("prefill", "decode"):
        one, many = ([run[half] for run in runs[shape]] for shape in (alone, split))
        ratios = np.divide(many, one)
        cells = f"{statistics.median(one):.1f} | {statistics.median(many):.1f} | {statistics.median(ratios):.0%}"
        print(f"| {half.title()} | {cells} | {ratios.min():.0%} to {ratios.max():.0%} |")
    print()
    memory(args)


def memory(args: argparse.Namespace) -> None:
    found = [work(args, "footprint", ranks, 1) for ranks in range(1, args.ranks + 1)]
    print("| Ranks | Resident MB of each | Largest, of one process's | kB that rank 0 sends per token |")
    print("|--:|---|--:|--:|")
    for ranks, one in enumerate(found, 1):
        sizes, share = ", ".join(f"{mb:.0f}" for mb in one["mb"]), max(one["mb"]) / found[0]["mb"][0]
        print(f"| {ranks} | {sizes} | {share:.0%} | {one['sent'] / 1e3:.0f} |")


def native_gathers(group: ProcessGroup, widths: list[int], tokens: int, layers: int) -> Callable[[], object]:
    """A program of nothing but the gathers that a split model makes."""
    program = _native.Program(chosen_isa(), 1, _native.CacheType.f32, [1, max(widths), max(widths)])
    for width in widths * layers:
        part = width // group.ranks
        division = _native.Division(group.channel, [part] * group.ranks)
        program.gather(_native.View(1, 0, part), division, _native.View(2, 0, part * group.ranks), False)
    pages = [program.add_page() for _ in range(0, tokens, _native.PAGE_TOKENS)]
    return partial(program.run, [_native.Request([0] * tokens, 0, tokens, 0, pages)], np.empty((0, 1), "f"), False)


def reductions(group: ProcessGroup, width: int, tokens: int, layers: int) -> Callable[[], object]:
    """What a split by inputs would need: a sum after attention, and one after the MLP."""
    part, total = np.zeros((2, tokens * width), np.float32)
    return lambda: [group.comm.Allreduce(part, total) for _ in range(2 * layers)]


def best_seconds(group: ProcessGroup, contenders: list[Callable[[], object]]) -> list[float]:
    """Of many short turns, the best is one in which no rank lost its core."""
    best, deadline = [float("inf")] * len(contenders), time.monotonic() + 2
    while group.comm.bcast(time.monotonic() < deadline):
        for number, contender in enumerate(contenders):
            group.channel.vote(True)
            started = time.perf_counter()
            contender()
            best[number] = min(best[number], time.perf_counter() - started)
    return best


def collectives(args: argparse.Namespace) -> None:
    group = ProcessGroup(world())
    show = partial(print, flush=True) if group.rank == 0 else str
    show("| Layer of | Tokens | By rows: 4 all-gathers | By inputs: 2 all-reduces |\n|---|--:|--:|--:|")
    for tokens, layers in ((1, 8), (args.p, 1)):
        for name, (width, inner) in LAYERS.items():
            gathers = native_gathers(group, [width, width, inner, width], tokens, layers)
            best = best_seconds(group, [gathers, reductions(group, width, tokens, layers)])
            show(f"| {name} | {tokens} | " + " | ".join(f"{1e6 * one / layers:,.0f} µs" for one in best) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["speed", "memory", "collectives", "rates", "footprint"])
    parser.add_argument("-m", "--model")
    parser.add_argument("-p", type=int, default=128, help="prompt tokens")
    parser.add_argument("-n", type=int, default=48, help="new tokens")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mpiexec", default="mpiexec", help="the launcher, with any flags")
    args = parser.parse_args()
    if args.job != "collectives" and args.model is None:
        parser.error("name a model with -m")
    if args.job in ("rates", "footprint"):
        result = nspeed.run_parallel(partial(rates, args)) if args.job == "rates" else footprint(args.model)
        if result:
            print(json.dumps(result))
    else:
        {"speed": speed, "memory": memory, "collectives": collectives}[args.job](args)


if __name__ == "__main__":
    main()
