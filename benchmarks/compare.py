"""Run ns-bench and other programs in turn, and print how they compare as Markdown.

    python benchmarks/compare.py -m model-int4-g128.gguf -p 512 -n 64 --long 6144 --kl bf16.gguf texts/wiki.jsonl \\
        --peer llama.cpp 'llama.cpp/build/bin/llama-bench -m q4_0.gguf,iq4_xs.gguf -fa 0,1' \\
        --peer ik_llama.cpp 'ik_llama.cpp/build/bin/llama-bench -m q4_0.gguf -fa 0,1 -rtr 0,1' \\
        --long_peer ik_llama.cpp 'ik_llama.cpp/build/bin/llama-bench -m q4_0.gguf -fa 1 -ctk f16,q8_0' \\
        --peer 'OpenVINO GenAI' 'openvino/bin/python benchmarks/openvino_bench.py -m int4-folder'

Every comma list in a peer's command is swept, and each of its files counts with its best settings for each piece of
work. A shared machine's speed drifts, so the programs take turns over several rounds. Settings that are far behind in
the first rounds sit out the rest, but for each program's best in the short works. Nothing is built here.

--long times a prompt and the decode after it in one pass, in rounds of their own. It runs the llama-batched-bench
beside a llama-bench. If a further round would end after --minutes, only the best peers run it, or none do.

--kl scores as divergence.py does, and shares its saved scores. nspeed runs every GGUF file for that, and OpenVINO its
own folder, with the first of its settings.
"""

