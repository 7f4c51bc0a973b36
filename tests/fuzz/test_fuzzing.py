"""A short run of the fuzzer. It has a process of its own, with a cap on its memory."""

import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
from fuzz.seed_families import FAMILIES, foreign_model

import nspeed
from nspeed.ir.ops import OPS

INPUTS = 1200


def test_changed_files_run_or_are_refused_and_reach_every_op():
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "fuzz.run", str(INPUTS)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    reached = json.loads(done.stdout)["reached"]
    assert reached["ran"] > INPUTS / 4
    assert reached.keys() >= OPS.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_seed_of_llama_cpps_kind_is_valid(tmp_path, family):
    with nspeed.load(foreign_model(Random(0), family).write(tmp_path / "m.gguf"), threads=1) as model:
        assert model.engine.vocab_size == 19
