"""Run ns-bench and any llama-bench programs in turn, and print how they compare as Markdown.

    python benchmarks/compare.py -m model-int4-g128.gguf -p 512 -n 64 -d 0,2048 \\
        --peer llama.cpp 'llama.cpp/build/bin/llama-bench -m q4_0.gguf,iq4_xs.gguf -fa 0,1' \\
        --peer ik_llama.cpp 'ik_llama.cpp/build/bin/llama-bench -m q4_0.gguf -fa 0,1 -rtr 0,1'

Every comma list in a peer's command is swept, and each of its files counts with its best settings for each piece of
work. A shared machine's speed drifts, so the programs take turns over several rounds. Settings that are far behind in
the first rounds sit out the rest. Nothing is built here.
"""

import argparse
import platform
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from peers import Contender, Work, commas, peer_contenders, run_for_json, run_peer

import nspeed
from nspeed.utils.system import default_threads


def counts(text: str) -> list[int]:
    values = list(dict.fromkeys(int(item) for item in text.split(",")))
    if min(values) < 0:
        raise ValueError(text)
    return values


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", type=Path, required=True, help="our model file")
    parser.add_argument(
        "--peer",
        nargs=2,
        metavar=("NAME", "COMMAND"),
        action="append",
        required=True,
        help="a llama-bench program with -m and its settings, quoted as one argument; may be repeated",
    )
    parser.add_argument("-p", type=counts, default=[512], help="prompt tokens, 0 for none (default: 512)")
    parser.add_argument("-n", type=counts, default=[64], help="new tokens, 0 for none (default: 64)")
    parser.add_argument("-d", "--depth", type=counts, default=[0], help="tokens already in the cache (default: 0)")
    parser.add_argument("-t", "--threads", type=positive, default=default_threads(), help="default: physical cores")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each program gets (default: 3)")
    parser.add_argument("--full_rounds", type=positive, default=2, help="rounds before any is dropped (default: 2)")
    parser.add_argument("-r", "--repetitions", type=positive, default=2, help="timed runs in a turn (default: 2)")
    parser.add_argument("--sequences", type=positive, default=1, help="decode this many at once, and skip prefill")
    parser.add_argument("--api", action="store_true", help="time whole calls of Model.generate, in place of ns-bench")
    args = parser.parse_args()
    if args.api and (args.sequences > 1 or args.depth != [0]):
        parser.error("--api takes one sequence at depth 0")
    if args.sequences > 1:
        args.p = [0]
    return args


def run_ours(ours: Contender, args: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, "-m", "nspeed", "bench", "--json", "-m", str(ours.model), "-t", str(args.threads)]
    command += ["-p", commas(args.p), "-n", commas(args.n), "--depth", commas(args.depth)]
    command += ["--batch_size", str(args.sequences)]
    report: dict[str, Any] = run_for_json([*command, "--num_iter", str(args.repetitions)])
    # A measurement appears in the row of each combination that it is part of, and must count once.
    rates = {}
    for row in report["results"]:
        rates[Work("Prefill", row["prompt_tokens"], row["depth"])] = row["prefill_tokens_s"]
        rates[Work("Decode", row["new_tokens"], row["depth"], args.sequences)] = row["decode_tokens_s"]
    for work, rate in rates.items():
        if work.tokens:
            ours.rates[work].append(rate_of_generate(work, args) if args.api else rate)
    return report


def rate_of_generate(work: Work, args: argparse.Namespace) -> float:
    """With the scheduler, the choice of each token and its text."""
    prompt, new = (work.tokens, 1) if work.kind == "Prefill" else (1, work.tokens)
    seconds = []
    with nspeed.load(args.model, threads=args.threads, prefix_cache=False) as model:
        for _ in range(1 + args.repetitions):
            ids = random.choices(range(model.engine.vocab_size), k=prompt)
            start = time.perf_counter()
            model.generate(ids, min_new_tokens=new, max_new_tokens=new, ignore_generation_config=True)
            seconds.append(time.perf_counter() - start)
    return work.tokens / statistics.median(seconds[1:])


