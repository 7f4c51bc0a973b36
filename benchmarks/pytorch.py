"""Compare prefill in fp32 and bf16 arithmetic with transformers on PyTorch in the same type. Prints Markdown.

    python benchmarks/pytorch.py HuggingFaceTB/SmolLM2-1.7B-Instruct model-int4-fp32.gguf model-int4-bf16.gguf

Each file counts with the compute type of most of its matrices. Both sides compute only the last token's logits.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import nspeed
from nspeed.api.load import open_model_file
from nspeed.utils.system import cpu_name, default_threads

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def compute_type(path: Path) -> str:
    with open_model_file(path) as file:
        kind = statistics.mode(weight.format.compute for weight in file.weights.values() if len(weight.shape) == 2)
    if kind not in TYPES:
        raise SystemExit(f"Error: {path} computes in {kind}. Quantize it with --compute_dtype fp32 or bf16.")
    return kind


def rate(run: Callable[[list[int]], object], ids: list[int]) -> float:
    start = time.perf_counter()
    run(ids)
    return len(ids) / (time.perf_counter() - start)


def race(path: Path, kind: str, args: argparse.Namespace) -> list[float]:
    """Our median rate, then PyTorch's. The first round only warms up."""
    reference = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=TYPES[kind])
    with nspeed.load(path, threads=args.threads, prefix_cache=False) as model, torch.inference_mode():
        runs = [
            lambda ids: model.generate(ids, max_new_tokens=1),
            lambda ids: reference(torch.tensor([ids]), logits_to_keep=1),
        ]
        prompts = [random.choices(range(model.engine.vocab_size), k=args.p) for _ in range(1 + args.rounds)]
        rounds = [[rate(run, ids) for run in runs] for ids in prompts]
    return [statistics.median(rates) for rates in zip(*rounds[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a hub id or a folder")
    parser.add_argument("files", type=Path, nargs="+", help="our files of that model")
    parser.add_argument("-p", type=int, default=512, help="prompt tokens (default: 512)")
    parser.add_argument("-t", "--threads", type=int, default=default_threads(), help="default: physical cores")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    args = parser.parse_args()
    kinds = [compute_type(path) for path in args.files]
    torch.set_num_threads(args.threads)
    print(f"{cpu_name()}, {args.threads} threads, PyTorch {torch.__version__}, {args.p} tokens.\n")
    print("| File | MB | Compute | nspeed | PyTorch | Ratio |\n|---|--:|---|--:|--:|--:|")
    for path, kind in zip(args.files, kinds, strict=True):
        ours, theirs = race(path, kind, args)
        size = path.stat().st_size / 1e6
        print(f"| {path.name} | {size:,.0f} | {kind} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
