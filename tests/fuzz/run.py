"""Runs numbered inputs, each a tiny model file with something changed. Only nspeed.Error may come of one.

    PYTHONPATH=tests python -m fuzz.run [COUNT [FIRST]]

A number always gives the same input, so a count of 1 repeats a failure. sanitized.sh runs this with sanitizers.
"""

import faulthandler
import functools
import gc
import json
import logging
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

from fuzz import mutations
from fuzz.exercise import exercise
from fuzz.seed_families import foreign_model
from fuzz.seed_graphs import own_model

import nspeed
from nspeed.formats.weights.ggml_weights import GgmlWeight
from nspeed.formats.weights.stored import Weight

_INPUTS_PER_SEED = 16
_MOST_SECONDS = 20  # Of CPU, for one input.
_MOST_BYTES = 1 << 30


@functools.lru_cache(maxsize=1)
def _seed(number):
    rng = Random(number)
    return (foreign_model(rng), mutations.OF_FOREIGN) if number % 8 == 4 else (own_model(rng), mutations.OF_OWN)


def write_input(number, rng, folder):
    """The path of the input, and whether it is a seed as it was made."""
    for old in folder.iterdir():
        old.unlink()
    seed, choices = _seed(number // _INPUTS_PER_SEED)
    draft, path, chance = seed.copy(), folder / f"{number}.gguf", rng.random()
    if number % _INPUTS_PER_SEED == 0:
        return draft.write(path), True
    if chance < 0.15:
        path.write_bytes(mutations.header_bytes(rng, *draft.pack()))
    elif chance < 0.17:
        parts = draft.parts(rng.randint(2, 3))
        rng.choice(choices)(rng, rng.choice(parts))
        for index, part in enumerate(parts, 1):
            path = part.write(folder / f"{number}-{index:05}-of-{len(parts):05}.gguf")
    else:
        for mutate in rng.choices(choices, k=rng.choice([1, 1, 1, 2, 3])):
            mutate(rng, draft)
        draft.write(path)
    return path, False


def run_input(number, folder):
    """What it reached. It raises if the input shows a fault."""
    rng, reached = Random(f"input {number}"), set()
    path, is_seed = write_input(number, rng, folder)
    try:
        exercise(rng, path, reached)
    except nspeed.Error as error:
        is_fit_to_print = len(str(error)) < 1500 and str(error).isprintable()
        if isinstance(error, MemoryError) or not is_fit_to_print or (is_seed and "ran" not in reached):
            raise
    return reached


def _prepare_process():
    gc.freeze()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")  # NumPy's, about the NaNs that the inputs are full of.
    faulthandler.register(signal.SIGPROF, chain=True)  # A hang, in native code too, ends with its traceback.
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        faulthandler.enable()
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        return
    # In a mapped file, a read past a tensor would go unseen.
    for kind in (Weight, GgmlWeight):
        kind.data = lambda self, mapped=kind.data: mapped(self).copy()


def main(count=1000, first=0):
    _prepare_process()
    folder, totals, failures = Path(tempfile.mkdtemp(prefix="nspeed-fuzz-")), Counter(), {}
    print(f"After a crash, the input is in {folder}, under its number.", file=sys.stderr)
    for number in range(first, first + count):
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
        try:
            totals.update(run_input(number, folder))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            if failures.setdefault((type(error), place.filename, place.lineno), number) == number:
                print(f"Input {number} failed:\n{traceback.format_exc(-4)[-2000:]}", file=sys.stderr)
    signal.setitimer(signal.ITIMER_PROF, 0)
    shutil.rmtree(folder)
    print(json.dumps({"inputs": count, "failed": sorted(failures.values()), "reached": totals}, sort_keys=True))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
