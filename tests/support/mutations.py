"""Seeded damage to a model file's metadata."""

import copy
import json
import os
from pathlib import Path

import numpy as np

import nspeed
from nspeed.formats.gguf.reader import GgufFile

TINY_FILE = Path(__file__).parents[1] / "released" / "v1-f16.gguf"
ROUNDS = int(os.environ.get("NSPEED_MUTATIONS", "24"))

ODD_JSON = [
    None,
    True,
    0,
    1,
    2,
    3,
    -1,
    255,
    4096,
    2**31 - 1,
    2**32 - 2,
    10**30,
    10**400,
    0.5,
    1e-320,
    1e9,
    float("nan"),
]
ODD_JSON += ["", "a", "\ud800", "(", "x" * 10**4, [], [[]], [-1, 1e9, 0], {}, {"type": "Sequence"}]
ODD_METADATA = ["", "[", "[" * 10**4, "null", "\udc80", ["a"], [], True, 1.5, np.int64(-2), np.uint64(2**64 - 1), 10**6]
ODD_METADATA += [np.array([-5, 1]), np.array([np.nan]), np.zeros(0, np.uint8), np.arange(200, dtype=np.uint8)]


def stored_metadata(path=TINY_FILE):
    with GgufFile(path) as file:
        return dict(file.metadata)


def model_with(changes, path=TINY_FILE):
    return nspeed.Model.from_file(path, threads=1, complete=lambda source: changes)


def mutated_json(text, random):
    """One value is replaced or removed. The walk goes level by level, so a vocabulary does not take all turns."""
    holder = document = json.loads(text)
    while True:
        key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.85):
            break
        holder = holder[key]
    if random.random() < 0.1:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(random.choice(ODD_JSON))
    return json.dumps(document)


def assert_some_work_and_the_rest_are_refused(use, cases):
    outcomes = set()
    for case in cases:
        try:
            use(case)
            outcomes.add("worked")
        except nspeed.Error as error:
            assert len(str(error)) < 1000
            outcomes.add("refused")
        except BaseException as error:
            error.add_note(f"With {case!r:.3000}")
            raise
    assert outcomes == {"worked", "refused"}
