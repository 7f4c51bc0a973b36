import shutil

import pytest

from support.models.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def float_llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("float") / "tiny", dtype="float16")


@pytest.fixture
def llama(float_llama, tmp_path, monkeypatch):
    """A copy to edit, in the current folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(float_llama, tmp_path / "tiny")
