import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import nspeed
from nspeed import model_cache
from nspeed.api.load import model_path
from nspeed.formats.gguf.writer import write_gguf
from support.commands import offline_hub
from support.models.checkpoints import reference_logits, tiny_checkpoint
from support.systems import symlink

IDS = [5, 80, 300]

# Converts a folder, and waits for a line on stdin when part of the file is written.
PAUSING_FILL = """
import sys
from nspeed.api.load import model_path

paused = []

def pause(done, total):
    if done > total / 2 and not paused:
        paused.append(print("midway", flush=True))
        input()

model_path(sys.argv[1], progress=pause)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name not in ("lock", "record.json")]


def assert_is_model_of(model, checkpoint):
    with nspeed.load(model) as loaded:
        np.testing.assert_allclose(loaded.logits(IDS), reference_logits(checkpoint, IDS), atol=1e-4)


def python(script, *args, **popen):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", script, *map(str, args)], text=True, **pipes, **popen)


def test_a_folder_is_converted_once_however_it_is_named(tmp_path, monkeypatch):
    first = model_path(tiny_checkpoint(tmp_path / "a"))
    symlink(tmp_path / "link", "a")
    monkeypatch.chdir(tmp_path)
    for name in ("a", "./a/", "link"):
        assert model_path(name, progress=lambda *_: pytest.fail("converted again")) == first


def test_two_models_of_one_architecture_and_name_stay_apart(tmp_path, folder):
    checkpoints = [tiny_checkpoint(tmp_path / str(seed) / "model", seed=seed) for seed in (1, 2)]
    for checkpoint in checkpoints * 2:
        assert_is_model_of(checkpoint, checkpoint)
    assert len(files_in(folder)) == 2


def test_a_changed_folder_replaces_its_old_file(tmp_path, folder):
    for seed in (1, 2):
        checkpoint = tiny_checkpoint(tmp_path / "a", seed=seed)
        assert_is_model_of(checkpoint, checkpoint)
    assert len(files_in(folder)) == 1


def test_each_revision_of_a_hub_model_has_its_own_file(tmp_path):
    main, older = (tiny_checkpoint(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    env = os.environ | offline_hub(tmp_path / "hub", "owner/name", main=main, older=older)
    script = (
        "from nspeed.api.load import model_path\nfor r in None, 'older': print(model_path('owner/name', revision=r))"
    )
    paths, errors = python(script, env=env).communicate(timeout=120)
    assert errors == ""
    for path, checkpoint in zip(paths.splitlines(), (main, older), strict=True):
        assert_is_model_of(path, checkpoint)


def test_a_new_format_version_converts_again(tmp_path, folder, monkeypatch):
    old = model_path(tiny_checkpoint(tmp_path / "a"))
    monkeypatch.setattr(model_cache, "FORMAT_VERSION", model_cache.FORMAT_VERSION + 1)
    new = model_path(tmp_path / "a")
    assert new != old
    assert files_in(folder) == [new]


def test_a_cut_file_is_made_again(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "a")
    os.truncate(model_path(checkpoint), 100_000)
    assert_is_model_of(checkpoint, checkpoint)


def test_a_run_that_is_killed_midway_leaves_nothing_to_reuse(tmp_path, folder):
    checkpoint = tiny_checkpoint(tmp_path / "a")
    with python(PAUSING_FILL, checkpoint) as process:
        assert process.stdout.readline() == "midway\n"
        process.kill()
    assert files_in(folder)
    assert_is_model_of(checkpoint, checkpoint)
    assert files_in(folder) == [model_path(checkpoint)]


def test_a_second_process_waits_for_the_first_and_uses_its_file(tmp_path, folder):
    checkpoint = tiny_checkpoint(tmp_path / "a")
    with python(PAUSING_FILL, checkpoint) as first:
        assert first.stdout.readline() == "midway\n"
        with python(f"import logging; logging.basicConfig(level='INFO')\n{PAUSING_FILL}", checkpoint) as second:
            waiting = second.stderr.readline()
            first.communicate("\n", timeout=60)
            assert "Waiting for another process" in waiting
            assert second.communicate("\n", timeout=60) == ("", "")
    assert first.returncode == second.returncode == 0
    assert_is_model_of(*files_in(folder), checkpoint)


STALLED_FILL = """
from nspeed.model_cache import cached_file
from nspeed.utils.files import atomic_file

def build(path):
    with atomic_file(path, 8) as write:
        write(b"GGUF")
        print("midway", flush=True)
        input()

cached_file("a", ["a"], "", build)
"""


def test_a_waiting_process_takes_over_from_a_killed_one(folder, monkeypatch):
    with python(STALLED_FILL) as first:
        assert first.stdout.readline() == "midway\n"
        monkeypatch.setattr(model_cache.log, "info", lambda *_: first.kill())  # The note that it is waiting.
        path = model_cache.cached_file("a", ["a"], "", lambda path: write_gguf(path, {"by": "second"}, []))
    assert first.returncode != 0
    assert files_in(folder) == [path]
    assert b"second" in path.read_bytes()


def test_a_failed_conversion_leaves_no_file(tmp_path, folder):
    checkpoint = tiny_checkpoint(tmp_path / "a")
    shutil.move(checkpoint / "model.safetensors", tmp_path)
    with pytest.raises(nspeed.CheckpointError):
        nspeed.load(checkpoint)
    assert not files_in(folder)


def test_an_older_file_serves_only_when_asked_and_until_it_can_be_made_again(folder, monkeypatch):
    def unreachable(path):
        raise nspeed.CheckpointError("The hub cannot be reached.")

    older = model_cache.cached_file("a", ["a"], "", lambda path: write_gguf(path, {}, []))
    monkeypatch.setattr(model_cache, "FORMAT_VERSION", model_cache.FORMAT_VERSION + 1)
    with pytest.raises(nspeed.CheckpointError):
        model_cache.cached_file("a", ["a"], "", unreachable)
    assert model_cache.cached_file("a", ["a"], "", unreachable, or_older=True) == older
    newer = model_cache.cached_file("a", ["a"], "", lambda path: write_gguf(path, {}, []), or_older=True)
    assert files_in(folder) == [newer] != [older]


def test_an_unwritable_cache_names_the_way_out(tmp_path, folder):
    folder.write_text("a file")
    with pytest.raises(nspeed.Error, match="NSPEED_CACHE"):
        nspeed.load(tiny_checkpoint(tmp_path / "a"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("NSPEED_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert model_cache.cache_folder() == tmp_path / ".cache" / "nspeed"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert model_cache.cache_folder() == tmp_path / "elsewhere" / "nspeed"
