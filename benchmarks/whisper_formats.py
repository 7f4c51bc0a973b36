"""Count the words that each weight format changes in a Whisper model's f32 transcripts. Prints Markdown.

    python benchmarks/whisper_formats.py -m openai/whisper-tiny --audio talk.wav

espeak-ng reads the passages below, and --audio adds English recordings of up to 30 s. Each is heard clean and under
seeded white noise, with greedy search. Case and punctuation do not count.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import nspeed
from nspeed.media import audio

RATE = 16000
FORMATS = ["int4:128:int8", "int8:-1:int8", "int8:32:int8", "int8:32:fp32", "fp16:0:auto"]
NOISE_DB = {"Clean": np.inf, "SNR 15 dB": 15, "SNR 5 dB": 5}
PASSAGES = {
    "en-us": "The ferry left the harbor an hour late because the fog would not lift. Most of the passengers stayed "
    "inside, drinking coffee and reading the morning paper. A boy in a yellow coat stood at the rail and counted the "
    "birds. When the island came into view, the captain thanked everyone for waiting and asked the drivers to return "
    "to their cars.",
    "en-gb": "Before you paint a room, move the furniture to the middle and cover it with an old sheet. Wash the walls "
    "with warm water, fill the holes, and let everything dry until the next day. Start with the ceiling and work "
    "toward the floor. Two thin coats look better than a thick one, and they will last for many years.",
    "en-us+f3": "Our meeting about the budget has been moved to next week, since half of the team is away. Please send "
    "me your questions before the weekend, so that I can prepare the answers. We have spent less on travel than we "
    "expected, but the new computers were more expensive, and the rent for the office goes up in the spring.",
    "en-gb-x-rp+m3": "The river rises in the mountains and flows south through forests and open fields. In summer the "
    "water is so low that children can walk across it. After the snow melts, however, it often floods the lower "
    "streets of the town. The council wants to build a higher wall, although some people would rather plant trees.",
}


def spoken(voice: str, text: str) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "155", text]
    return audio.read(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout, RATE)


def with_noise(samples: np.ndarray, snr_db: float, seed: int) -> np.ndarray:
    return samples + np.random.default_rng(seed).normal(0, samples.std() * 10 ** (-snr_db / 20), len(samples))


def edit_distance(expected: list[str], found: list[str]) -> int:
    row = list(range(len(found) + 1))
    for at, word in enumerate(expected, 1):
        above, row = row, [at]
        for column, other in enumerate(found):
            row.append(min(above[column] + (word != other), above[column + 1] + 1, row[-1] + 1))
    return row[-1]


def transcripts(path: Path, sets: list[list[np.ndarray]], threads: int | None) -> list[list[list[str]]]:
    """The words of each clip of each set. The limit keeps one loop of repeats from outweighing all else."""
    with nspeed.load(path, threads=threads) as model:
        texts = [[one.text for one in model.generate(audio=clips, language="en", max_new_tokens=100)] for clips in sets]
    print(path.name, *(text for some in texts for text in some), sep="\n  ", file=sys.stderr)
    return [[re.findall(r"[\w']+", text.lower()) for text in some] for some in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", required=True, help="A hub id or a checkpoint's folder.")
    parser.add_argument("--audio", nargs="*", default=[])
    parser.add_argument("--formats", nargs="+", default=FORMATS, metavar="TYPE:GROUP:COMPUTE")
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    clips = [spoken(*passage) for passage in PASSAGES.items()] + [audio.read(path, RATE) for path in args.audio]
    sets = [[with_noise(clip, snr_db, seed) for seed, clip in enumerate(clips)] for snr_db in NOISE_DB.values()]
    with tempfile.TemporaryDirectory() as folder:
        f32 = nspeed.convert_model(args.model, Path(folder, "f32.gguf"))
        expected = transcripts(f32, sets, args.threads)
        print(f"| {args.model} | MB | {' | '.join(NOISE_DB)} |\n|---|{'--:|' * (1 + len(sets))}")
        counts = " | ".join(f"{sum(map(len, some))} words" for some in expected)
        print(f"| f32 | {f32.stat().st_size / 1e6:.0f} | {counts} |", flush=True)
        for name in args.formats:
            dtype, group, compute = name.split(":")
            options = {"weight_dtype": dtype, "group_size": int(group), "compute_dtype": compute}
            path = Path(folder, f"{name}.gguf")
            nspeed.quantize_model(f32, path, method="rtn", threads=args.threads, **options)
            pairs = zip(expected, transcripts(path, sets, args.threads), strict=True)
            changed = " | ".join(str(sum(map(edit_distance, *pair))) for pair in pairs)
            print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {changed} |", flush=True)


if __name__ == "__main__":
    main()
