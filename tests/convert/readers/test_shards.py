import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nspeed.convert import open_checkpoint
from nspeed.errors import CheckpointError
from support.conversion import assert_logits_match, edit_config, read_all
from support.models.checkpoints import SIZES, tiny_checkpoint

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"


def resave(folder, suffix, shards=1, **torch_options):
    """Store the weights again, and return the files that hold them."""
    original = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(original).items()}
    original.unlink()
    stem = "pytorch_model" if suffix == ".bin" else "model"
    files = [f"{stem}-{n + 1:05}-of-{shards:05}{suffix}" for n in range(shards)] if shards > 1 else [stem + suffix]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        if suffix == ".bin":
            torch.save(part, folder / file, **torch_options)
        else:
            save_file(part, folder / file, metadata={"format": "pt"})
    if shards > 1:
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return [folder / file for file in files]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_every_container_and_type_gives_transformers_logits(tmp_path, suffix, shards, dtype):
    resave(tiny_checkpoint(tmp_path, "gpt2", dtype=dtype), suffix, shards)
    assert_logits_match(tmp_path)


def test_the_old_torch_format_is_read(tmp_path):
    expected = read_all(open_checkpoint(tiny_checkpoint(tmp_path)))
    resave(tmp_path, ".bin", _use_new_zipfile_serialization=False)
    np.testing.assert_equal(read_all(open_checkpoint(tmp_path)), expected)


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
@pytest.mark.parametrize("model_type", SIZES)
def test_any_run_of_rows_equals_that_part_of_the_whole(tmp_path, model_type, suffix):
    resave(tiny_checkpoint(tmp_path, model_type, dtype="bfloat16"), suffix)
    for tensor in open_checkpoint(tmp_path).tensors.values():
        whole = tensor.read()
        assert (whole.shape, whole.dtype) == (tensor.shape, np.float32)
        for start, stop in [(0, 1), (3, 22), (17, len(whole))]:
            part = tensor.rows(start, stop)
            assert part.flags.c_contiguous
            np.testing.assert_array_equal(part, whole[start:stop])


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_a_damaged_or_missing_shard_is_named(tmp_path, suffix):
    shard = resave(tiny_checkpoint(tmp_path), suffix, shards=3)[1]
    content = shard.read_bytes()
    for length in (0, 5, 100, len(content) // 2, len(content) - 1):
        shard.write_bytes(content[:length])
        with pytest.raises(CheckpointError, match=f"{shard.name} is cut short"):
            open_checkpoint(tmp_path)
    for text, message in [(LFS_POINTER, "is a Git LFS pointer.*git lfs pull"), ("<html>Not found</html>", "")]:
        shard.write_text(text)
        with pytest.raises(CheckpointError, match=f"{shard.name} {message}"):
            open_checkpoint(tmp_path)
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"lacks {shard.name}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "header", ["[]", '{"a": 1}', '{"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}', '{"a"']
)
def test_a_damaged_header_is_refused(tmp_path, header):
    path = tiny_checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(8))
    with pytest.raises(CheckpointError, match="damaged header"):
        open_checkpoint(tmp_path)


