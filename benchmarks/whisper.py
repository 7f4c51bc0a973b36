"""Time Whisper at int8 against CTranslate2, or measure its peak memory at two lengths of audio. Prints Markdown.

    ct2-transformers-converter --model openai/whisper-small --quantization int8 --output_dir small-ct2
    python benchmarks/whisper.py -m whisper-small-int8.gguf --audio talk.wav --ctranslate2 small-ct2
    python benchmarks/whisper.py -m whisper-small-int8.gguf --audio talk.wav --memory

A run goes from a file of at most 30 s to its English text. CTranslate2 reads no audio, so it is given our features and
our tokenizer, inside its time. A shared machine's speed drifts, so the two take turns, and a ratio is the median of the
rounds' ratios.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import nspeed
from nspeed.media import audio
from nspeed.runtime.whisper.features import Spectrogram
from nspeed.utils.system import cpu_name

RATE = 16000


def peer(folder: str, model: nspeed.Model, path: str) -> Callable[[int], str]:
    import ctranslate2

    whisper = ctranslate2.models.Whisper(folder, compute_type="int8", intra_threads=model.engine.threads)
    settings = model.speech.settings
    task = [settings.languages["en"], settings.tasks["transcribe"]] if settings.languages else []
    prompt = [model.engine.encoder.start_token, *task, settings.no_timestamps]

    def transcribe(beams: int) -> str:
        with closing(Spectrogram(path, settings)) as sound:
            if sound.frames > settings.window_frames:
                sys.exit(f"{path} is longer than one window, and CTranslate2 has no loop over windows.")
            features = ctranslate2.StorageView.from_array(np.ascontiguousarray(sound.window(0).T[None]))
        (result,) = whisper.generate(features, [prompt], beam_size=beams)
        return model.tokenizer.decode(result.sequences_ids[0], skip_special_tokens=True).strip()

    return transcribe


def own(model: nspeed.Model, path: str, beams: int) -> str:
    return model.generate(audio=path, language="en", num_beams=beams).text


def compare(args: argparse.Namespace) -> None:
    clock = time.process_time if args.cpu_time else time.perf_counter
    with nspeed.load(args.model, threads=args.threads) as model:
        runs = {"nspeed": partial(own, model, args.audio), "CTranslate2": peer(args.ctranslate2, model, args.audio)}
        print(f"{model.path.name} on {cpu_name()}, {model.engine.isa}, {model.engine.threads} threads\n")
        for run in list(runs.values()) * args.warmups:
            run(1)
        print("| Beams | nspeed, s | CTranslate2, s | Speed ratio |\n|--:|--:|--:|--:|")
        for beams in args.beams:
            seconds: dict[str, list[float]] = {name: [] for name in runs}
            for turn in range(args.rounds):
                for name in list(runs)[:: -1 if turn % 2 else 1]:
                    time.sleep(0.3)  # The other's threads spin for a while after its run.
                    started = clock()
                    text = runs[name](beams)
                    seconds[name].append(clock() - started)
                    print(f"{name}, {beams} beams, {seconds[name][-1]:.2f} s: {text}", file=sys.stderr)
            ours, theirs = seconds.values()
            ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
            cells = " | ".join(f"{statistics.median(values):.2f}" for values in (ours, theirs, ratios))
            print(f"| {beams} | {cells} ({min(ratios):.2f} to {max(ratios):.2f}) |", flush=True)


def memory(args: argparse.Namespace) -> None:
    """The recording is repeated to each length, and each is transcribed by a process of its own."""
    import soundfile

    samples = audio.read(args.audio, RATE)
    print("| Audio, s | Time, s | Peak RSS, MB |\n|--:|--:|--:|")
    for minutes in args.minutes:
        with tempfile.TemporaryDirectory() as folder:
            soundfile.write(path := Path(folder, "long.wav"), np.resize(samples, round(60 * minutes * RATE)), RATE)
            command = [sys.executable, "-m", "nspeed", "bench", "-m", args.model, "--audio", str(path), "--json"]
            command += ["--num_iter", "1", "--num_warmup", "0", *(["-t", str(args.threads)] if args.threads else [])]
            (row,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["results"]
        print(f"| {row['audio_s']:.0f} | {row['total_s']:.1f} | {row['peak_rss_mb']:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--audio", required=True)
    parser.add_argument("-t", "--threads", type=int)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--ctranslate2", metavar="FOLDER", help="The same model, converted for CTranslate2.")
    mode.add_argument("--memory", action="store_true")
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warmups", type=int, default=1)
    parser.add_argument("--cpu_time", action="store_true", help="Count CPU seconds, for one thread on a busy machine.")
    args = parser.parse_args()
    (memory if args.memory else compare)(args)


if __name__ == "__main__":
    main()
