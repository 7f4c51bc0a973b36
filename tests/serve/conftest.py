import pytest

import nspeed
from support.models.checkpoints import tiny_checkpoint
from support.serving import serving


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("served") / "tiny", max_position_embeddings=1024)


@pytest.fixture(scope="session")
def f32_file(checkpoint):
    return nspeed.convert_model(checkpoint, checkpoint.parent / "tiny.gguf")


@pytest.fixture(scope="module")
def served(f32_file):
    with serving(f32_file) as running:
        yield running


@pytest.fixture(scope="module")
def alone(f32_file):
    """The same model, with no server around it."""
    with nspeed.load(f32_file, threads=1, prefix_cache=False) as model:
        yield model