def test_a_file_that_shrinks_after_it_was_opened_is_noticed(tmp_path):
    source = open_checkpoint(tiny_checkpoint(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(bytes(100))
    with pytest.raises(CheckpointError, match="cut short while"):
        read_all(source)


@pytest.mark.parametrize("index", [{}, {"weight_map": {"a": "../model.safetensors"}}, {"weight_map": {"a": 1}}])
def test_an_index_must_name_files_in_its_folder(tmp_path, index):
    resave(tiny_checkpoint(tmp_path), ".safetensors", shards=2)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match="no weight_map"):
        open_checkpoint(tmp_path)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Two saves of one run."""
    return [tiny_checkpoint(tmp_path_factory.mktemp("save"), seed=seed) for seed in (0, 1)]


def add_weights(folder, save, suffix, shards=1):
    """Put a save's files in the folder, over what is there."""
    scratch = shutil.copytree(save, folder.with_name("scratch"))
    resave(scratch, suffix, shards)
    shutil.copytree(scratch, folder, dirs_exist_ok=True)
    shutil.rmtree(scratch)


def assert_same_model(folder, save):
    np.testing.assert_equal(read_all(open_checkpoint(folder)), read_all(open_checkpoint(save)))


@pytest.mark.parametrize(
    ("first", "second", "entry"),
    [
        ((".safetensors", 1), (".safetensors", 2), "model.safetensors.index.json"),
        ((".safetensors", 2), (".safetensors", 1), "model.safetensors"),
        ((".safetensors", 1), (".bin", 1), "pytorch_model.bin"),
        ((".safetensors", 2), (".bin", 3), "pytorch_model.bin.index.json"),
        ((".bin", 1), (".bin", 2), "pytorch_model.bin.index.json"),
    ],
    ids=str,
)
def test_two_sets_of_weights_must_be_copies_unless_the_config_names_one(saves, tmp_path, first, second, entry):
    folder = tmp_path / "run"
    add_weights(folder, saves[0], *first)
    add_weights(folder, saves[0], *second)
    assert_same_model(folder, saves[0])
    add_weights(folder, saves[1], *second)
    with pytest.raises(CheckpointError, match=r"two sets of weights.*transformers_weights"):
        open_checkpoint(folder)
    assert_same_model(edit_config(folder, transformers_weights=entry), saves[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_copy_may_be_rounded_and_named_as_older_versions_did(tmp_path, dtype, prefix):
    path = tiny_checkpoint(tmp_path, "gpt2") / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, metadata={"format": "pt"})
    copy = {prefix + name: tensor.to(dtype) for name, tensor in tensors.items()}
    copy["lm_head.weight"] = copy[f"{prefix}wte.weight"]
    torch.save(copy, tmp_path / "pytorch_model.bin")
    assert_logits_match(tmp_path)
    copy[f"{prefix}wpe.weight"][300, 5] += 0.05
    torch.save(copy, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"differ in wpe\.weight"):
        open_checkpoint(tmp_path)


def test_a_clone_that_pulled_one_format_converts(saves, tmp_path):
    folder = shutil.copytree(saves[0], tmp_path / "clone")
    (folder / "pytorch_model.bin").write_text(LFS_POINTER)
    assert_same_model(folder, saves[0])


def test_empty_stand_ins_are_no_second_set_of_weights(saves, tmp_path):
    folder = shutil.copytree(saves[0], tmp_path / "run")
    torch.save({name: torch.empty(0) for name in load_file(folder / "model.safetensors")}, folder / "pytorch_model.bin")
    assert_same_model(folder, saves[0])


def test_shards_that_the_index_does_not_name_are_left_alone(saves, tmp_path):
    add_weights(tmp_path / "run", saves[0], ".safetensors", 3)
    add_weights(tmp_path / "run", saves[1], ".safetensors", 2)
    assert_same_model(tmp_path / "run", saves[1])


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_an_index_without_its_shards_is_no_candidate(saves, tmp_path, suffix):
    add_weights(tmp_path / "run", saves[0], ".safetensors", 2)
    for shard in tmp_path.glob("run/model-*"):
        shard.unlink()
    add_weights(tmp_path / "run", saves[1], suffix)
    assert_same_model(tmp_path / "run", saves[1])


@pytest.mark.parametrize("holder", [0, 1])
def test_the_index_decides_between_shards_with_the_same_tensor(saves, tmp_path, holder):
    folder = shutil.copytree(saves[0], tmp_path / "run")
    shards = resave(folder, ".safetensors", shards=2)
    name, tensor = next(iter(load_file(shards[holder]).items()))
    others = {key: value.clone() for key, value in load_file(shards[1 - holder]).items()}
    save_file(others | {name: -tensor}, shards[1 - holder])
    assert_same_model(folder, saves[0])
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    del index["weight_map"][name]
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=f"different values of {name}"):
        open_checkpoint(folder)


def test_a_shard_that_lacks_what_the_index_places_in_it_is_blamed(saves, tmp_path):
    shard = resave(shutil.copytree(saves[0], tmp_path / "run"), ".safetensors", shards=2)[1]
    (name, _), *rest = load_file(shard).items()
    save_file({key: value.clone() for key, value in rest}, shard)
    with pytest.raises(CheckpointError, match=f"{shard.name} lacks the tensor {name}"):
        open_checkpoint(shard.parent)


@pytest.mark.parametrize("name", ["absent.safetensors", "../run/model.safetensors", "config.json"])
def test_the_config_must_name_weights_in_its_folder(saves, tmp_path, name):
    folder = edit_config(shutil.copytree(saves[0], tmp_path / "run"), transformers_weights=name)
    with pytest.raises(CheckpointError, match="sets transformers_weights"):
        open_checkpoint(folder)


def test_a_folder_without_weights_says_what_it_needs(tmp_path):
    (tiny_checkpoint(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"has no weights.*model\.safetensors"):
        open_checkpoint(tmp_path)


def test_code_in_a_pickle_never_runs(tmp_path):
    class MakesMarker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (path,) = resave(tiny_checkpoint(tmp_path), ".bin")
    torch.save({"weight": MakesMarker()}, path)
    with pytest.raises(CheckpointError, match="only running its code"):
        open_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_bin_file_without_torch_names_the_install_command(tmp_path, monkeypatch):
    resave(tiny_checkpoint(tmp_path), ".bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CheckpointError, match="pip install torch"):
        open_checkpoint(tmp_path)


MEASURE_PEAK = """
import re, sys
from pathlib import Path
from nspeed.convert import open_checkpoint
from nspeed.formats.save import float_formats, save_model

source = open_checkpoint(sys.argv[1])
save_model(Path(sys.argv[1], "model.gguf"), source, float_formats(source, "f32"))
print(re.search(r"VmHWM:\\s*(\\d+) kB", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_is_flat_from_4_to_40_layers(tmp_path):
    def peak_mb(layers):
        sizes = {"num_hidden_layers": layers, "hidden_size": 256, "intermediate_size": 768}
        command = [sys.executable, "-c", MEASURE_PEAK, tiny_checkpoint(tmp_path / str(layers), **sizes)]
        return int(subprocess.run(command, capture_output=True, check=True).stdout) / 1000

    # The 36 further layers hold 113 MB.
    assert peak_mb(40) - peak_mb(4) < 10
