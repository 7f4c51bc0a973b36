"""One build must run on any x86-64 CPU. qemu stands in for those that lack this machine's instructions."""

import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

import nspeed
from support.models.checkpoints import tiny_checkpoint

SCRIPT = """
import json, sys, nspeed
with nspeed.load(sys.argv[1], threads=2) as model:
    print(json.dumps([model.engine.isa, model.logits(range(1, 20)).tolist()]))
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86-64"
)
@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "scalar"), ("SandyBridge", "scalar"), ("Haswell", "avx2")])
def test_an_older_cpu_gets_kernels_that_it_can_run(tmp_path, monkeypatch, cpu, isa):
    monkeypatch.delenv("NSPEED_ISA", raising=False)
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")  # NumPy's BLAS can take an emulated CPU for a newer one.
    path = nspeed.quantize_model(tiny_checkpoint(tmp_path / "tiny"), tmp_path / "tiny.gguf", method="rtn")
    done = subprocess.run(["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", SCRIPT, path], capture_output=True)
    assert done.returncode == 0, done.stderr
    chosen, logits = json.loads(done.stdout)
    assert chosen == isa
    monkeypatch.setenv("NSPEED_ISA", isa)
    with nspeed.load(path) as model:
        # The C library picks its sine by CPU, and one changed bit can move an int8 activation by a step.
        np.testing.assert_allclose(logits, model.logits(range(1, 20)), atol=0.05)
