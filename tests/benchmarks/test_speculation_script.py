"""benchmarks/speculation.py, on a tiny model."""

import importlib
import json
from pathlib import Path

import nspeed
from support.models.checkpoints import tiny_checkpoint


def test_each_task_has_a_row_for_each_draft(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    path = str(nspeed.convert_model(tiny_checkpoint(tmp_path, max_position_embeddings=1024), tmp_path / "tiny.gguf"))
    questions = tmp_path / "question.jsonl"
    asked = [("math", "One?"), ("math", "Two?"), ("code", "Three?")]
    questions.write_text(
        "".join(json.dumps({"category": kind, "turns": [text, "Why?"]}) + "\n" for kind, text in asked)
    )
    flags = ["-m", path, "--questions", str(questions), "--draft", path, "-t", "1", "-n", "6", "-r", "1"]
    monkeypatch.setattr("sys.argv", ["speculation.py", *flags])
    script = importlib.import_module("speculation")
    assert script.first_questions(questions) == ["One?", "Three?"]
    script.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    tasks = ["Ordinary chats", *script.TASKS]
    assert [row[:2] for row in rows] == [[task, name] for task in tasks for name in ("off", "auto", "tiny.gguf")]
    assert {(row[2], row[4]) for row in rows if row[1] == "off"} == {("0 of 0", "1.00 (1.00 to 1.00)")}
