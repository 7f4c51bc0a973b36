import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nspeed.convert import open_checkpoint
from nspeed.errors import CheckpointError
from support.checkpoints import SIZES, tiny_checkpoint
from support.conversion import assert_logits_match, read_all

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
