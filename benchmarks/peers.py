"""Runs llama.cpp's benchmark programs, and those of its forks, for compare.py."""

import argparse
import functools
import itertools
import json
import shlex
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

OUR_FLAGS = {"-p", "-n", "-d", "-t", "-r", "-o", "-gp", "-pg"}


class Work(NamedTuple):
    kind: str  # "Prefill" or "Decode"
    tokens: int
    depth: int
    sequences: int = 1

    def __str__(self) -> str:
        depth = f" after {self.depth}" if self.depth else ""
        return f"{self.kind} {self.tokens}{depth}" + (f", {self.sequences} sequences" if self.sequences > 1 else "")


@dataclass
class Contender:
    """One program with one file and one choice of settings, and its tokens per second in each round."""

    name: str
    model: Path
    program: str = ""
    settings: tuple[str, ...] = ()
    rates: dict[Work, list[float]] = field(default_factory=lambda: defaultdict(list))

    def median(self, work: Work) -> float:
        return statistics.median(self.rates[work])


def peer_contenders(name: str, command: str) -> list[Contender]:
    program, *words = shlex.split(command) or [""]
    program = str(Path(program).expanduser()) if program.startswith("~") else program
    if not shutil.which(program):
        sys.exit(f"Error: {name}'s program {program!r} does not exist or cannot be run.")
    if words.count("-m") != 1 or words[-1] == "-m":
        sys.exit(f"Error: {name}'s command needs one -m with its files, as in '{program} -m a.gguf,b.gguf'.")
    if taken := OUR_FLAGS.intersection(words):
        sys.exit(f"Error: leave {', '.join(sorted(taken))} out of {name}'s command. Every program gets the same work.")
    at = words.index("-m")
    choices = [word.split(",") for word in words[:at] + words[at + 2 :]]
    return [
        Contender(name, Path(model).expanduser(), program, settings)
        for model in words[at + 1].split(",")
        for settings in itertools.product(*choices)
    ]


def finished(command: list[str]) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"Error: {shlex.join(command)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done


def run_for_json(command: list[str]) -> Any:
    text = finished(command).stdout
    try:
        return json.loads(text)
    except ValueError:
        sys.exit(f"Error: {shlex.join(command)} did not print JSON:\n{text[:2000]}")


def commas(values: list[int]) -> str:
    return ",".join(map(str, values))


@functools.cache
def takes_depth(program: str) -> bool:
    done = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace")
    return "--n-depth" in done.stdout + done.stderr


def work_flags(program: str, args: argparse.Namespace) -> list[str]:
    if takes_depth(program):
        return ["-p", commas(args.p), "-n", commas(args.n), "-d", commas(args.depth)]
    # ik_llama.cpp has no -d. Its -gp times decode after a prompt, and it has no way to time prefill after one.
    flags = ["-p", commas(args.p), "-n", commas(args.n)] if 0 in args.depth else ["-p", "0", "-n", "0"]
    for depth, new in itertools.product(args.depth, args.n):
        if depth and new:
            flags += ["-gp", f"{depth},{new}"]
    return flags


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


def run_batched(peer: Contender, args: argparse.Namespace) -> None:
    """Decode of several sequences, by the llama-batched-bench beside the peer's llama-bench."""
    program = Path(shutil.which(peer.program) or peer.program).with_name("llama-batched-bench")
    if not shutil.which(program.absolute()):
        sys.exit(f"Error: --sequences needs {program}, which does not exist or cannot be run.")
    for depth, new in itertools.product(args.depth, filter(None, args.n)):
        prompt = max(depth, 1)
        command = [str(program.absolute()), "-m", str(peer.model), *batched_settings(peer.settings)]
        command += ["-npp", str(prompt), "-ntg", str(new), "-npl", commas([args.sequences] * args.repetitions)]
        done = finished([*command, "-c", str(args.sequences * (prompt + new + 256)), "-t", str(args.threads)])
        text = done.stdout + done.stderr  # ik_llama.cpp logs its table.
        table = [[cell.strip() for cell in line.split("|")] for line in text.splitlines() if line.startswith("|")]
        if len(table) < 3 or "S_TG t/s" not in table[0]:
            sys.exit(f"Error: {shlex.join(command)} did not print its table:\n{text[:2000]}")
        rates = [float(row[table[0].index("S_TG t/s")]) for row in table[2:]]
        peer.rates[Work("Decode", new, depth, args.sequences)].append(statistics.median(rates))


def run_peer(peer: Contender, args: argparse.Namespace) -> None:
    if args.sequences > 1:
        run_batched(peer, args)
        return
    command = [peer.program, "-m", str(peer.model), *peer.settings, *work_flags(peer.program, args)]
    for test in run_for_json([*command, "-t", str(args.threads), "-r", str(args.repetitions), "-o", "json"]):
        depth = test.get("n_depth", 0)
        if test["n_gen"]:
            work = Work("Decode", test["n_gen"], depth + test["n_prompt"])
        else:
            work = Work("Prefill", test["n_prompt"], depth)
        peer.rates[work].append(statistics.median(test["samples_ts"]))
