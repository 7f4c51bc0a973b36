"""benchmarks/speculation.py, on a tiny model."""

import importlib
from pathlib import Path

import nspeed
from support.models.checkpoints import tiny_checkpoint


def test_each_task_has_a_row_for_each_draft(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    path = str(nspeed.convert_model(tiny_checkpoint(tmp_path, max_position_embeddings=1024), tmp_path / "tiny.gguf"))
    monkeypatch.setattr("sys.argv", ["speculation.py", "-m", path, "--draft", path, "-t", "1", "-n", "6", "-r", "1"])
    script = importlib.import_module("speculation")
    script.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[:2] for row in rows] == [[task, name] for task in script.TASKS for name in ("off", "auto", "tiny.gguf")]
    assert {(row[2], row[4]) for row in rows if row[1] == "off"} == {("0 of 0", "1.00 (1.00 to 1.00)")}
