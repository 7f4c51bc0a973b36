"""Compare calibrated files with llama.cpp's, which get an importance matrix from the same windows of text.

    python benchmarks/calibration.py f32.gguf --llama_cpp llama.cpp/build/bin --calib wiki.valid.raw \\
        --types IQ4_NL Q5_K_M --gptq Q4_0 --dataset wiki.test.raw code.txt --plot calibration.png

For each of `--types`, method best fills the size of llama.cpp's file. For each of `--gptq`, method gptq writes the same
ggml type. The work folder keeps every file, so use a new one for another model or other calibration settings.
"""

import argparse
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from peers import finished

import nspeed
from nspeed.api.load import open_model_file
from nspeed.quantize.calibration.text import read_windows
from nspeed.quantize.options import USUAL_LENGTH, QuantizeOptions
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

PEER, BEST, GPTQ = "llama.cpp with an importance matrix", "nspeed, method best", "nspeed, method gptq"


@dataclass
class Row:
    maker: str
    kind: str
    path: Path
    kl: dict[str, float] = field(default_factory=dict)

    @property
    def megabytes(self) -> float:
        return self.path.stat().st_size / 1e6


def importance_matrix(args: argparse.Namespace) -> Path:
    path, text = args.work / "imatrix.gguf", args.work / "windows.txt"
    if not path.exists():
        with open_model_file(args.model) as file:
            tokenizer = Tokenizer(file.metadata)
        # Joining the windows can merge tokens, so one more makes sure that the last one is whole.
        options = QuantizeOptions().updated({"calib": args.calib, "calib_iters": args.calib_iters})
        windows = read_windows(options, tokenizer, USUAL_LENGTH)
        text.write_text("".join(map(tokenizer.decode, [*windows, windows[0]])))
        flags = ["-c", USUAL_LENGTH, "--chunks", args.calib_iters, "-t", args.threads, "--no-ppl", "-o", path]
        finished([str(word) for word in (args.llama_cpp / "llama-imatrix", "-m", args.model, "-f", text, *flags)])
    return path


def peer_file(args: argparse.Namespace, kind: str) -> Row:
    path = args.work / f"llama-{kind}.gguf"
    if not path.exists():
        words = ["--imatrix", importance_matrix(args), args.model, path, kind, args.threads]
        finished([str(word) for word in (args.llama_cpp / "llama-quantize", *words)])
    return Row(PEER, kind, path)


def our_file(args: argparse.Namespace, peer: Row, maker: str) -> Row:
    method = "best" if maker == BEST else "gptq"
    path = args.work / f"{method}-{peer.kind}.gguf"
    if not path.exists():
        size = {"target_size": peer.path.stat().st_size} if maker == BEST else {"precision": peer.kind}
        options = {"calib": args.calib, "calib_iters": args.calib_iters, "threads": args.threads, **size}
        started = time.perf_counter()
        nspeed.quantize_model(args.model, path, method=method, save_recipe=path.with_suffix(".json"), **options)
        print(f"Wrote {path} in {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return Row(maker, peer.kind, path)


def plot(rows: list[Row], dataset: str, title: str, path: Path) -> None:
    figure = Figure((7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for maker, style in ((PEER, "o-"), (BEST, "s-"), (GPTQ, "^")):
        if line := sorted((row.megabytes, row.kl[dataset], row.kind) for row in rows if row.maker == maker):
            axes.plot([point[0] for point in line], [point[1] for point in line], style, label=maker)
            for size, kl, kind in line if maker == PEER else ():
                axes.annotate(kind, (size, kl), (5, 4), textcoords="offset points", size=8)
    axes.set(xlabel="File size, MB", ylabel="KL divergence from f32 (lower is better)", yscale="log", title=title)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.93")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=lambda name: Path(name).resolve(), help="an unquantized GGUF file")
    parser.add_argument("--llama_cpp", type=Path, required=True, help="has llama-imatrix and llama-quantize")
    parser.add_argument("--calib", required=True)
    parser.add_argument("--calib_iters", type=int, default=QuantizeOptions.calib_iters)
    parser.add_argument("--types", nargs="*", default=[])
    parser.add_argument("--gptq", nargs="*", default=[])
    parser.add_argument("--dataset", nargs="*", default=[], help="the first is plotted")
    parser.add_argument("--chunks", type=int, default=8, help="windows of 512 tokens per data set")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work", type=lambda name: Path(name).resolve(), default="calibration")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.plot and not args.dataset:
        parser.error("--plot needs a --dataset")
    args.work.mkdir(parents=True, exist_ok=True)

    rows = []
    for kind in dict.fromkeys([*args.types, *args.gptq]):
        rows.append(peer := peer_file(args, kind))
        rows += [
            our_file(args, peer, maker) for maker, kinds in ((BEST, args.types), (GPTQ, args.gptq)) if kind in kinds
        ]
    for dataset in args.dataset:
        options = {"chunks": args.chunks, "score": "second_half", "reference": args.model, "threads": args.threads}
        for row, result in zip(rows, nspeed.perplexity([row.path for row in rows], dataset, **options), strict=True):
            row.kl[dataset] = result.kl

    print("| Type | Made by | MB |", *(f"{Path(name).name} |" for name in args.dataset))
    print("|---|---|--:|" + "--:|" * len(args.dataset))
    for row in rows:
        print(f"| {row.kind} | {row.maker} | {row.megabytes:.1f} |", *(f"{kl:.4f} |" for kl in row.kl.values()))
    if args.plot:
        plot(rows, args.dataset[0], f"{args.model.stem} on {Path(args.dataset[0]).name}", args.plot)


if __name__ == "__main__":
    main()
