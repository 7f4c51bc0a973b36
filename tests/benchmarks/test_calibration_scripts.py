"""benchmarks/divergence.py and calibration.py, on a tiny model."""

import importlib
import json
import os
import sys
from pathlib import Path

import matplotlib.image
import pytest

import nspeed
from support.models.checkpoints import TRAINING_TEXT, tiny_checkpoint

WINDOW = 16
LLAMA_CPP = os.environ.get("LLAMA_CPP_BIN")


@pytest.fixture
def script(tmp_path, monkeypatch, capfd):
    """Runs a script on a model and one text, whose only window is the start of text.txt. Gives its rows and its log."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TRAINING_TEXT * 8)
    Path("texts").mkdir()
    Path("texts/prose.jsonl").write_text(json.dumps({"text": TRAINING_TEXT}))
    nspeed.convert_model(tiny_checkpoint(tmp_path / "tiny"), "f32.gguf")

    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, "f32.gguf", "texts", "-c", str(WINDOW), "-t", "1", *words])
        importlib.import_module(name).main()
        out, log = capfd.readouterr()
        rows = [line.strip("| ").split(" | ") for line in out.splitlines() if line.startswith("| ")]
        return {heading: cells for heading, *cells in rows}, log

    return run


def measured(file):
    options = {"ctx_size": WINDOW, "chunks": 1, "score": "second_half", "reference": "f32.gguf", "threads": 1}
    return nspeed.perplexity(file, "text.txt", **options)[0]


def test_scores_are_those_of_perplexity_and_follow_the_file(script):
    for dtype in ("int3", "int4"):
        nspeed.quantize_model("f32.gguf", "small.gguf", weight_dtype=dtype, method="rtn")
        rows, log = script("divergence", "small.gguf")
        *_, kl, top1 = rows["small.gguf"]
        expected = measured("small.gguf")
        assert float(kl) == pytest.approx(expected.kl, abs=1e-4)  # The last digit that is printed.
        assert top1 == f"{expected.top1_agreement:.1%}"
        assert ("Running" in log) == (dtype == "int3")
    assert script("divergence", "small.gguf") == (rows, "")


@pytest.mark.skipif(not LLAMA_CPP, reason="needs LLAMA_CPP_BIN")
def test_a_row_is_compared_with_llama_cpps_file(script):
    flags = ["--llama_cpp", LLAMA_CPP, "--calib", "text.txt", "--rows", "rtn:q4_0", "--plot", "plot.png"]
    rows, _ = script("calibration", *flags)
    ratio = measured("rtn-Q4_0.gguf").kl / measured("llama-Q4_0.gguf").kl
    assert float(rows["rtn to Q4_0"][-1]) == pytest.approx(ratio, abs=0.01)
    assert float(rows["rtn"][-1]) > 0
    assert matplotlib.image.imread("plot.png").std() > 0
    assert script("calibration", *flags) == (rows, "")
