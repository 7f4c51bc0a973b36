"""The real hub client and its cache, over a mock transport that opens no connection."""

import errno
import hashlib
import importlib
import json
import os
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils._http import default_client_factory

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.convert.hub import checkpoint_folder, checkpoint_identity
from nspeed.errors import CheckpointError, OptionError
from nspeed.hub_client import download_bars
from support.checkpoints import tiny_checkpoint
from support.commands import assert_refused

httpx = importlib.import_module(errors.HTTPError.__module__)  # httpx or httpx2, by the client's version.


class MockHub:
    def __init__(self, files):
        self.files = files
        self.commit = "a" * 40
        self.fetched = set()
        self.online = True
        self.needed_token = None
        self.portal = False

    def answer(self, request):
        if not self.online:
            raise httpx.ConnectError("no network")
        if self.portal:
            return httpx.Response(200, text="<html>Sign in to this network</html>")
        path = request.url.path
        is_listing = path.startswith("/api/models/")
        repo, _, rest = path.removeprefix("/api/models").partition("/revision/" if is_listing else "/resolve/")
        revision, _, name = rest.partition("/")
        if repo not in ("/owner/tiny", "/tiny"):
            return self.refusal(404, "RepoNotFound")
        if revision not in ("", "main", "v1", self.commit):
            return self.refusal(404, "RevisionNotFound")
        if is_listing:
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json={"id": "owner/tiny", "sha": self.commit, "siblings": siblings})
        if self.needed_token and request.headers.get("authorization") != f"Bearer {self.needed_token}":
            return self.refusal(403, "GatedRepo")
        if name not in self.files:
            return self.refusal(404, "EntryNotFound")
        self.fetched.add(name)
        content = self.files[name]
        headers = {"X-Repo-Commit": self.commit, "ETag": hashlib.sha256(content).hexdigest()}
        return httpx.Response(200, headers=headers, content=content)

    def refusal(self, status, code):
        return httpx.Response(status, headers={"X-Error-Code": code})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {path.name: path.read_bytes() for path in tiny_checkpoint(tmp_path_factory.mktemp("tiny")).iterdir()}


@pytest.fixture(autouse=True)
def hub(files, tmp_path, monkeypatch):
    mock = MockHub(dict(files))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(mock.answer)))
    yield mock
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize("model", ["owner/tiny", "tiny"])
def test_only_the_needed_files_are_downloaded(hub, files, model):
    hub.files |= dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "other.safetensors", "modeling.py"], b"x")
    assert open_checkpoint(model).metadata["general.name"] == "tiny"
    assert hub.fetched == files.keys()


def test_shards_come_from_the_index(hub):
    hub.files["part-1.safetensors"] = hub.files.pop("model.safetensors")
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": "part-1.safetensors"}}).encode()
    assert "output.weight" in open_checkpoint("owner/tiny").tensors
    hub.commit = "b" * 40
    del hub.files["part-1.safetensors"]
    with pytest.raises(CheckpointError, match=r"lacks part-1\.safetensors"):
        checkpoint_folder("owner/tiny")


@pytest.mark.parametrize("config", [{"model_type": "mamba"}, {"model_type": "llama", "hidden_act": "mish"}])
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, config):
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(CheckpointError, match=r"mamba|mish"):
        open_checkpoint("owner/tiny")
    assert hub.fetched == {"config.json"}


@pytest.mark.parametrize(("name", "message"), [("config.json", "no config.json"), ("model.safetensors", "no weights")])
def test_a_repository_that_is_no_checkpoint_is_refused(hub, name, message):
    del hub.files[name]
    with pytest.raises(CheckpointError, match=message):
        checkpoint_folder("owner/tiny")


def test_an_unknown_model_or_revision_is_named():
    with pytest.raises(CheckpointError, match="owner/other is neither a folder here nor a model on the hub"):
        checkpoint_folder("owner/other")
    with pytest.raises(CheckpointError, match="has no revision 'v9'"):
        checkpoint_folder("owner/tiny", revision="v9")


