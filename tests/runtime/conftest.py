import pytest

import nspeed
from nspeed.runtime.decoding import speculative
from support.models.checkpoints import reference_model, tiny_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Widths that are no multiple of a tile or a group."""
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), hidden_size=72, intermediate_size=200)


@pytest.fixture(scope="session")
def f32_file(checkpoint, tmp_path_factory):
    return nspeed.convert_model(checkpoint, tmp_path_factory.mktemp("f32") / "model.gguf")


@pytest.fixture(scope="session")
def int4_file(f32_file):
    return nspeed.quantize_model(f32_file, f32_file.with_name("int4.gguf"), method="rtn")


@pytest.fixture
def model(f32_file):
    with nspeed.load(f32_file) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def reference(checkpoint):
    return reference_model(checkpoint)


@pytest.fixture
def eager_guesses(monkeypatch):
    """Speculation never backs off, so that a tiny model's sequences are often cut back."""
    monkeypatch.setattr(speculative._Calibration, "chance", lambda self, claimed: 0.8 * bool(claimed))
    for name, value in (("_FIRST_HIT_RATE", 2), ("_FIRST_TRIES", 10**6), ("_MEMORY", 0)):
        monkeypatch.setattr(speculative, name, value)
