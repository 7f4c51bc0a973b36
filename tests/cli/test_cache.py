"""nspeed pull, list and rm."""

import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import nspeed
from nspeed.api.load import model_path
from support.commands import assert_refused, folder_contents, ns_json, ns_ok
from support.hub import mock_hub
from support.systems import symlink

READY = "owner/tiny-GGUF:UD-Q4_K_XL"


@pytest.fixture(autouse=True)
def hub(checkpoint, int4_file, tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as mock:
        mock.publish("owner/tiny", checkpoint)
        mock.publish("owner/tiny-GGUF", {"tiny-UD-Q4_K_XL.gguf": int4_file.read_bytes()})
        yield mock


def listed():
    return {one["name"]: one["bytes"] for one in ns_json("list")["models"]}


def pull(name):
    return Path(ns_ok("pull", name).stdout.removesuffix("\n"))


def test_pulled_models_are_listed_by_the_names_that_run_them(hub, checkpoint):
    assert listed() == {}
    paths = {name: pull(name) for name in ("owner/tiny", "owner/tiny:int8", f"{checkpoint}:fp16", READY)}
    hub.online = False
    assert listed() == {name: path.stat().st_size for name, path in paths.items()}
    assert {name: model_path(name) for name in listed()} == paths
    assert all(name in ns_ok("list").stdout for name in paths)


@pytest.mark.parametrize(
    "ready", [READY, "hf.co/owner/tiny-GGUF:q4_k_xl", "owner/tiny-GGUF", "hf.co/owner/tiny-GGUF/tiny-UD-Q4_K_XL.gguf"]
)
def test_rm_removes_only_what_nspeed_made_and_says_what_stays(ready):
    kept, gone, _ = map(pull, ("owner/tiny", "owner/tiny:int8", ready))
    (mine := gone.with_name("mine.gguf")).touch()
    downloads = folder_contents(Path("hub-cache"))
    said = ns_ok("rm", "hf.co/owner/tiny:INT8", ready).stdout
    assert "hf cache rm model/owner/tiny\n" in said
    assert "hf cache rm model/owner/tiny-GGUF\n" in said
    assert listed().keys() == {"owner/tiny"}
    assert set(Path("cache").absolute().rglob("*.gguf")) == {kept, mine}
    assert folder_contents(Path("hub-cache")) == downloads


def test_a_wrong_name_removes_nothing(int4_file):
    pull("owner/tiny:int8")
    shutil.copy(int4_file, "mine.gguf")
    assert_refused(["rm", "owner/tiny:int8", "owner/other"], 1, "owner/other is not cached")
    assert_refused(["rm", "owner/tiny"], 1, "owner/tiny:int8")
    assert_refused(["rm", "mine.gguf"], 1, "not in nspeed's cache")


def test_a_folders_file_can_be_removed_after_the_folder(checkpoint):
    shutil.copytree(checkpoint, "local")
    pull("local:int8")
    shutil.rmtree("local")
    ns_ok("rm", "local:int8")
    assert list(Path("cache").iterdir()) == []


def test_a_model_that_is_being_made_stays():
    path = pull("owner/tiny:int8")
    with FileLock(path.with_name("lock")):
        assert_refused(["rm", "owner/tiny:int8"], 1, "Another process")


def test_stopped_work_and_files_without_a_record_can_be_seen_and_removed():
    stopped, older = pull("owner/tiny:int8"), pull("owner/tiny:f32")
    Path(f"{stopped}.nspeed-resume").mkdir()
    stopped.rename(f"{stopped}.nspeed-resume/matrices")
    older.with_name("record.json").unlink()
    assert "unfinished" in ns_ok("list").stdout
    assert listed().keys() == {"owner/tiny:int8", "tiny-f32"}
    ns_ok("rm", *listed())
    assert list(Path("cache").iterdir()) == []


def test_making_a_model_again_leaves_a_persons_file_beside_it(checkpoint):
    shutil.copytree(checkpoint, "local")
    old = pull("local:int8")
    (mine := old.with_name("mine.gguf")).touch()
    os.utime("local/config.json", (1, 1))
    assert {pull("local:int8"), mine} == set(old.parent.glob("*.gguf")) - {old}
    assert not old.exists()


def test_rm_follows_no_link_and_takes_no_path():
    path = pull("owner/tiny:int8")
    Path("mine").mkdir()
    symlink(path, path.rename("mine/model.gguf").absolute())
    Path(f"{path}.nspeed-resume").symlink_to(Path("mine").absolute())
    before = folder_contents(Path("mine"))
    for name in ("..", path, path.parent, f"{path.parent}/../../mine"):
        assert_refused(["rm", name], 1, "only what is there is removed")
    assert "Removed owner/tiny:int8 from the list" in ns_ok("rm", "owner/tiny:int8").stdout
    assert folder_contents(Path("mine")) == before


def test_a_model_that_is_in_use_runs_on_after_rm():
    with nspeed.load("owner/tiny:int8", threads=1) as model:
        ns_ok("rm", "owner/tiny:int8")
        text = model.generate("Hi", max_new_tokens=4).text
    with nspeed.load("owner/tiny:int8", threads=1) as model:
        assert model.generate("Hi", max_new_tokens=4).text == text
