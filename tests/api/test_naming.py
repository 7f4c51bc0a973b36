"""Checkpoints with and without a tag, and adapters, as the names of models."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

import nspeed
from nspeed.api import saving
from nspeed.api.load import model_path
from nspeed.formats.model_file import ModelFile
from support.commands import assert_refused, ns_ok
from support.conversion import TOKENS
from support.hub import mock_hub
from support.models.checkpoints import reference_logits, reference_model, tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("root") / "tiny", dtype="bfloat16")


@pytest.fixture(autouse=True)
def hub(checkpoint, tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as mock:
        mock.publish("owner/tiny", checkpoint)
        yield mock


def logits(model):
    with nspeed.load(model, threads=1) as loaded:
        return loaded.logits(TOKENS)


@torch.no_grad()
def train(checkpoint, base, seed=0):
    """Save the adapter `tuned`, which names `base`, and return the logits that PEFT gives with it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(reference_model(checkpoint), config).eval()
    model.save_pretrained("tuned")
    path = Path("tuned/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
    return model(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "bf16"), ("float16", "f16"), ("float32", "f32")])
def test_a_bare_checkpoint_runs_as_f32_does_from_its_own_type(tmp_path, caplog, dtype, stored):
    folder = tiny_checkpoint(tmp_path / "a", dtype=dtype)
    with caplog.at_level("INFO", "nspeed"):
        found = logits(folder)
    assert caplog.text.count(":int4") == 1
    np.testing.assert_array_equal(found, logits(nspeed.convert_model(folder)))
    np.testing.assert_allclose(found, reference_logits(folder, TOKENS), atol=1e-4)
    with ModelFile(model_path(folder)) as file:
        assert {one.format.label for one in file.weights.values() if len(one.shape) > 1} == {stored}


def test_a_file_made_from_an_exact_one_has_the_usual_cache():
    with nspeed.load(nspeed.quantize_model(model_path("owner/tiny"), weight_dtype="int8")) as model:
        assert model.engine.memory_dtype == "f16"


@pytest.mark.parametrize(
    ("tag", "flags"), [("int4", []), ("INT8", ["--weight_dtype", "int8"]), ("Q8_0", ["--precision", "q8_0"])]
)
def test_a_tag_gives_the_file_of_ns_quantize_once(hub, monkeypatch, tag, flags):
    monkeypatch.setattr("nspeed.quantize.calibration.session.USUAL_LENGTH", 16)
    steps = []
    path = model_path(f"owner/tiny:{tag}", threads=1, progress=lambda *step: steps.append(step))
    ns_ok("quantize", "owner/tiny", *flags, "-o", "flags.gguf", "-t", 1)
    assert steps
    assert path.read_bytes() == Path("flags.gguf").read_bytes()
    for hub.online in (True, False):
        assert model_path(f"hf.co/owner/tiny:{tag.lower()}", progress=lambda *_: pytest.fail("made again")) == path
    next(Path("hub-cache").rglob("model.safetensors")).unlink()
    assert model_path(f"owner/tiny:{tag}") == path
    shutil.rmtree("hub-cache")
    assert model_path(f"owner/tiny:{tag}") == path


def test_a_stopped_calibration_goes_on_in_the_cache(monkeypatch, caplog):
    def stop(*_):
        if any(len(path.read_bytes().splitlines()) > 3 for path in Path("cache").rglob("journal")):
            raise KeyboardInterrupt

    monkeypatch.setattr("nspeed.quantize.calibration.session.USUAL_LENGTH", 16)
    with pytest.raises(KeyboardInterrupt):
        model_path("owner/tiny:int4", threads=1, progress=stop)
    assert not list(Path("cache").rglob("*.gguf"))
    with caplog.at_level("INFO", "nspeed"):
        path = model_path("owner/tiny:int4", threads=1)
    assert "Resuming a stopped run" in caplog.text
    assert path.read_bytes() == nspeed.quantize_model("owner/tiny", threads=1).read_bytes()


def test_a_tag_sets_the_type_that_a_command_writes(checkpoint):
    assert ns_ok("convert", "owner/tiny:bf16").stdout.startswith("Wrote tiny-bf16.gguf")
    ns_ok("quantize", f"{checkpoint}:int8", "-o", "a.gguf")
    assert Path("a.gguf").read_bytes() == model_path(f"{checkpoint}:int8").read_bytes()


def test_a_new_commit_replaces_the_file(hub, tmp_path):
    old = model_path("owner/tiny:int8")
    hub.publish("owner/tiny", tiny_checkpoint(tmp_path / "new", seed=1))
    assert model_path("owner/tiny:int8").is_file()
    assert not old.exists()


