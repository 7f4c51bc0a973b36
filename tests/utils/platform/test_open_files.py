"""Files that are open, mapped or locked behave alike on every system, or the error says why not."""

import errno
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import nspeed
from nspeed import model_cache
from nspeed.convert.readers.shards import is_inside
from nspeed.errors import ModelFileError, WriteError
from nspeed.paths import checked_output, split_name, split_tag
from nspeed.utils.files import atomic_file, scratch_folder
from nspeed.utils.platform import filesystem, mapping
from support.models.checkpoints import numpy_llama
from support.systems import windows_only

RELEASED = Path(__file__).parents[2] / "released"


def write(path, data):
    with atomic_file(path, len(data)) as append:
        append(data)


def test_a_loaded_model_goes_on_while_its_file_is_replaced(tmp_path):
    path, ids = Path(shutil.copy(RELEASED / "v1-int4.gguf", tmp_path / "模型 1.gguf")), [5, 6, 7]
    with nspeed.load(path, threads=1) as old:
        before = old.logits(ids)
        nspeed.quantize_model(RELEASED / "v1-f16.gguf", path, weight_dtype="int8", method="rtn", threads=1)
        with nspeed.load(path, threads=1) as new:
            assert not np.array_equal(new.logits(ids), before)
        assert np.array_equal(old.logits(ids), before)
    del old, new
    write(tmp_path / "other", b"")
    assert sorted(one.name for one in tmp_path.iterdir()) == ["other", path.name]


def test_a_cached_model_that_is_loaded_is_removed_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", str(tmp_path))

    def cached():
        return model_cache.cached_file("a", ["a"], "1", lambda path: shutil.copy(RELEASED / "v1-int4.gguf", path))

    with nspeed.load(path := cached(), threads=1) as model:
        before = model.logits([5, 6])
        try:
            model_cache.entries()[0].remove()
            assert not path.exists()
        except WriteError as error:  # Windows deletes a mapped file only on some file systems.
            assert sys.platform == "win32" and "Close what has the model loaded" in str(error)
            assert path.exists()
        assert cached().read_bytes() == (RELEASED / "v1-int4.gguf").read_bytes()
        assert np.array_equal(model.logits([5, 6]), before)
    del model
    model_cache.entries()[0].remove()
    assert not list(tmp_path.iterdir())


@windows_only
def test_a_file_that_another_program_holds_is_kept_and_the_cause_is_named(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"precious")
    with path.open("rb"):
        with pytest.raises(WriteError, match=r"model\.gguf: a program has it open.* Close that program"):
            write(path, b"new")
        with pytest.raises(filesystem.InUseError):
            filesystem.remove(path)
    assert [(one, one.read_bytes()) for one in tmp_path.iterdir()] == [(path, b"precious")]


@windows_only
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.EIO, "The disk failed")])
def test_a_stop_between_the_two_renames_puts_the_old_file_back(tmp_path, monkeypatch, failure):
    (path := tmp_path / "model.gguf").write_bytes(b"precious")
    rename = Path.rename

    def failing(file, target):
        if file.suffix == ".partial":
            raise failure
        return rename(file, target)

    monkeypatch.setattr(Path, "rename", failing)
    with open(path, "rb", opener=filesystem.shared), pytest.raises((KeyboardInterrupt, WriteError)):
        write(path, b"new")
    assert [(one, one.read_bytes()) for one in tmp_path.iterdir()] == [(path, b"precious")]


