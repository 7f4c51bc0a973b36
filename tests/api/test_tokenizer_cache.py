import pytest
import transformers

import nspeed
from nspeed.api import tokenizer_cache
from nspeed.convert.tokenizer import from_gguf
from support.models.checkpoints import TRAINING_TEXT, tiny_checkpoint
from support.weights.foreign_files import foreign_file


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def rebuilds(tmp_path, monkeypatch):
    calls, rebuild = [], from_gguf.tokenizer_from_vocabulary
    monkeypatch.setenv("NSPEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tokenizer_cache, "_LEAST_CACHED_TOKENS", 100)
    monkeypatch.setattr(from_gguf, "tokenizer_from_vocabulary", lambda keys: calls.append(1) or rebuild(keys))
    return calls


def assert_tokenizes_as(path, checkpoint):
    original = transformers.AutoTokenizer.from_pretrained(checkpoint)
    with nspeed.load(path, threads=1) as model:
        assert model.tokenizer.encode(TRAINING_TEXT) == original.encode(TRAINING_TEXT)
        assert (model.tokenizer.bos_token_id, model.tokenizer.eos_token_ids) == (0, (0, 2))


def test_a_large_vocabulary_is_rebuilt_once_for_each_state_of_the_file(checkpoint, tmp_path, rebuilds):
    path = foreign_file(tmp_path / "a.gguf", checkpoint)
    for _ in range(2):
        assert_tokenizes_as(path, checkpoint)
    assert len(rebuilds) == 1
    foreign_file(path, checkpoint, pre="wrong")
    with pytest.raises(nspeed.ModelFileError, match="pre-tokenizer 'wrong'"):
        nspeed.load(path, threads=1)


def test_a_cut_copy_is_made_again(checkpoint, tmp_path, rebuilds):
    path = foreign_file(tmp_path / "a.gguf", checkpoint)
    assert_tokenizes_as(path, checkpoint)
    (kept,) = (tmp_path / "cache").rglob("*.gguf")
    kept.write_bytes(kept.read_bytes()[:500])
    assert_tokenizes_as(path, checkpoint)
    assert len(rebuilds) == 2


def test_the_model_loads_where_the_cache_cannot_be_written(checkpoint, tmp_path, rebuilds):
    (tmp_path / "cache").touch()
    assert_tokenizes_as(foreign_file(tmp_path / "a.gguf", checkpoint), checkpoint)
