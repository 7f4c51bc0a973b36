"""Runs llama.cpp's benchmark programs, those of its forks, and openvino_bench.py, for compare.py."""

import argparse
import functools
import itertools
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

OUR_FLAGS = {"-p", "-n", "-d", "-t", "-r", "-o", "-gp", "-pg", "--passes"}
# llama-batched-bench runs so many tokens before it starts its clock, and the others do likewise before a long pass.
WARMUP_TOKENS = 16


class Work(NamedTuple):
    kind: str  # "Prefill" or "Decode"
    tokens: int
    depth: int
    sequences: int = 1

    def __str__(self) -> str:
        depth = f" after {self.depth}" if self.depth else ""
        return f"{self.kind} {self.tokens}{depth}" + (f", {self.sequences} sequences" if self.sequences > 1 else "")


Rates = dict[Work, float]


@dataclass
class Contender:
    """One program with one file and one choice of settings, and its tokens per second in each round."""

    name: str
    model: Path
    program: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    rates: dict[Work, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def is_openvino(self) -> bool:
        return any(Path(word).name == "openvino_bench.py" for word in self.program)

    @property
    def weights(self) -> Path:
        return self.model / "openvino_model.bin" if self.is_openvino else self.model

    def command(self, threads: int) -> list[str]:
        return [*self.program, "-m", str(self.model), *self.settings, "-t", str(threads)]

    def median(self, work: Work) -> float:
        return statistics.median(self.rates[work])


def peer_contenders(name: str, command: str) -> list[Contender]:
    words = [str(Path(word).expanduser()) if word.startswith("~") else word for word in shlex.split(command)]
    program = tuple(itertools.takewhile(lambda word: not word.startswith("-"), words)) or ("",)
    words = words[len(program) :]
    if not shutil.which(program[0]):
        sys.exit(f"Error: {name}'s program {program[0]!r} does not exist or cannot be run.")
    if words.count("-m") != 1 or words[-1] == "-m":
        example = f"{' '.join(program)} -m a.gguf,b.gguf"
        sys.exit(f"Error: {name}'s command needs one -m with its files, as in '{example}'.")
    if taken := OUR_FLAGS.intersection(words):
        sys.exit(f"Error: leave {', '.join(sorted(taken))} out of {name}'s command. Every program gets the same work.")
    at = words.index("-m")
    choices = [word.split(",") for word in words[:at] + words[at + 2 :]]
    return [
        Contender(name, Path(model).expanduser(), program, settings)
        for model in words[at + 1].split(",")
        for settings in itertools.product(*choices)
    ]


def finished(command: list[str], stdin: str | None = None) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"Error: {shlex.join(command)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done


def run_for_json(command: list[str]) -> Any:
    text = finished(command).stdout
    try:
        return json.loads(text)
    except ValueError:
        sys.exit(f"Error: {shlex.join(command)} did not print JSON:\n{text[:2000]}")


def commas(values: Iterable[int]) -> str:
    return ",".join(map(str, values))


@functools.cache
def takes_depth(program: tuple[str, ...]) -> bool:
    done = subprocess.run([*program, "--help"], capture_output=True, text=True, errors="replace")
    return "--n-depth" in done.stdout + done.stderr


def count_flags(works: list[Work]) -> list[str]:
    prompts, new = ({work.tokens for work in works if work.kind == kind} or {0} for kind in ("Prefill", "Decode"))
    return ["-p", commas(sorted(prompts)), "-n", commas(sorted(new))]


def work_flags(program: tuple[str, ...], works: list[Work]) -> list[str]:
    if takes_depth(program):
        return [*count_flags(works), "-d", commas(sorted({work.depth for work in works}))]
    # ik_llama.cpp has no -d. Its -gp times decode after a prompt, and it has no way to time prefill after one.
    flags = count_flags([work for work in works if not work.depth])
    for work in works:
        if work.depth and work.kind == "Decode":
            flags += ["-gp", f"{work.depth},{work.tokens}"]
    return flags


def run_llama_bench(peer: Contender, works: list[Work], args: argparse.Namespace) -> Rates:
    flags = [*work_flags(peer.program, works), "-r", str(args.repetitions), "-o", "json"]
    rates = {}
    for test in run_for_json([*peer.command(args.threads), *flags]):
        depth = test.get("n_depth", 0)
        if test["n_gen"]:
            work = Work("Decode", test["n_gen"], depth + test["n_prompt"])
        else:
            work = Work("Prefill", test["n_prompt"], depth)
        rates[work] = statistics.median(test["samples_ts"])
    return rates


def batched_settings(settings: tuple[str, ...]) -> list[str]:
    """llama-batched-bench spells llama-bench's switches otherwise."""
    spellings = {
        ("-fa", "0"): ["-fa", "off"],
        ("-fa", "1"): ["-fa", "on"],
        ("-rtr", "0"): [],
        ("-rtr", "1"): ["-rtr"],
        ("--repack", "0"): ["--no-repack"],
        ("--repack", "1"): [],
    }
    pairs = zip(settings[::2], settings[1::2], strict=True)
    return [word for pair in pairs for word in spellings.get(pair, pair)]


def batched_program(peer: Contender) -> str:
    program = Path(shutil.which(peer.program[0]) or peer.program[0]).with_name("llama-batched-bench").absolute()
    if not shutil.which(program):
        sys.exit(f"Error: --long and --sequences need {program}, which does not exist or cannot be run.")
    return str(program)


def batched_passes(peer: Contender, decode: Work, count: int, threads: int) -> list[dict[str, float]]:
    """The rates of a prompt and of the decode after it, by the llama-batched-bench beside the peer's llama-bench."""
    prompt = max(decode.depth, 1)
    command = [batched_program(peer), "-m", str(peer.model), *batched_settings(peer.settings), "-t", str(threads)]
    command += ["-npp", str(prompt), "-ntg", str(decode.tokens), "-npl", commas([decode.sequences] * count)]
    done = finished([*command, "-c", str(decode.sequences * (prompt + decode.tokens + 256))])
    text = done.stdout + done.stderr  # ik_llama.cpp logs its table.
    table = [[cell.strip() for cell in line.split("|")] for line in text.splitlines() if line.startswith("|")]
    if len(table) < 3 or "S_TG t/s" not in table[0]:
        sys.exit(f"Error: {shlex.join(command)} did not print its table:\n{text[:2000]}")
    columns = {"prefill": table[0].index("S_PP t/s"), "decode": table[0].index("S_TG t/s")}
    return [{phase: float(row[at]) for phase, at in columns.items()} for row in table[2:]]


def openvino_passes(peer: Contender, passes: list[tuple[int, int]], threads: int) -> list[dict[str, float]]:
    return run_for_json([*peer.command(threads), "--passes", *map(commas, passes)])


def run_openvino(peer: Contender, works: list[Work], args: argparse.Namespace) -> Rates:
    """It has no way to time prefill after a prompt. The warm-ups are llama-bench's: the whole prompt, or one step."""
    works = [work for work in works if work.kind == "Decode" or not work.depth]
    passes = []
    for work in works:
        if work.kind == "Prefill":
            passes += [(work.tokens, 0)] * (1 + args.repetitions)
        else:
            passes += [(1, 1), *[(max(work.depth, 1), work.tokens)] * args.repetitions]
    results, rates = iter(openvino_passes(peer, passes, args.threads) if passes else ()), {}
    for work in works:
        _, *timed = itertools.islice(results, 1 + args.repetitions)
        rates[work] = statistics.median(one[work.kind.lower()] for one in timed)
    return rates


def openvino_logits(peer: Contender, threads: int, windows: list[list[int]]) -> Iterator[np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "logits.npy")
        finished([*peer.command(threads), "--logits", str(path)], json.dumps(windows))
        for logits in np.load(path):
            yield logits - logits.max(axis=1, keepdims=True)


def run_peer(peer: Contender, works: list[Work], args: argparse.Namespace) -> Rates:
    if args.sequences == 1:
        return (run_openvino if peer.is_openvino else run_llama_bench)(peer, works, args)
    runs = {work: batched_passes(peer, work, args.repetitions, args.threads) for work in works}
    return {work: statistics.median(one["decode"] for one in passes) for work, passes in runs.items()}


def run_long_pass(peer: Contender, prefill: Work, decode: Work, threads: int) -> Rates:
    if peer.is_openvino:
        _, rates = openvino_passes(peer, [(WARMUP_TOKENS, 1), (prefill.tokens, decode.tokens)], threads)
    else:
        (rates,) = batched_passes(peer, decode, 1, threads)
    return {prefill: rates["prefill"], decode: rates["decode"]}
