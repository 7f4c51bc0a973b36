"""Measure the KL divergence of model files from a reference, which runs only once for each text.

    python benchmarks/divergence.py bf16.gguf texts a.gguf b.gguf -t 2

The figures are those of `ns-perplexity --score second_half`. The folder has a file for each text, and each row of it is
a window: {"text": ...}, or {"messages": [...]} for the model's chat template. calibration_texts.py writes them.

The folder `divergence` beside the reference keeps its log-probabilities, at 2 bytes for each, and the scores. A file is
scored again when it changes. After a change to the kernels, delete the scores, which are the JSON files.
"""

import argparse
import fcntl
import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import nspeed
from nspeed.api.load import open_model_file
from nspeed.runtime.runner import SequenceInput
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

WINDOW = 512
# A logit is kept as its distance below the largest. 16 bits then reach 32 nats, past which no probability counts.
STEPS_PER_NAT = 2048

Windows = list[list[int]]


@dataclass(frozen=True)
class Score:
    """A file's means in each window of a text. The tokens of a window are not independent, but the windows are."""

    kls: list[float]
    agreements: list[float]

    @property
    def kl(self) -> float:
        return float(np.mean(self.kls))

    @property
    def top1(self) -> float:
        return float(np.mean(self.agreements))

    @property
    def stderr(self) -> float:
        return standard_error(np.array(self.kls))

    def ratio(self, other: "Score") -> tuple[float, float]:
        """This KL over the other's, and its standard error. A hard window is hard for both, so they are paired."""
        ratio = self.kl / other.kl
        return ratio, standard_error(np.array(self.kls) - ratio * np.array(other.kls)) / other.kl


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan


def tokenizer_of(model: Path) -> Tokenizer:
    with open_model_file(model) as file:
        return Tokenizer(file.metadata)


def text_files(folder: Path, names: Sequence[str] | None) -> list[Path]:
    found = {path.stem: path for path in sorted(folder.glob("*.jsonl"))}
    if not found:
        sys.exit(f"Error: {folder} has no .jsonl files. Write them with calibration_texts.py.")
    if missing := set(names or ()) - found.keys():
        sys.exit(f"Error: {folder} lacks {', '.join(sorted(missing))}. It has {', '.join(found)}.")
    return [found[name] for name in names or found]


def read_windows(text: Path, tokenizer: Tokenizer, length: int) -> Windows:
    windows = []
    for number, row in enumerate(map(json.loads, text.read_bytes().splitlines()), 1):
        ids = tokenizer.encode_chat(row["messages"], False) if "messages" in row else tokenizer.encode(row["text"])
        if len(ids) < length:
            sys.exit(f"Error: row {number} of {text} has {len(ids)} tokens, and a window takes {length}. Lengthen it.")
        windows.append(ids[:length])
    return windows


def scored_tokens(window: list[int]) -> int:
    return len(window) - 1 - len(window) // 2


def second_halves(path: Path, windows: Windows, threads: int | None, memory_dtype: str) -> Iterator[np.ndarray]:
    """Each window's logits for the tokens of its second half, less the largest of each row."""
    with nspeed.load(path, threads=threads, memory_dtype=memory_dtype) as model:
        for window in windows:
            logits = np.empty((scored_tokens(window), model.vocab_size), np.float32)
            sequence = model.engine.new_sequence()
            model.engine.step([SequenceInput(sequence, window[:-1], len(logits), remaining=1)], logits)
            sequence.release()
            logits -= logits.max(axis=1, keepdims=True)
            yield logits


def compared(kept: np.ndarray, logits: np.ndarray) -> tuple[float, bool]:
    """One token's KL divergence, and whether both models like the same token best."""
    exact = kept * np.float32(-1 / STEPS_PER_NAT)
    weights = np.exp(exact)
    total, other_total = weights.sum(dtype=np.float64), np.exp(logits).sum(dtype=np.float64)
    gap = (weights * (exact - logits)).sum(dtype=np.float64) / total
    return gap + np.log(other_total / total), kept[logits.argmax()] == 0


