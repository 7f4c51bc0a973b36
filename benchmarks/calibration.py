"""Compare ns-quantize's files with llama.cpp's calibrated ones: size, KL divergence on each text, and the cost to make.

    python benchmarks/calibration.py bf16.gguf texts --llama_cpp llama.cpp/build/bin --calib wiki.valid.raw \\
        --rows default best smaller int3 int5

calibration_texts.py writes the texts. llama.cpp's importance matrix comes from windows spread evenly over `--calib`.
A row may name another of llama.cpp's types to compare with, as in best:Q5_K_M or gptq:Q4_0.

The work folder keeps every file with what it cost, and only missing ones are made, so delete a file to make it again.
Scores are kept as divergence.py describes.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from divergence import Score, add_text_flags, geometric_mean, print_heading, print_row, references, tokenizer_of
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

PEER = "llama.cpp"
PEER_WINDOWS = 16
USUAL_TYPE = "IQ4_XS"
SMALLER = 0.89
# Each row's flags, and llama.cpp's best type of about that size. `size` is the bytes of that type's file.
ROWS = {
    "default": ("--weight_dtype int4 --group_size 128", USUAL_TYPE),
    "rtn": ("--weight_dtype int4 --group_size 128 --method rtn", USUAL_TYPE),
    "best": ("--method best --target_size {size}", USUAL_TYPE),
    "best_calib": ("--method best --target_size {size} --calib {calib}", USUAL_TYPE),
    "smaller": ("--target_size {smaller}", USUAL_TYPE),
    "int3": ("--weight_dtype int3 --group_size 128", "IQ3_XS"),
    "int5": ("--weight_dtype int5 --group_size 128", "Q5_K_S"),
    "gptq": ("--method gptq --precision {kind} --calib {calib}", "Q4_0"),
}


@dataclass
class Row:
    name: str
    kind: str  # The type of the llama.cpp file that it is compared with.
    path: Path
    steps: list[Path]  # The files whose costs add up to this one's.
    scores: dict[str, Score] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.path.stat().st_size


def cost_file(path: Path) -> Path:
    return path.with_suffix(".cost.json")


def make(path: Path, *command: object) -> None:
    """Run the command that writes `path`, and keep its CPU time and peak memory."""
    # llama.cpp writes in place, so only the record of the cost shows that a file is whole.
    if path.exists() and cost_file(path).exists():
        return
    cost_file(path).unlink(missing_ok=True)
    words = list(map(str, command))
    print(shlex.join(words), file=sys.stderr)
    with subprocess.Popen(words, stdout=sys.__stderr__) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Error: {shlex.join(words)} exited with {os.waitstatus_to_exitcode(status)}.")
    cost = {"user": usage.ru_utime, "system": usage.ru_stime, "peak_kib": usage.ru_maxrss}
    cost_file(path).write_text(json.dumps(cost))


def importance_matrix(args: argparse.Namespace) -> Path:
    path, text = args.work / "imatrix.gguf", args.work / "windows.txt"
    if not text.exists():
        tokenizer = tokenizer_of(args.model)
        ids = tokenizer.encode(args.calib.read_text(encoding="utf-8"), False)
        stride = len(ids) // PEER_WINDOWS
        if stride < args.ctx_size:
            sys.exit(f"Error: {args.calib} has {len(ids)} tokens, too few for {PEER_WINDOWS} windows. Use more text.")
        windows = [ids[index * stride :][: args.ctx_size] for index in range(PEER_WINDOWS)]
        # Joining the windows can merge tokens, so one more makes sure that the last one is whole.
        text.write_text("".join(map(tokenizer.decode, [*windows, windows[0]])), encoding="utf-8")
    flags = ["-c", args.ctx_size, "--chunks", PEER_WINDOWS, "-t", args.threads, "--no-ppl", "-o", path]
    make(path, args.llama_cpp / "llama-imatrix", "-m", args.peer_model, "-f", text, *flags)
    return path


def peer_file(args: argparse.Namespace, kind: str) -> Row:
    path, matrix = args.work / f"llama-{kind}.gguf", importance_matrix(args)
    make(path, args.llama_cpp / "llama-quantize", "--imatrix", matrix, args.peer_model, path, kind, args.threads)
    return Row(PEER, kind, path, [matrix, path])


def our_file(args: argparse.Namespace, name: str, peer: Row) -> Row:
    path = args.work / f"{name}-{peer.kind}.gguf"
    values = {"size": peer.size, "smaller": int(SMALLER * peer.size), "calib": args.calib, "kind": peer.kind.lower()}
    flags = [word.format_map(values) for word in ROWS[name][0].split()]
    program = Path(sysconfig.get_path("scripts"), "ns-quantize")
    make(path, program, args.model, "--out_file", path, "--nthread", args.threads, *flags)
    return Row(name, peer.kind, path, [path])


def cost_cells(row: Row) -> list[str]:
    if not all(cost_file(step).exists() for step in row.steps):
        return ["", ""]
    costs = [json.loads(cost_file(step).read_text()) for step in row.steps]
    seconds = sum(cost["user"] + cost["system"] for cost in costs)
    return [f"{seconds:,.0f}", f"{max(cost['peak_kib'] for cost in costs) * 1024 / 1e9:.2f}"]


def print_tables(rows: list[Row], peers: dict[str, Row]) -> None:
    texts = list(rows[0].scores)
    print_heading("KL divergence", "MB", *texts, *(["Top-1"] if texts else []), "CPU seconds", "Peak GB")
    for row in rows:
        scores = row.scores.values()
        cells = [f"{score.kl:.4f}" for score in scores]
        cells += [f"{sum(score.top1 for score in scores) / len(scores):.1%}"] if texts else []
        name = f"{PEER} {row.kind}" if row.name == PEER else row.name
        print_row(name, f"{row.size / 1e6:,.1f}", *cells, *cost_cells(row))
    if not texts:
        return
    print()
    print_heading("Ratio ± standard error", "Size", *texts, "Geometric mean")
    for row in rows:
        if (peer := peers[row.kind]) is not row:
            ratios = [row.scores[text].ratio(peer.scores[text]) for text in texts]
            print_row(
                f"{row.name} to {row.kind}",
                f"{row.size / peer.size:.4f}",
                *(f"{ratio:.2f} ± {error:.2f}" for ratio, error in ratios),
                f"{geometric_mean([ratio for ratio, _ in ratios]):.2f}",
            )


def plot(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure((7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(row.name for row in rows):
        line = sorted((row for row in rows if row.name == name), key=lambda row: row.size)
        points = [(row.size / 1e6, geometric_mean([score.kl for score in row.scores.values()])) for row in line]
        axes.plot(*zip(*points, strict=True), "o-" if name == PEER else "s-", label=name)
        for row, point in zip(line, points, strict=True) if name == PEER else ():
            axes.annotate(row.kind, point, (5, 4), textcoords="offset points", size=8)
    axes.set(xlabel="File size, MB", ylabel="KL divergence (lower is better)", yscale="log", title=title)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.93")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def row_and_type(word: str) -> tuple[str, str]:
    name, _, kind = word.partition(":")
    if name not in ROWS:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(ROWS)}")
    return name, kind.upper() or ROWS[name][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_text_flags(parser)
    parser.add_argument("--llama_cpp", type=Path, required=True, help="has llama-imatrix and llama-quantize")
    parser.add_argument("--peer_model", type=Path, help="the model in the type that llama.cpp runs fastest")
    parser.add_argument("--calib", type=Path, required=True, help="a text file")
    parser.add_argument("--rows", nargs="*", type=row_and_type, default=[("default", USUAL_TYPE)], help=", ".join(ROWS))
    parser.add_argument("--files", nargs="+", type=Path, default=[], help=f"others to compare with {USUAL_TYPE}")
    parser.add_argument("--work", type=Path, help="the model's folder by default")
    parser.add_argument("--no_scores", action="store_true", help="only make the files")
    parser.add_argument("--plot", type=Path, help="draws the geometric mean over the texts")
    args = parser.parse_args()
    if missing := [str(path) for path in (args.model, args.calib, *args.files) if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    if not args.rows and not args.files:
        parser.error("there is nothing to compare: give --rows or --files")
    if args.plot and args.no_scores:
        parser.error("--plot needs the scores: leave out --no_scores")
    # llama-quantize takes a path that starts with a digit for the number of a type.
    args.work = (args.work or args.model.parent).resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    args.peer_model = args.peer_model or args.model
    texts = {} if args.no_scores else references(args)

    # A child's peak memory starts at its parent's, so every file is made before any model is loaded here.
    kinds = [kind for _, kind in args.rows] + [USUAL_TYPE] * len(args.files)
    peers = {kind: peer_file(args, kind) for kind in kinds}
    rows = [*peers.values(), *(our_file(args, name, peers[kind]) for name, kind in args.rows)]
    rows += [Row(path.stem, USUAL_TYPE, path, [path]) for path in args.files]
    rows.sort(key=lambda row: kinds.index(row.kind))
    for row in rows:
        row.scores = {name: reference.score(row.path) for name, reference in texts.items()}
    print_tables(rows, peers)
    if args.plot:
        plot(rows, f"{args.model.stem} on {', '.join(texts)}", args.plot)


if __name__ == "__main__":
    main()