import argparse
import itertools
import math
import platform
import random
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from divergence import WINDOW, Reference, print_row, read_windows, tokenizer_of
from peers import (
    WARMUP_TOKENS,
    Contender,
    Rates,
    Work,
    batched_program,
    commas,
    openvino_logits,
    peer_contenders,
    run_for_json,
    run_long_pass,
    run_peer,
)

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
        help="llama-bench or openvino_bench.py, with -m and its settings, quoted as one argument; may be repeated",
    )
    parser.add_argument("--long", type=positive, metavar="TOKENS", help="also time so long a prompt, and -n after it")
    parser.add_argument(
        "--long_peer",
        nargs=2,
        metavar=("NAME", "COMMAND"),
        action="append",
        default=[],
        help="takes the place of that name's --peer in the long pass; may be repeated",
    )
    parser.add_argument("--minutes", type=float, help="the time of the whole run, which limits further long rounds")
    parser.add_argument("--kl", nargs=2, type=Path, metavar=("REFERENCE", "TEXT"), help="an unquantized file, a .jsonl")
    parser.add_argument("-c", "--ctx_size", type=positive, default=WINDOW, help="tokens in a window of --kl")
    parser.add_argument("-p", type=counts, default=[512], help="prompt tokens, 0 for none (default: 512)")
    parser.add_argument("-n", type=counts, default=[64], help="new tokens, 0 for none (default: 64)")
    parser.add_argument("-d", "--depth", type=counts, default=[0], help="tokens already in the cache (default: 0)")
    parser.add_argument("-t", "--threads", type=positive, default=default_threads(), help="default: physical cores")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each program gets (default: 3)")
    parser.add_argument("--full_rounds", type=positive, default=2, help="rounds before any is dropped (default: 2)")
    parser.add_argument("--keep", type=float, default=0.75, help="share of the best rate that stays in (default: 0.75)")
    parser.add_argument("-r", "--repetitions", type=positive, default=2, help="timed runs in a turn (default: 2)")
    parser.add_argument("--sequences", type=positive, default=1, help="decode this many at once, and skip prefill")
    parser.add_argument("--api", action="store_true", help="time whole calls of Model.generate, in place of ns-bench")
    args = parser.parse_args()
    if args.api and (args.sequences > 1 or args.depth != [0]):
        parser.error("--api takes one sequence at depth 0")
    if args.sequences > 1:
        args.p = [0]
    if not 0 <= args.keep <= 1:
        parser.error("--keep is a share, from 0 to 1")
    if (args.long_peer or args.minutes is not None) and not args.long:
        parser.error("--long_peer and --minutes need --long")
    if args.minutes is not None and not args.minutes > 0:
        parser.error("--minutes must be above 0")
    if args.long and (args.api or args.sequences > 1 or len(args.n) > 1 or not args.n[0]):
        parser.error("--long takes one sequence and one -n above 0, and no --api")
    if args.long in (*args.p, *args.depth):
        parser.error(f"--long times {args.long} tokens already: leave them out of -p and -d")
    if missing := [str(path) for path in args.kl or () if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    return args


def short_works(args: argparse.Namespace) -> list[Work]:
    phases = [("Prefill", tokens) for tokens in args.p] + [("Decode", tokens) for tokens in args.n]
    works = [Work(*phase, depth, args.sequences) for depth, phase in itertools.product(args.depth, phases)]
    return [work for work in works if work.tokens]


def checked_contenders(args: argparse.Namespace) -> tuple[Contender, list[Contender], list[Contender]]:
    """Ours, the peers in the short works, and those in the long pass."""
    ours = Contender("nspeed", args.model)
    replaced = {name for name, _ in args.long_peer}
    long_commands = [*args.long_peer, *(peer for peer in args.peer if args.long and peer[0] not in replaced)]
    short, long = ([one for peer in some for one in peer_contenders(*peer)] for some in (args.peer, long_commands))
    for contender in (ours, *short, *long):
        if not contender.weights.is_file():
            sys.exit(f"Error: {contender.name}'s model file {contender.weights} does not exist.")
    for peer in short if args.sequences > 1 else long:
        if not peer.is_openvino:
            batched_program(peer)
        elif args.sequences > 1:
            sys.exit(f"Error: openvino_bench.py times one sequence. Leave out {peer.name} or --sequences.")
    return ours, short, long


def divergences(contenders: list[Contender], args: argparse.Namespace) -> dict[Path, float]:
    model, text = args.kl
    reference = Reference(model, text, read_windows(text, tokenizer_of(model), args.ctx_size), args.threads)
    scores = {}
    for one in contenders:
        if one.model in scores:
            continue
        if one.is_openvino:
            run = partial(openvino_logits, one, args.threads)
            scores[one.model] = reference.score_logits(one.weights, run, *one.settings).kl
        else:
            scores[one.model] = reference.score(one.model).kl
    return scores


def record(contender: Contender, rates: Rates, number: int) -> None:
    """Each turn is logged, so that a run that is cut short still leaves its figures."""
    for work, rate in rates.items():
        contender.rates[work].append(rate)
    who = " ".join([contender.name, contender.model.name, *contender.settings])
    print(f"Round {number}: {who}:", "; ".join(f"{work}: {rate:.2f}" for work, rate in rates.items()), file=sys.stderr)


def run_ours(args: argparse.Namespace) -> tuple[Rates, dict[str, Any]]:
    """The rates of the short works, and ns-bench's report."""
    command = [sys.executable, "-m", "nspeed", "bench", "--json", "-m", str(args.model), "-t", str(args.threads)]
    command += ["-p", commas(args.p), "-n", commas(args.n), "--depth", commas(args.depth)]
    command += ["--batch_size", str(args.sequences)]
    report: dict[str, Any] = run_for_json([*command, "--num_iter", str(args.repetitions)])
    # A measurement appears in the row of each combination that it is part of, and must count once.
    rates = {}
    for row in report["results"]:
        rates[Work("Prefill", row["prompt_tokens"], row["depth"])] = row["prefill_tokens_s"]
        rates[Work("Decode", row["new_tokens"], row["depth"], args.sequences)] = row["decode_tokens_s"]
    return {work: rate_of_generate(work, args) if args.api else rates[work] for work in short_works(args)}, report


def run_our_long_pass(prefill: Work, decode: Work, args: argparse.Namespace) -> Rates:
    """The steps that ns-bench times, as llama-batched-bench has them. ns-bench would run the prompt once for each."""
    with nspeed.load(args.model, threads=args.threads, prefix_cache=False) as model:
        for prompt, steps in ((min(WARMUP_TOKENS, prefill.tokens), 1), (prefill.tokens, decode.tokens)):
            ids, sequence = random.choices(range(model.vocab_size), k=prompt), model.engine.new_sequence()
            start = time.perf_counter()
            token = int(model.engine.extend(sequence, ids).argmax())
            first = time.perf_counter()
            for _ in range(steps):
                token = int(model.engine.extend(sequence, [token]).argmax())
            end = time.perf_counter()
            sequence.release()
    return {prefill: prefill.tokens / (first - start), decode: decode.tokens / (end - first)}


def rate_of_generate(work: Work, args: argparse.Namespace) -> float:
    """With the scheduler, the choice of each token and its text, and without speculative decoding."""
    prompt, new = (work.tokens, 1) if work.kind == "Prefill" else (1, work.tokens)
    seconds = []
    with nspeed.load(args.model, threads=args.threads, prefix_cache=False) as model:
        for _ in range(1 + args.repetitions):
            ids = random.choices(range(model.engine.vocab_size), k=prompt)
            start = time.perf_counter()
            model.generate(ids, min_new_tokens=new, max_new_tokens=new, draft="off", ignore_generation_config=True)
            seconds.append(time.perf_counter() - start)
    return work.tokens / statistics.median(seconds[1:])


def is_close(peer: Contender, peers: list[Contender], work: Work, share: float) -> bool:
    """Whether it has this share of the best rate among `peers`."""
    return work in peer.rates and peer.median(work) >= share * best_of_each_file(peers, work)[0].median(work)


def run_short_rounds(ours: Contender, peers: list[Contender], args: argparse.Namespace) -> list[dict[str, Any]]:
    """Gives ns-bench's reports. Those that sit out keep the figures that they have."""
    reports = []
    for number in range(1, args.rounds + 1):
        rates, report = run_ours(args)
        record(ours, rates, number)
        reports.append(report)
        for peer in peers:
            own = [other for other in peers if other.name == peer.name]
            works = [
                work
                for work in short_works(args)
                if number <= args.full_rounds or is_close(peer, peers, work, args.keep) or is_close(peer, own, work, 1)
            ]
            if works:
                record(peer, run_peer(peer, works, args), number)
    return reports


def run_long_rounds(ours: Contender, peers: list[Contender], deadline: float, args: argparse.Namespace) -> None:
    works = [Work("Prefill", args.long, 0), Work("Decode", args.n[0], args.long)]

    def within(share: float) -> list[Contender]:
        return [peer for peer in peers if any(is_close(peer, peers, work, share) for work in works)]

    def fit(some: list[Contender]) -> bool:
        seconds = sum(work.tokens / one.median(work) for one in (ours, *some) for work in works)
        return time.monotonic() + seconds < deadline

    for number in range(1, args.rounds + 1):
        running = peers if number <= args.full_rounds else within(args.keep)
        if number > 1 and not fit(running):
            running = within(1)
            if not fit(running):
                return
        record(ours, run_our_long_pass(*works, args), number)
        for peer in running:
            record(peer, run_long_pass(peer, *works, args.threads), number)


def best_of_each_file(peers: list[Contender], work: Work) -> list[Contender]:
    """Each program and file under its best settings for this work, the fastest first."""
    best: dict[tuple[str, Path], Contender] = {}
    for peer in sorted((peer for peer in peers if work in peer.rates), key=lambda peer: -peer.median(work)):
        best.setdefault((peer.name, peer.model), peer)
    return list(best.values())


def bandwidth_cell(reports: list[dict[str, Any]], work: Work, limit: float) -> str:
    rows = [row for report in reports for row in report["results"]]
    used = [row["decode_gb_s"] for row in rows if (row["new_tokens"], row["depth"]) == (work.tokens, work.depth)]
    if work.kind != "Decode" or not used:
        return ""
    return f"{statistics.median(used):.1f} GB/s, {statistics.median(used) / limit:.0%}"


def megabytes(contender: Contender) -> str:
    return f"{contender.weights.stat().st_size / 1e6:,.0f}"


def cells(contender: Contender, work: Work) -> list[str]:
    rates = contender.rates[work]
    return [
        contender.name,
        contender.model.name,
        megabytes(contender),
        f"`{' '.join(contender.settings)}`" if contender.settings else "",
        f"{contender.median(work):.1f}",
        f"{min(rates):.1f} to {max(rates):.1f}",
        str(len(rates)),
    ]


def print_details(ours: Contender, peers: list[Contender], reports: list[dict[str, Any]], read: float) -> None:
    print("The ratio is ours to that row's, bold for the best peer.\n")
    print("| Work | Program | File | MB | Best settings | Tokens/s | Range | Rounds | Ratio | Read bandwidth used |")
    print("|---|---|---|--:|---|--:|--:|--:|--:|--:|")
    for work in ours.rates:
        print_row(str(work), *cells(ours, work), "", bandwidth_cell(reports, work, read))
        for rank, peer in enumerate(best_of_each_file(peers, work)):
            ratio = f"{ours.median(work) / peer.median(work):.2f}"
            print_row(str(work), *cells(peer, work), ratio if rank else f"**{ratio}**", "")


def heading(work: Work, args: argparse.Namespace) -> str:
    """The count of tokens is left out where -p or -n has only this one."""
    tokens = "" if [work.tokens] == (args.p if work.kind == "Prefill" else args.n) else f" {work.tokens:,}"
    return work.kind + tokens + (f" after {work.depth:,}" if work.depth else "")


def summary_cell(rates: list[float], rounds: int) -> str:
    median = statistics.median(rates)
    digits = 0 if median >= 100 else 1
    notes = [f"{min(rates):.{digits}f}\N{EN DASH}{max(rates):.{digits}f}"] if len(rates) > 1 else []
    if len(rates) < rounds:
        notes.append(f"{len(rates)} round{'s' * (len(rates) > 1)}")
    return f"{median:.{digits}f}" + (f" ({'; '.join(notes)})" if notes else "")


def print_summary(ours: Contender, peers: list[Contender], kls: dict[Path, float], args: argparse.Namespace) -> None:
    """The table that chart.py draws: a row for each program and file."""
    ranked = {work: best_of_each_file(peers, work) for work in ours.rates}
    print_row("Program", "File", "MB", *(["KL"] if kls else []), *(heading(work, args) for work in ranked))
    print("|---|---|" + "--:|" * (1 + bool(kls) + len(ranked)))
    for file, one in {(one.name, one.model): one for one in (ours, *peers)}.items():
        row = [one.name, one.model.name.removesuffix(".gguf"), megabytes(one)]
        row += [f"{kls[one.model]:.3f}"] if kls else []
        for work, best in ranked.items():
            found = [other.rates[work] for other in (ours, *best) if (other.name, other.model) == file]
            row.append(summary_cell(found[0], args.rounds) if found else "")
        print_row(*row)
    ratios = [
        f"{heading(work, args)}: {ours.median(work) / best[0].median(work):.2f} ({best[0].name})"
        for work, best in ranked.items()
        if best
    ]
    print(f"\nRatios to the best peer. {'. '.join(ratios)}.\n")


def main() -> None:
    args = parse_arguments()
    deadline = time.monotonic() + 60 * (args.minutes or math.inf)
    ours, short, long = checked_contenders(args)
    peers = [*short, *long]
    kls = divergences([ours, *peers], args) if args.kl else {}
    reports = run_short_rounds(ours, short, args)
    if args.long:
        run_long_rounds(ours, long, deadline, args)
    read = statistics.median(report["limits"]["read_gb_s"] for report in reports)
    gops = statistics.median(report["limits"]["int8_gops"] for report in reports)
    print(f"{reports[0]['cpu']} ({platform.machine()}, {platform.system()}), {reports[0]['isa']} kernels.")
    print(f"Threads: {args.threads}. Measured limits: {read:.1f} GB/s of reads and {gops:.0f} int8 GOPS.")
    print(f"Tokens per second: medians and ranges over {args.rounds} rounds, unless fewer are named.\n")
    print_summary(ours, peers, kls, args)
    print_details(ours, peers, reports, read)


if __name__ == "__main__":
    main()