def identity(path: Path, *more: object) -> str:
    status = path.stat()
    return hashlib.sha256(repr((status.st_size, status.st_mtime_ns, more)).encode()).hexdigest()[:12]


class Reference:
    """What an unquantized model predicts on one text."""

    def __init__(self, model: Path, text: Path, windows: Windows, threads: int | None) -> None:
        self._model, self._text, self._windows, self._threads = model, text, windows, threads
        self._folder = model.parent / "divergence" / f"{text.stem}-{identity(model, windows)}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def distances(self) -> np.ndarray:
        path, partial = self._folder / "reference.npy", self._folder / "partial.npy"
        # Another process may be at the same work, and waiting for it costs less than repeating it.
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                print(f"Running {self._model} on {self._text.stem}", file=sys.stderr)
                # Only the likeliest token may round to 0, so that top-1 agreement is exact.
                steps = [
                    np.where(logits < 0, np.rint(logits * -STEPS_PER_NAT).clip(1, 65535), 0).astype(np.uint16)
                    for logits in second_halves(self._model, self._windows, self._threads, "f32")
                ]
                np.save(partial, steps)
                partial.replace(path)
        return np.load(path, mmap_mode="r").view(np.ndarray)

    def score(self, file: Path) -> Score:
        return self.score_logits(file, lambda windows: second_halves(file, windows, self._threads, "auto"))

    def score_logits(self, file: Path, run: Callable[[Windows], Iterator[np.ndarray]], *settings: str) -> Score:
        """`run` may be another program. It gives what `second_halves` does, from `file` and under these settings."""
        path = self._folder / f"{file.stem}-{identity(file, *settings)}.json"
        if not path.exists():
            distances, means = self.distances(), []
            print(f"Scoring {file} on {self._text.stem}", file=sys.stderr)
            for kept, logits in zip(distances, run(self._windows), strict=True):
                if kept.shape != logits.shape:
                    sys.exit(f"Error: {file} and {self._model} have different vocabularies. Name its own reference.")
                means.append(np.mean(list(map(compared, kept, logits)), axis=0))
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(np.transpose(means).tolist()))
            partial.replace(path)
        return Score(*json.loads(path.read_text()))


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an unquantized GGUF file")
    parser.add_argument("texts", type=Path, help="the folder of texts")
    parser.add_argument("--only", type=lambda names: names.split(","), metavar="TEXT,...", help="score only these")
    parser.add_argument("-c", "--ctx_size", type=int, default=WINDOW, help="tokens in a window")
    parser.add_argument("-t", "--threads", type=int, default=2)


def references(args: argparse.Namespace) -> dict[str, Reference]:
    tokenizer = tokenizer_of(args.model)
    return {
        text.stem: Reference(args.model, text, read_windows(text, tokenizer, args.ctx_size), args.threads)
        for text in text_files(args.texts, args.only)
    }


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def geometric_mean(values: Sequence[float]) -> float:
    """Texts differ severalfold in KL, and this mean gives each the same say."""
    return float(np.prod(values) ** (1 / len(values)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_text_flags(parser)
    parser.add_argument("files", nargs="*", type=Path, help="with none, only the reference runs")
    args = parser.parse_intermixed_args()
    if missing := [str(path) for path in (args.model, *args.files) if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    texts = references(args)
    for reference in texts.values():
        reference.distances()
    if args.files:
        print_heading("File", "MB", *texts, "Geometric mean", "Top-1")
    for file in args.files:
        scores = [reference.score(file) for reference in texts.values()]
        print_row(
            file.name,
            f"{file.stat().st_size / 1e6:.1f}",
            *(f"{score.kl:.4f} ± {score.stderr:.4f}" for score in scores),
            f"{geometric_mean([score.kl for score in scores]):.4f}",
            f"{np.mean([score.top1 for score in scores]):.1%}",
        )


if __name__ == "__main__":
    main()
