"""benchmarks/precisions.py, on a tiny model."""

import importlib
import json
from pathlib import Path

import matplotlib.image
import pytest
from click.testing import CliRunner

import nspeed
from support.models.checkpoints import TRAINING_TEXT, tiny_checkpoint

QUALITY = ["quality", "--dataset", "text.txt", "-c", "16", "--chunks", "2"]
SPEED = ["speed", "-p", "4", "-n", "2", "-r", "1"]


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(
        "nspeed.tools.bench.run.measure_limits", lambda threads: {"read_gb_s": 30.0, "int8_gops": 900.0}
    )
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TRAINING_TEXT)
    tiny_checkpoint(tmp_path / "tiny")
    main = importlib.import_module("precisions").main
    return lambda *args: CliRunner().invoke(
        main, ["-m", "tiny", "-t", "1", "--work", "w", *args], catch_exceptions=False
    )


def table(result):
    assert result.exit_code == 0, result.stderr
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines() if "`" in line]
    return {name: cells for name, *cells in rows}


def test_every_precision_gets_its_own_measurement(script):
    rows = table(script(*QUALITY))
    assert {"f32", "default", "tcq3", "q3_j_i8_pc_asym", "nf4_j_f32_g128", "q8_0", "q4_k_m", "iq4_nl"} <= rows.keys()
    assert rows["f32"][1:4] == ["32.00", "0.0000", "100.0%"]
    file = nspeed.quantize_model("tiny", "q3.gguf", precision="q3_j_i8_g128", method="rtn")
    (alone,) = nspeed.perplexity(file, "text.txt", ctx_size=16, chunks=2, reference="tiny", threads=1)
    assert rows["q3_j_i8_g128"][2:5] == [f"{alone.kl:.4f}", f"{alone.top1_agreement:.1%}", f"{alone.perplexity:.2f}"]
    assert matplotlib.image.imread("w/precisions.png").std() > 0


def test_separate_passes_add_to_one_table(script):
    speed = table(script(*SPEED, "--only", "int4,q4_0"))
    result = script(*QUALITY, "--only", "Q4_0")
    both = table(result)
    assert "Writing" not in result.stderr
    assert both["int4"] == speed["int4"]
    assert all(both["q4_0"])
    assert both["q4_0"][-2:] == speed["q4_0"][-2:]
    assert table(script("report")) == both


def test_results_of_other_settings_or_models_are_never_mixed_in(script):
    table(script(*QUALITY, "--only", "int4,q4_0"))
    before = json.loads(Path("w/results.json").read_text())
    for flags in (["--chunks", "3", "--only", "q4_0"], ["-m", "other"]):
        result = script(*QUALITY, *flags)
        assert (result.exit_code, "another --work" in result.stderr) == (1, True)
    assert json.loads(Path("w/results.json").read_text()) == before
    assert "3 windows" in script(*QUALITY, "--chunks", "3", "--only", "q4_0,int4").stdout
