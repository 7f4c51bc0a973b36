import pytest

import nspeed
from support.models.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def tied_file(tmp_path_factory):
    """72 is no multiple of any group, and the head is the embedding."""
    folder = tmp_path_factory.mktemp("export")
    tiny_checkpoint(folder, hidden_size=72, intermediate_size=300, tie_word_embeddings=True)
    return nspeed.convert_model(folder, folder / "model.gguf")


@pytest.fixture(scope="session")
def export(tied_file, tmp_path_factory):
    return nspeed.export_onnx(tied_file, tmp_path_factory.mktemp("onnx")).parent