def still_in_the_race(peers: list[Contender]) -> list[Contender]:
    """Those within a quarter of the best peer for some work. The rest keep the figures that they have."""
    best = {work: best_of_each_file(peers, work)[0].median(work) for peer in peers for work in peer.rates}
    return [peer for peer in peers if any(peer.median(work) >= 0.75 * best[work] for work in peer.rates)]


def best_of_each_file(peers: list[Contender], work: Work) -> list[Contender]:
    """Each program and file under its best settings for this work, the fastest first."""
    best: dict[tuple[str, Path], Contender] = {}
    for peer in sorted((peer for peer in peers if work in peer.rates), key=lambda peer: -peer.median(work)):
        best.setdefault((peer.name, peer.model), peer)
    return list(best.values())


def bandwidth_cell(reports: list[dict[str, Any]], work: Work, limit: float) -> str:
    if work.kind != "Decode":
        return ""
    rows = [row for report in reports for row in report["results"]]
    used = statistics.median(
        r["decode_gb_s"] for r in rows if (r["new_tokens"], r["depth"]) == (work.tokens, work.depth)
    )
    return f"{used:.1f} GB/s, {used / limit:.0%}"


def cells(contender: Contender, work: Work) -> list[str]:
    rates = contender.rates[work]
    return [
        contender.name,
        contender.model.name,
        f"{contender.model.stat().st_size / 1e6:,.0f}",
        f"`{' '.join(contender.settings)}`" if contender.settings else "",
        f"{contender.median(work):.1f}",
        f"{min(rates):.1f} to {max(rates):.1f}",
    ]


def print_markdown(ours: Contender, peers: list[Contender], reports: list[dict[str, Any]], threads: int) -> None:
    read = statistics.median(report["limits"]["read_gb_s"] for report in reports)
    gops = statistics.median(report["limits"]["int8_gops"] for report in reports)
    print(f"{reports[0]['cpu']} ({platform.machine()}, {platform.system()}), {reports[0]['isa']} kernels.")
    print(f"Threads: {threads}. Measured limits: {read:.1f} GB/s of reads and {gops:.0f} int8 GOPS.")
    print(f"Medians and ranges over {len(reports)} rounds. The ratio is ours to that row's, bold for the best peer.\n")
    print("| Work | Program | File | MB | Best settings | Tokens/s | Range | Ratio | Read bandwidth used |")
    print("|---|---|---|--:|---|--:|--:|--:|--:|")
    for work in sorted(ours.rates, key=lambda work: (work.depth, work.kind == "Decode", work.tokens)):
        rows = [[str(work), *cells(ours, work), "", bandwidth_cell(reports, work, read)]]
        for rank, peer in enumerate(best_of_each_file(peers, work)):
            ratio = f"{ours.median(work) / peer.median(work):.2f}"
            rows.append([str(work), *cells(peer, work), ratio if rank else f"**{ratio}**", ""])
        for row in rows:
            print(f"| {' | '.join(row)} |")


def main() -> None:
    args = parse_arguments()
    ours = Contender("nspeed", args.model)
    peers = [contender for name, command in args.peer for contender in peer_contenders(name, command)]
    for contender in (ours, *peers):
        if not contender.model.is_file():
            sys.exit(f"Error: {contender.name}'s model file {contender.model} does not exist.")
    reports = []
    for number in range(1, args.rounds + 1):
        print(f"Round {number}: nspeed {ours.model.name}", file=sys.stderr)
        reports.append(run_ours(ours, args))
        for peer in peers if number <= args.full_rounds else still_in_the_race(peers):
            print(f"Round {number}: {peer.name} {peer.model.name}", *peer.settings, file=sys.stderr)
            run_peer(peer, args)
    print_markdown(ours, peers, reports, args.threads)


if __name__ == "__main__":
    main()