def test_a_scratch_folder_that_cannot_go_yet_goes_with_a_later_write(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        with scratch_folder(tmp_path) as folder:
            (folder / "draft.gguf").write_bytes(b"a")
        write(tmp_path / "other", b"")
    write(tmp_path / "other", b"")
    assert [one.name for one in tmp_path.iterdir()] == ["other"]


def test_a_lock_keeps_out_other_writers_and_no_reader(tmp_path):
    (path := tmp_path / "rows").write_bytes(b"a\r\n\x1a")
    with path.open("a+b") as second:
        with path.open("a+b") as first:
            filesystem.lock(first.fileno(), wait=False)
            with pytest.raises(BlockingIOError):
                filesystem.lock(second.fileno(), wait=False)
            with open(path, "rb", opener=filesystem.shared) as reader:
                assert reader.read() == b"a\r\n\x1a"
        filesystem.lock(second.fileno(), wait=True)


def test_mapping_a_file_does_not_move_its_writer():
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"a" * mapping.MAP_ALIGNMENT + b"bc")
        with mapping.map_file(file.fileno(), mapping.MAP_ALIGNMENT, 2) as mapped:
            file.write(b"d")
            assert mapped[:] == b"bc"
        file.seek(0)
        assert file.read() == b"a" * mapping.MAP_ALIGNMENT + b"bcd"


def test_a_read_goes_in_parts_and_stops_at_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_LONGEST_READ", 3)
    (tmp_path / "data").write_bytes(b"0123456789")
    with (tmp_path / "data").open("rb") as file:
        buffer = bytearray(10)
        assert (mapping.read_at(file.fileno(), memoryview(buffer), 2), buffer) == (8, b"23456789\0\0")
        assert mapping.read_at(file.fileno(), memoryview(buffer), 1 << 32) == 0


def test_a_files_state_changes_with_a_write(tmp_path):
    (path := tmp_path / "data").write_bytes(b"a")
    os.utime(path, (1e9, 1e9))
    before = filesystem.file_state(path)
    assert filesystem.file_state(path) == before
    path.write_bytes(b"b")
    assert filesystem.file_state(path) != before


def test_a_prompt_comes_back_from_the_disk(tmp_path):
    path, results = nspeed.convert_model(numpy_llama(tmp_path / "llama"), tmp_path / "model.gguf", threads=1), []
    for _ in range(2):
        with nspeed.load(path, threads=1, prompt_cache=tmp_path / "подсказки") as model:
            results.append(model.generate(list(range(8, 308)), max_new_tokens=4, logprobs=True))
    assert results[0].timings.reused_tokens == 0 < results[1].timings.reused_tokens
    assert results[0].logprobs == results[1].logprobs


def test_a_private_folder_stays_its_owners(tmp_path):
    filesystem.make_private(tmp_path)
    with open(tmp_path / "file", "r+b", opener=filesystem.private) as file:
        file.write(b"a")
    assert filesystem.is_own_folder(tmp_path)
    assert not filesystem.is_own_folder(tmp_path / "file")


@windows_only
@pytest.mark.parametrize("name", ["model:int4.gguf", "aux.gguf", "COM1.x.gguf", "model.", "what?.gguf"])
def test_a_name_that_windows_would_misread_is_refused(tmp_path, name):
    for attempt in (checked_output, lambda path: write(path, b"a")):
        with pytest.raises(ModelFileError, match=r"Windows .* Choose another name"):
            attempt(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [r"C:\models\gone", "C:/models/gone", r"d:\gone.gguf"])
def test_a_drive_is_no_hub_id_with_a_tag(name):
    assert split_name(name) == (name, None, None, None, False)
    assert split_tag(f"{name}:int4") == (name, "int4")


def test_a_checkpoint_names_no_file_outside_its_folder_on_any_system():
    assert is_inside("sub/model.safetensors")
    assert not any(map(is_inside, ["../a", r"..\a", "/a", r"\a", "C:a", "C:/a", r"\\host\share\a", ""]))


@pytest.mark.parametrize(
    ("system", "folder"),
    [("linux", "home/.cache/app"), ("darwin", "home/Library/Caches/app"), ("win32", "local/app/Cache")],
)
def test_the_cache_is_where_the_system_keeps_caches(monkeypatch, system, folder):
    monkeypatch.setattr(Path, "home", lambda: Path("home"))
    monkeypatch.setenv("LOCALAPPDATA", "local")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        found = filesystem.user_cache_folder("app")
    assert found == Path(folder)
