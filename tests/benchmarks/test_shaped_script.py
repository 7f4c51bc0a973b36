"""benchmarks/shaped.py, on a tiny model's config."""

import importlib
from pathlib import Path

import numpy as np

import nspeed
from nspeed.api.load import open_model_file
from support.models.checkpoints import tiny_checkpoint


def test_the_file_has_the_shapes_of_the_checkpoint_and_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    tiny_checkpoint(tmp_path / "tiny")
    monkeypatch.setattr("sys.argv", ["shaped.py", str(tmp_path / "tiny/config.json"), str(tmp_path / "shaped.gguf")])
    importlib.import_module("shaped").main()
    nspeed.convert_model(tmp_path / "tiny", tmp_path / "real.gguf")
    with open_model_file(tmp_path / "shaped.gguf") as shaped, open_model_file(tmp_path / "real.gguf") as real:
        shapes = [{name: one.shape for name, one in file.source().tensors.items()} for file in (shaped, real)]
    assert shapes[0] == shapes[1]
    with nspeed.load(tmp_path / "shaped.gguf", tokenizer=tmp_path / "tiny") as model:
        logits = model.logits([1, 2, 3])
    assert np.isfinite(logits).all()
    assert logits.std() > 0
