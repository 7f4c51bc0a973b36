import numpy as np
import pytest

from nspeed.errors import ModelFileError
from nspeed.formats.model_file import ModelFile
from support.weights.gguf_files import package_file


def split_file(folder, names="abcde"):
    def fill(writer):
        writer.add_name("whole")
        for name in names:
            writer.add_tensor(name, np.full(8, ord(name), np.float32))

    folder.mkdir(exist_ok=True)
    package_file(folder / "m.gguf", fill, split_max_tensors=2)
    return sorted(folder.glob("m-*.gguf"))


@pytest.mark.parametrize("index", range(3))
def test_any_part_opens_the_whole_model(tmp_path, index):
    parts = split_file(tmp_path)
    with ModelFile(parts[index]) as file:
        assert [(name, weight.read()[0]) for name, weight in file.weights.items()] == [(c, ord(c)) for c in "abcde"]
        assert (file.path, file.nbytes) == (parts[0], sum(part.stat().st_size for part in parts))
        assert dict(file.source().metadata) == {"general.architecture": "test", "general.name": "whole"}


def test_a_missing_part_is_named(tmp_path):
    first, second, _ = split_file(tmp_path)
    second.unlink()
    with pytest.raises(ModelFileError, match=r"m-00002-of-00003\.gguf is missing"):
        ModelFile(first)


def test_a_cut_part_is_named(tmp_path):
    first, _, last = split_file(tmp_path)
    last.write_bytes(last.read_bytes()[:-8])
    with pytest.raises(ModelFileError, match=r"m-00003-of-00003\.gguf is cut short"):
        ModelFile(first)


def test_a_renamed_part_says_which_names_are_needed(tmp_path):
    with pytest.raises(ModelFileError, match=r"NAME-00001-of-00003\.gguf"):
        ModelFile(split_file(tmp_path)[0].rename(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("names", "index", "message"),
    [("abcde", 2, "is not part 2"), ("abcdef", 1, "is not part 2"), ("cdabe", 1, "both hold a")],
)
def test_a_part_from_elsewhere_is_refused(tmp_path, names, index, message):
    first, second, _ = split_file(tmp_path)
    split_file(tmp_path / "other", names)[index].replace(second)
    with pytest.raises(ModelFileError, match=message):
        ModelFile(first)