def test_a_gated_model_needs_a_token(hub):
    hub.needed_token = "made-up"
    with pytest.raises(CheckpointError, match=r"is gated.*--token"):
        checkpoint_folder("owner/tiny")
    assert (checkpoint_folder("owner/tiny", token="made-up") / "model.safetensors").is_file()


@pytest.mark.parametrize("revision", [None, "v1", "a" * 40])
def test_without_a_network_the_cache_answers(hub, revision):
    hub.online = False
    with pytest.raises(CheckpointError, match="hub cannot be reached"):
        checkpoint_folder("owner/tiny", revision=revision)
    hub.online = True
    folder = checkpoint_folder("owner/tiny", revision=revision)
    hub.online = False
    assert checkpoint_folder("owner/tiny", revision=revision) == folder
    assert checkpoint_identity("owner/tiny", revision=revision) == hub.commit


def test_a_networks_sign_in_page_is_named_unless_the_cache_can_answer(hub):
    hub.portal = True
    assert_refused(["convert", "owner/tiny"], 1, "web page", "HF_ENDPOINT")
    hub.portal = False
    folder = checkpoint_folder("owner/tiny")
    hub.portal = True
    assert checkpoint_folder("owner/tiny") == folder


def test_a_killed_download_is_named_offline_and_its_leftover_is_removed_later(hub):
    weights = checkpoint_folder("owner/tiny") / "model.safetensors"
    leftover = weights.resolve().rename(f"{weights.resolve()}.0123abcd.incomplete")
    weights.unlink()
    hub.online = False
    assert_refused(["convert", "owner/tiny"], 1, "only a part", "connection")
    hub.online = True
    checkpoint_folder("owner/tiny")
    assert weights.read_bytes() == hub.files[weights.name]
    assert not leftover.exists()


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "Full"), RuntimeError("I/O error: No space left on device")])
def test_a_full_disk_names_the_hubs_cache(monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail)
    with pytest.raises(CheckpointError, match=r"does not fit on the disk.*hub-cache.*HF_HUB_CACHE"):
        checkpoint_folder("owner/tiny")


def test_downloads_draw_bars_only_for_a_command(hub, capsys, monkeypatch):
    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "are_progress_bars_disabled", lambda *_: False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    checkpoint_folder("owner/tiny")
    assert capsys.readouterr().err == ""
    with download_bars():
        checkpoint_folder("tiny")
    assert "model.safetensors" in capsys.readouterr().err


def test_a_hub_models_cached_files_are_never_overwritten():
    weights = checkpoint_folder("owner/tiny") / "model.safetensors"
    for output in (weights, weights.resolve()):
        with pytest.raises(nspeed.ModelFileError, match="overwrite"):
            nspeed.convert_model("owner/tiny", output)


def test_a_hub_models_identity_is_its_commit_and_downloads_nothing(hub):
    assert checkpoint_identity("owner/tiny") == "a" * 40
    hub.commit = "b" * 40
    assert checkpoint_identity("owner/tiny") == "b" * 40
    assert not hub.fetched


def test_a_folders_identity_follows_its_checkpoint(tmp_path):
    folder = tiny_checkpoint(tmp_path / "one")
    identity = checkpoint_identity(folder)
    (folder / "converted.gguf").touch()
    assert checkpoint_identity("one") == identity != checkpoint_identity(tiny_checkpoint(tmp_path / "two"))
    os.utime(folder / "model.safetensors", ns=(0, 0))
    assert checkpoint_identity(folder) != identity


@pytest.mark.parametrize("model", ["./missing", "/no/such/folder", "a/b/c", "missing.gguf", "two words", ""])
def test_a_path_that_is_no_hub_id_is_not_looked_up(hub, model):
    hub.online = False
    with pytest.raises(CheckpointError, match="does not exist"):
        checkpoint_folder(model)


@pytest.mark.parametrize(("content", "message"), [(b"GGUF\x03", "already a GGUF"), (b"{}", "checkpoint's folder")])
def test_a_file_is_not_a_checkpoint(tmp_path, content, message):
    (tmp_path / "model.bin").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        checkpoint_folder("model.bin")


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(OptionError, match="--revision"):
        checkpoint_folder(tmp_path, revision="v1")
