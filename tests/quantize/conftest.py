import pytest

import nspeed
from support.models.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def odd_checkpoint(tmp_path_factory):
    """No group size divides its widths."""
    return tiny_checkpoint(tmp_path_factory.mktemp("odd"), hidden_size=72, intermediate_size=300)


@pytest.fixture(scope="session")
def odd_f32(odd_checkpoint, tmp_path_factory):
    return nspeed.convert_model(odd_checkpoint, tmp_path_factory.mktemp("odd") / "f32.gguf")


@pytest.fixture(scope="session")
def wide_f32(tmp_path_factory):
    """Its rows are whole blocks of every ggml type."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=256)
    return nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"
