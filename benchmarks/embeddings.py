"""Time an embedder on passages of mixed lengths, against other runtimes. Prints Markdown.

    python benchmarks/embeddings.py -m minilm-int8.gguf --checkpoint sentence-transformers/all-MiniLM-L6-v2 \\
        --text wiki.test.raw --onnx minilm-int8.onnx --openvino minilm-int8.xml --llama_cpp minilm-q8_0.gguf -t 2

A run goes from the texts to their vectors. The passages are lines of --text, and each runtime cuts them at the model's
limit. They come in runs of 8 of nearly one length, so that the runtimes that sort and pad waste as little as they would
on a large corpus. Those get the batch size that a first pass finds the quickest. --onnx and --openvino take the bare
transformer of a model that pools by the mean, and --llama_cpp needs the package llama-cpp-python. Each may be repeated.
The cosine is the least of any passage, with sentence-transformers' vector. The runtimes take turns, and a ratio is the
median of the rounds' ratios.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import nspeed
from nspeed.utils.system import cpu_name

Embed = Callable[[list[str]], np.ndarray]
RUN = 8


def passages(path: str, count: int, tokens: Callable[[str], int]) -> list[str]:
    """Runs at evenly spaced quantiles of the lines' lengths, in order of length. Headings are left out."""
    lines = (line.strip() for line in Path(path).read_text().splitlines())
    by_length = sorted((line for line in lines if line and not line.startswith("=")), key=tokens)
    runs = -(-count // RUN)
    return [text for run in range(runs) for text in by_length[len(by_length) * (2 * run + 1) // (2 * runs) :][:RUN]]


def padded(reference, run: Callable[[dict[str, np.ndarray]], np.ndarray], batch: int, texts: list[str]) -> np.ndarray:
    """Mean pooling of a transformer's states."""
    ids = reference.tokenizer(texts, truncation=True, max_length=reference.max_seq_length)["input_ids"]
    order = np.argsort([len(one) for one in ids])
    vectors = {}
    for chosen in np.split(order, range(batch, len(order), batch)):
        tokens = np.full((len(chosen), len(ids[chosen[-1]])), reference.tokenizer.pad_token_id)
        mask = np.zeros_like(tokens)
        for row, index in enumerate(chosen):
            tokens[row, : len(ids[index])], mask[row, : len(ids[index])] = ids[index], 1
        states = run({"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)})
        vectors |= {index: states[row, : len(ids[index])].mean(0) for row, index in enumerate(chosen)}
    return np.stack([vectors[index] for index in range(len(texts))])


def onnx_runtime(path: str, threads: int) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]
    return lambda feeds: session.run(None, {name: feeds[name] for name in names})[0]


def openvino(path: str, threads: int) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    os.environ["CI"] = "true"  # This turns its telemetry off.
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": threads})
    names = [one.get_any_name() for one in model.inputs]
    return lambda feeds: model({name: feeds[name] for name in names})[0]


def llama_cpp(path: str, threads: int, most_tokens: int) -> Embed:
    """Its attention spans all texts of a batch, so a batch that holds just the longest text is the quickest."""
    from llama_cpp import Llama

    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), most_tokens)
    model = Llama(path, embedding=True, n_threads=threads, n_threads_batch=threads, verbose=False, **sizes)
    return lambda texts: np.array(model.embed(texts))


def timed(embed: Embed, texts: list[str], clock: Callable[[], float]) -> tuple[float, np.ndarray]:
    time.sleep(0.2)  # Another's threads spin for a while after its run.
    started = clock()
    vectors = embed(texts)
    return clock() - started, vectors


def quickest(embed: Callable[[int, list[str]], np.ndarray], texts: list[str], clock: Callable[[], float]) -> int:
    trial = texts[len(texts) // RUN // 2 * RUN :][:RUN]
    embed(1, trial[:1])
    return min((1, RUN // 2, RUN), key=lambda batch: timed(partial(embed, batch), trial, clock)[0])


def runtimes(args: argparse.Namespace, texts: list[str], clock: Callable[[], float]) -> dict[str, Embed]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(args.threads)
    reference = SentenceTransformer(args.checkpoint, device="cpu")
    batched = {"sentence-transformers, f32": lambda batch, texts: reference.encode(texts, batch_size=batch)}
    for name, runtime, paths in (("ONNX Runtime", onnx_runtime, args.onnx), ("OpenVINO", openvino, args.openvino)):
        for path in paths:
            batched[f"{name}, {Path(path).name}"] = partial(padded, reference, runtime(path, args.threads))
    found: dict[str, Embed] = {}
    for path in args.model:
        found[f"nspeed, {Path(path).name}"] = partial(nspeed.load(path, threads=args.threads).embed, truncate=True)
    for name, embed in batched.items():
        batch = quickest(embed, texts, clock)
        found[f"{name}, batches of {batch}"] = partial(embed, batch)
    for path in args.llama_cpp:
        found[f"llama.cpp, {Path(path).name}"] = llama_cpp(path, args.threads, reference.max_seq_length)
    return found


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", action="append", required=True, help="The first is the one in the ratios.")
    parser.add_argument("--checkpoint", required=True, help="The same model for sentence-transformers.")
    parser.add_argument("--text", required=True)
    for peer in ("--onnx", "--openvino", "--llama_cpp"):
        parser.add_argument(peer, metavar="FILE", action="append", default=[])
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu_time", action="store_true", help="Count CPU seconds, for one thread on a busy machine.")
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)  # The tokenizers library's.
    clock = time.process_time if args.cpu_time else time.perf_counter
    with nspeed.load(args.model[0], threads=1) as model:
        texts = passages(args.text, args.texts, lambda text: len(model.tokenizer.encode(text)))
        tokens = [min(len(model.tokenizer.encode(text)), model.context_length) for text in texts]
    runs = runtimes(args, texts, clock)
    random.Random(0).shuffle(texts)

    rates: dict[str, list[float]] = {name: [] for name in runs}
    vectors = {}
    for run in runs.values():
        run(texts[:2])
    for turn in range(args.rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            seconds, found = timed(runs[name], texts, clock)
            rates[name].append(len(texts) / seconds)
            vectors[name] = found / np.linalg.norm(found, axis=1, keepdims=True)
            print(f"Round {turn + 1}, {name}: {rates[name][-1]:.1f} texts/s", file=sys.stderr)
    print(
        f"{args.checkpoint} on {cpu_name()}, {args.threads} threads. "
        f"{len(texts)} passages of {min(tokens)} to {max(tokens)} tokens, {statistics.mean(tokens):.0f} on average.\n"
    )
    print("| Runtime | Texts/s | nspeed is | Least cosine |\n|---|--:|--:|--:|")
    ours, exact = next(iter(rates.values())), list(vectors.values())[len(args.model)]
    for name, theirs in rates.items():
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(f"| {name} | {spread(theirs, 1)} | {spread(ratios, 2)} | {(vectors[name] * exact).sum(1).min():.4f} |")


if __name__ == "__main__":
    main()
