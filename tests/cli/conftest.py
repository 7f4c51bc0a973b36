import pytest

import nspeed
from support.models.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("checkpoints") / "tiny-1.5M")


@pytest.fixture(scope="session")
def f32_file(checkpoint):
    return nspeed.convert_model(checkpoint, checkpoint.parent / "tiny-f32.gguf")


@pytest.fixture(scope="session")
def int4_file(f32_file):
    return nspeed.quantize_model(f32_file, f32_file.with_name("tiny-int4-g128.gguf"), method="rtn")


@pytest.fixture(autouse=True)
def empty_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NEURAL_SPEED_VERBOSE", raising=False)