def test_a_tag_that_cannot_apply_is_refused_before_any_download():
    Path("a.gguf").touch()
    assert_refused(["pull", "owner/tiny:int9"], 2, "'int9'", "int4", "q4_k_m")
    assert_refused(["pull", "a.gguf:int4"], 2, "is a file", "ns-quantize")
    assert_refused(["convert", "owner/tiny:int4"], 2, "ns-quantize owner/tiny:int4")
    assert_refused(["quantize", "owner/tiny:int4", "--precision", "q8_0"], 2, "names its type already")
    assert_refused(["quantize", "a.gguf", "--lora", "tuned"], 2, "is a file")


def test_an_adapter_runs_as_in_peft_and_follows_its_folder(checkpoint):
    for seed in (1, 2):
        expected = train(checkpoint, str(checkpoint), seed)
        np.testing.assert_allclose(logits("tuned"), expected, atol=1e-4)
    assert len(list(Path("cache").rglob("*.gguf"))) == 1


def test_an_adapter_on_the_hub_runs_offline_on_the_original_of_unsloths_copy(hub, checkpoint):
    expected = train(checkpoint, "unsloth/tiny-unsloth-bnb-4bit")
    shutil.copy(checkpoint / "config.json", "tuned")
    hub.publish("unsloth/tiny", checkpoint)
    hub.publish("me/tuned", Path("tuned"))
    for hub.online in (True, False):
        np.testing.assert_allclose(logits("me/tuned"), expected, atol=1e-4)


def test_every_way_to_quantize_an_adapter_gives_the_merged_models_file(checkpoint):
    train(checkpoint, "owner/tiny")
    merged = nspeed.convert_model("owner/tiny", "merged.gguf", lora="tuned")
    expected = logits(nspeed.quantize_model(merged, weight_dtype="int8"))
    for names in (["owner/tiny", "--lora", "tuned"], ["tuned"], ["--lora", "tuned"]):
        path = ns_ok("quantize", *names, "--weight_dtype", "int8").stdout.split()[1].rstrip(":")
        assert path.startswith("tiny-tuned-int8")
        np.testing.assert_array_equal(logits(path), expected)
    np.testing.assert_array_equal(logits("tuned:int8"), expected)
    assert "Logits: ok" in ns_ok("convert", "tuned", "--verify").stdout


@pytest.mark.parametrize(("base", "words"), [("/gone/model", "'/gone/model', which is not here"), (None, "its base")])
def test_an_adapter_without_its_base_says_how_to_name_one(checkpoint, base, words):
    train(checkpoint, base)
    assert_refused(["run", "-m", "tuned", "-p", "a"], 1, words, "ns-quantize BASE_MODEL --lora tuned")


@pytest.mark.parametrize("name", ["owner/tiny:int8", "owner/tuned:int8", "tuned:int8"])
def test_a_change_to_the_model_card_makes_nothing_again(hub, checkpoint, name):
    train(checkpoint, "owner/tiny")
    hub.publish("owner/tuned", Path("tuned"))
    path = model_path(name)
    for (repo, _), files in list(hub.commits.items()):
        hub.publish(repo, files | {"README.md": b"Better words", "onnx/config.json": b"{}"})
    Path("tuned/README.md").write_text("Better words")
    assert model_path(name) == path
    model_path("owner/tiny")  # The hub's cache then has the new commit.
    hub.online = False
    assert model_path(name) == path


@pytest.mark.parametrize("serves_hashes", [True, False])
def test_a_change_to_the_template_alone_makes_the_file_again(hub, serves_hashes):
    hub.serves_hashes = serves_hashes
    (files,) = hub.commits.values()
    for template in ("{{ 1 }}", "{{ 2 }}", "{{ 1 }}"):
        hub.publish("owner/tiny", files | {"chat_template.jinja": template.encode()})
        with nspeed.load("owner/tiny", threads=1) as model:
            assert model.tokenizer.chat_template == template


@pytest.mark.parametrize(
    "args",
    [
        ["convert", "owner/tiny"],
        ["pull", "owner/tiny"],
        ["pull", "owner/tiny:f32"],
        ["export", "-m", "owner/tiny", "-o", "onnx"],
    ],
)
def test_a_conversion_takes_the_threads_that_it_is_given(monkeypatch, args):
    used, save = [], saving.save_model
    monkeypatch.setattr(
        saving, "save_model", lambda *given, **named: used.append(named["threads"]) or save(*given, **named)
    )
    ns_ok(*args, "-t", 1)
    assert used == [1]


@pytest.mark.parametrize("tag", ["", ":f32", ":int8"])
def test_only_a_file_that_was_asked_for_gets_notes_on_llama_cpp(checkpoint, tag):
    shutil.copytree(checkpoint, "local")
    Path("local/generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6, 7, 8]}))
    assert "llama.cpp" not in ns_ok("pull", f"local{tag}").stderr
    assert "llama.cpp" in ns_ok("convert", "local").stderr
