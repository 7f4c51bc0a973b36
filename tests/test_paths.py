import os

import pytest

import nspeed
from nspeed.paths import newest_first


def test_a_split_file_counts_once_and_is_as_new_as_its_newest_part(tmp_path):
    oldest_first = ["a-00001-of-00002.gguf", "b.gguf", "a-00002-of-00002.gguf", "c-00002-of-00002.gguf"]
    for time, name in enumerate(oldest_first):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time, time))
    expected = ["c-00002-of-00002.gguf", "a-00001-of-00002.gguf", "b.gguf"]
    assert [path.name for path in newest_first(tmp_path)] == expected


@pytest.mark.parametrize("name", ["x" * 5000 + ".gguf", "a\0.gguf", "", 5], ids=["long", "nul", "empty", "number"])
def test_a_name_that_cannot_be_a_path_is_one_of_our_errors(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for function in (nspeed.load, nspeed.convert_model, nspeed.quantize_model):
        with pytest.raises(nspeed.Error):
            function(name)
    for function in (nspeed.convert_model, nspeed.quantize_model):
        with pytest.raises(nspeed.Error):
            function(tmp_path, name)
    assert not list(tmp_path.iterdir())
