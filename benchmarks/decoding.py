"""Measure what each way of decoding costs against greedy search, and what each cache type costs. Prints Markdown.

    python benchmarks/decoding.py modes -m model-int4-g128.gguf
    python benchmarks/decoding.py cache -m model-int4-g128.gguf --text wiki.test.raw

A shared machine's speed drifts, so the contenders take turns, and a ratio is the median of the rounds' ratios.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import nspeed
from nspeed.runtime.cache.cache_type import CACHE_TYPES
from nspeed.utils.system import cpu_name

FREE_TEXT = "Write a long story about a lighthouse keeper who finds something strange on the beach."

SAMPLE = {"do_sample": True, "seed": 0, "temperature": 0.8, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
SEARCHES = {
    "4 beams": {"num_beams": 4},
    "Sampling, top-k 50 and top-p 0.95": SAMPLE | {"top_k": 50, "top_p": 0.95},
    "Sampling, top-p 0.95 alone": SAMPLE | {"top_k": 0, "top_p": 0.95},
    "Sampling, no filter": SAMPLE | {"top_k": 0},
    "Contrastive, 4 candidates": {"penalty_alpha": 0.6, "top_k": 4},
}


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n", flush=True)


def describe(model: nspeed.Model) -> None:
    print(f"{model.path.name} on {cpu_name()}, {model.engine.isa}, {model.engine.threads} threads")


def take_turns(
    model: nspeed.Model, text: str, contenders: dict[str, dict[str, Any]], rounds: int, **common: Any
) -> dict[str, list[nspeed.Result]]:
    prompt: Any = [{"role": "user", "content": text}] if model.tokenizer.chat_template else text
    results: dict[str, list[nspeed.Result]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(model.generate(prompt, ignore_generation_config=True, **common | contenders[name]))
    return results


def token_seconds(result: nspeed.Result) -> float:
    """The first token comes from the prompt's step."""
    return result.timings.decode_s / max(1, len(result.token_ids) - 1)


def milliseconds(results: Sequence[nspeed.Result]) -> str:
    return f"{1000 * statistics.median(map(token_seconds, results)):.2f}"


def ratio(above: Sequence[nspeed.Result], below: Sequence[nspeed.Result]) -> str:
    ratios = [token_seconds(one) / token_seconds(other) for one, other in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def modes(args: argparse.Namespace) -> None:
    with nspeed.load(args.model, threads=args.threads, prefix_cache=False) as model:
        describe(model)
        model.generate(FREE_TEXT, num_beams=4, max_new_tokens=40)  # Touches the weights, and makes the pages.

        # A whole page of tokens, because what a beam's fork copies depends on where in the page it is.
        contenders = {"Greedy": {}, **SEARCHES}
        runs = take_turns(model, FREE_TEXT, contenders, args.rounds, max_new_tokens=33, eos_token_id=[], draft="off")
        rows = [[name, milliseconds(results), ratio(results, runs["Greedy"])] for name, results in runs.items()]
        table(["Search", "ms per step", "Greedy steps"], rows)


def cache(args: argparse.Namespace) -> None:
    text = args.text.read_text(encoding="utf-8")[: 16 * args.depth]
    with ExitStack() as stack:
        runs, logits = {}, {}
        for name in CACHE_TYPES:
            model = stack.enter_context(nspeed.load(args.model, threads=args.threads, memory_dtype=name))
            if not runs:
                describe(model)
            ids = model.tokenizer.encode(text)[: args.depth]
            if len(ids) < args.depth:
                raise SystemExit(f"{args.text} has {len(ids)} tokens, and --depth is {args.depth}.")
            runs[name] = model.engine, model.engine.new_sequence()
            logits[name] = model.engine.extend(runs[name][1], ids, logits=min(256, args.depth))

        # The last tokens are run again, one a step, so the model needs no context beyond the depth.
        laps: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(args.rounds):
            for name, (engine, sequence) in runs.items():
                sequence.truncate(max(0, args.depth - 16))
                for token in ids[sequence.length :]:
                    start = time.perf_counter()
                    engine.extend(sequence, [token])
                    laps[name].append(time.perf_counter() - start)

        rows = []
        for name, (engine, sequence) in runs.items():
            pairs = zip(
                *(log_softmax(np.array(logits[one], np.float64), axis=-1) for one in ("f32", name)), strict=True
            )
            divergence = statistics.mean(float((np.exp(exact) * (exact - found)).sum()) for exact, found in pairs)
            same = np.mean(logits[name].argmax(axis=1) == logits["f32"].argmax(axis=1))
            megabytes = len(sequence.block_table) * engine.pages.page_bytes / 1e6
            rate = 1 / statistics.median(laps[name])
            rows.append([name, f"{megabytes:.0f}", f"{divergence:.5f}", f"{same:.1%}", f"{rate:.1f}"])
        table(["Cache", "MB", "KL from f32", "Same top token", f"Decode tokens/s at {args.depth}"], rows)
        print(f"\nKL and the top token are over the last {len(logits['f32'])} positions.")


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("-m", "--model", type=Path, required=True)
    common.add_argument("-t", "--threads", type=int)
    common.add_argument("-r", "--rounds", type=int, default=5)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("modes", parents=[common], help="beams and sampling against greedy search")
    part.set_defaults(run=modes)
    part = parts.add_parser("cache", parents=[common], help="each cache type's KL and decode speed")
    part.add_argument("--text", type=Path, required=True, help="a UTF-8 file of prose")
    part.add_argument("--depth", type=int, default=2048)
    part.set_defaults(run=cache)
    args = parser.parse_args()
    try:
        args.run(args)
    except (nspeed.Error, OSError) as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
