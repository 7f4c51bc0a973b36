"""Models from a mock hub, and from what its cache holds in an outage."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import transformers

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.convert.cached import cached_conversion, checkpoint_state
from nspeed.convert.hub import checkpoint_folder, tokenizer_folder
from nspeed.errors import CheckpointError, OptionError
from nspeed.utils.hub import download_bars
from support.commands import assert_refused
from support.conversion import read_all
from support.hub import mock_hub
from support.models.checkpoints import tiny_checkpoint

REPO = "owner/tiny"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    saved = {path.name: path.read_bytes() for path in tiny_checkpoint(tmp_path_factory.mktemp("tiny")).iterdir()}
    return saved | {TOOL_TEMPLATE: b"{{ tools }}"}


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    return (tiny_checkpoint(tmp_path_factory.mktemp("other"), seed=1) / "model.safetensors").read_bytes()


@pytest.fixture(autouse=True)
def hub(files, tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as mock:
        mock.files = dict(files)
        mock.commit = mock.refs[REPO, "v1"] = mock.publish(REPO, mock.files)
        mock.publish("tiny", mock.files)
        yield mock


def as_shard(weights):
    index = json.dumps({"weight_map": {"lm_head.weight": "model-00001-of-00001.safetensors"}}).encode()
    return {"model-00001-of-00001.safetensors": weights, "model.safetensors.index.json": index}


def converted():
    return cached_conversion(REPO, "f32", "f32", lambda path, commit: nspeed.convert_model(REPO, path, revision=commit))


@pytest.mark.parametrize("model", [REPO, "tiny"])
def test_only_the_needed_files_are_downloaded(hub, files, model):
    hub.files |= dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "other.safetensors", "modeling.py"], b"x")
    metadata = open_checkpoint(model).metadata
    assert (metadata["general.name"], metadata["tokenizer.chat_template.tool_use"]) == ("tiny", "{{ tools }}")
    assert hub.fetched == files.keys()


def test_a_tokenizer_comes_without_the_weights(hub, files):
    assert (tokenizer_folder(REPO, None) / TOOL_TEMPLATE).is_file()
    assert hub.fetched == files.keys() - {"model.safetensors"}


def test_shards_come_from_the_index(hub):
    hub.files["part-1.safetensors"] = hub.files.pop("model.safetensors")
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": "part-1.safetensors"}}).encode()
    assert "output.weight" in open_checkpoint(REPO).tensors
    hub.files["part-2.safetensors"] = hub.files.pop("part-1.safetensors")
    hub.publish(REPO, hub.files)
    with pytest.raises(CheckpointError, match=r"lacks part-1\.safetensors"):
        checkpoint_folder(REPO)


def test_the_weights_that_the_config_names_are_fetched(hub, other_weights):
    config = json.loads(hub.files["config.json"]) | {"transformers_weights": "tuned/weights.safetensors"}
    hub.files |= {"config.json": json.dumps(config).encode(), "tuned/weights.safetensors": other_weights}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint_folder(REPO)).lm_head.weight
    np.testing.assert_array_equal(read_all(open_checkpoint(REPO))["output.weight"], theirs.detach())
    assert "model.safetensors" not in hub.fetched


def test_a_lone_file_beside_shards_must_be_their_copy(hub, files, other_weights):
    hub.publish(REPO, files | as_shard(files["model.safetensors"]))
    assert "output.weight" in open_checkpoint(REPO).tensors
    hub.publish(REPO, files | as_shard(other_weights))
    with pytest.raises(CheckpointError, match="two sets of weights"):
        open_checkpoint(REPO)


def test_an_adapter_beside_the_weights_is_not_overlooked(hub):
    hub.files |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    with pytest.raises(CheckpointError, match=r"--lora owner/tiny.*hf download"):
        open_checkpoint(REPO)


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


@pytest.mark.parametrize("revision", [None, "v1", "commit"])
def test_without_a_network_the_cache_answers(hub, revision):
    revision = hub.commit if revision == "commit" else revision
    hub.online = False
    with pytest.raises(CheckpointError, match="hub cannot be reached"):
        checkpoint_folder("owner/tiny", revision=revision)
    hub.online = True
    folder = checkpoint_folder("owner/tiny", revision=revision)
    hub.online = False
    assert checkpoint_folder("owner/tiny", revision=revision) == folder
    assert checkpoint_state("owner/tiny", revision=revision).identity == hub.commit


def test_no_file_may_be_missing_in_an_outage(hub, files):
    folder = checkpoint_folder(REPO)
    hub.online = False
    for name in files:
        (folder / name).rename("aside")
        with pytest.raises(CheckpointError, match=f"incomplete.* lacks {name}"):
            converted()
        Path("aside").rename(folder / name)
    assert not list(Path("cache").rglob("*.gguf"))


@pytest.mark.parametrize("broken", ["config.json", "tokenizer.json", "model.safetensors"])
def test_an_update_that_was_cut_short_leaves_the_newest_whole_snapshot_in_use(hub, files, other_weights, broken):
    os.utime(checkpoint_folder(REPO), (1, 1))
    hub.publish(REPO, files)
    newest = checkpoint_folder(REPO)
    os.utime(newest, (2, 2))
    hub.publish(REPO, files, "experiment")
    checkpoint_folder(REPO, revision="experiment")
    update = hub.publish(REPO, files | {"model.safetensors": other_weights})
    hub.broken = {broken}
    assert checkpoint_folder(REPO) == newest
    hub.online = False
    assert checkpoint_folder(REPO) == newest
    assert checkpoint_state(REPO).identity == newest.name
    with pytest.raises(CheckpointError, match="the hub"):
        checkpoint_folder(REPO, revision=update)


def test_an_older_snapshots_file_is_not_kept_as_the_newer_ones(hub, files, other_weights):
    old = converted().read_bytes()
    hub.publish(REPO, files | {"model.safetensors": other_weights})
    hub.broken = {"model.safetensors"}
    assert converted().read_bytes() == old
    hub.broken = set()
    assert converted().read_bytes() == nspeed.convert_model(REPO, "new.gguf").read_bytes() != old


@pytest.mark.parametrize("is_listed", [False, True])
def test_what_transformers_fetched_is_enough_in_an_outage(hub, is_listed):
    hub.files |= dict.fromkeys(["vocab.txt", "preprocessor_config.json", "pytorch_model.bin"], b"{}")
    del hub.files[TOOL_TEMPLATE]
    if is_listed:
        huggingface_hub.snapshot_download(REPO, allow_patterns="config.json")
    transformers.AutoModelForCausalLM.from_pretrained(REPO)
    hub.online = False
    with pytest.raises(CheckpointError, match="incomplete"):
        checkpoint_folder(REPO)
    hub.online = True
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPO)
    hub.online = False
    assert open_checkpoint(REPO).metadata["tokenizer.chat_template"] == tokenizer.chat_template


def test_a_file_from_a_cache_without_a_listing_is_made_again_when_more_arrives(hub, files):
    for name in files.keys() - {TOOL_TEMPLATE}:
        huggingface_hub.hf_hub_download(REPO, name)
    hub.online = False
    assert b"{{ tools }}" not in converted().read_bytes()
    hub.online = True
    assert b"{{ tools }}" in converted().read_bytes()


def test_a_mirror_without_trees_serves_too(hub, files):
    hub.serves_trees = False
    folder = checkpoint_folder(REPO)
    hub.online = False
    assert (checkpoint_folder(REPO), hub.fetched) == (folder, files.keys())


def test_our_cached_file_needs_no_download(hub):
    path = converted()
    shutil.rmtree("hub-cache")
    hub.fetched.clear()
    assert (converted(), hub.fetched) == (path, set())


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
    assert checkpoint_state("owner/tiny").identity == hub.commit
    update = hub.publish(REPO, hub.files)
    assert checkpoint_state("owner/tiny").identity == update
    assert not hub.fetched


def test_a_folders_identity_follows_its_checkpoint(tmp_path):
    folder = tiny_checkpoint(tmp_path / "one")
    identity = checkpoint_state(folder).identity
    (folder / "converted.gguf").touch()
    assert checkpoint_state("one").identity == identity != checkpoint_state(tiny_checkpoint(tmp_path / "two")).identity
    os.utime(folder / "model.safetensors", ns=(0, 0))
    assert checkpoint_state(folder).identity != identity
    identity = checkpoint_state(folder).identity
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("{{ tools }}")
    assert checkpoint_state(folder).identity != identity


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
