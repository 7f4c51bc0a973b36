"""Ready GGUF files, named by repository and tag or by file."""

from pathlib import Path

import numpy as np
import pytest

import nspeed
from nspeed.api.load import model_path
from support.commands import assert_refused, ns_json, ns_ok
from support.conversion import TOKENS
from support.hub import mock_hub
from support.models.checkpoints import TRAINING_TEXT, reference_logits, tiny_checkpoint
from support.models.gemma_vision import gemma3, gemma3_mmproj
from support.models.vision import picture
from support.weights.foreign_files import foreign_file

REPO = "owner/tiny-GGUF"
FILES = [
    *("config.json", "imatrix_unsloth.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf", "mtp-tiny-Q8_0.gguf"),
    *("tiny-Q4_K_M.gguf", "tiny-Q4_0.gguf", "tiny-Q4_0_4_4.gguf", "tiny-UD-Q4_K_XL.gguf", "tiny.fp16.gguf"),
    *("tiny-Q2_K-imatrix.gguf", "tiny-UD-Q2_K.gguf", "Q6_K/model.gguf"),
    *("tiny-q8_0.gguf", "tiny-q8_0-00001-of-00002.gguf", "tiny-q8_0-00002-of-00002.gguf"),
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as mock:
        yield mock


def publish(hub, names, repo=REPO, **options):
    hub.publish(repo, {name: name.encode() for name in names}, **options)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (f"{REPO}:Q4_K_M", "tiny-Q4_K_M.gguf"),
        (f"hf.co/{REPO}:q4_0", "tiny-Q4_0.gguf"),
        (f"https://huggingface.co/{REPO}:latest", "tiny-Q4_K_M.gguf"),
        (f"{REPO}:UD-Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
        (f"{REPO}:Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
        (f"{REPO}:Q2_K", "tiny-Q2_K-imatrix.gguf"),
        (f"{REPO}:F16", "tiny.fp16.gguf"),
        (f"{REPO}:Q6_K", "Q6_K/model.gguf"),
        (f"{REPO}:Q8_0", "tiny-q8_0.gguf"),
        (f"hf.co/{REPO}/Q6_K/model.gguf", "Q6_K/model.gguf"),
        (f"https://huggingface.co/{REPO}/resolve/main/tiny-Q4_0.gguf?download=true", "tiny-Q4_0.gguf"),
    ],
)
def test_a_name_fetches_its_file_and_one_projector_and_then_works_offline(hub, name, file):
    publish(hub, FILES)
    assert (path := model_path(name)).read_text() == file
    assert hub.fetched == {file, "mmproj-F16.gguf"}
    hub.online = False
    assert model_path(name) == path


@pytest.mark.parametrize(
    ("tags", "nearest"),
    [
        ("Q8_0 Q4_K_S Q4_K_M", "Q4_K_M"),
        ("Q4_0 UD-Q4_K_XL", "UD-Q4_K_XL"),
        ("Q3_K_M Q5_K_M F16", "Q5_K_M"),
        ("BF16 Q8_0", "Q8_0"),
    ],
)
def test_with_no_tag_the_nearest_to_q4_k_m_is_taken_and_named(hub, caplog, tags, nearest):
    publish(hub, [f"tiny-{tag}.gguf" for tag in tags.split()], "owner/plain")
    with caplog.at_level("INFO", "nspeed"):
        assert model_path("owner/plain").name == f"tiny-{nearest}.gguf"
    assert f"Using owner/plain:{nearest}." in caplog.text


def test_a_link_keeps_its_revision(hub):
    hub.publish(REPO, {"a.gguf": b"old"}, branch="v1")
    hub.publish(REPO, {"a.gguf": b"new"})
    assert [model_path(f"hf.co/{REPO}/blob/{one}/a.gguf").read_text() for one in ("v1", "main")] == ["old", "new"]


@pytest.mark.parametrize(
    ("files", "name", "words"),
    [
        (FILES, f"{REPO}:Q5_K_M", "one of FP16, Q2_K, Q4_0, Q4_0_4_4, Q4_K_M, Q6_K, Q8_0, UD-Q2_K, UD-Q4_K_XL."),
        (FILES, f"{REPO}:int4", "has no tag int4"),
        (FILES, f"hf.co/{REPO}/other.gguf", "has no file other.gguf"),
        (FILES, "owner/other-GGUF:Q4_K_M", "nor a model on the hub"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], f"{REPO}:Q8_0", f"hf.co/{REPO}/a-Q8_0.gguf, hf.co/{REPO}/b-Q8_0.gguf"),
        (["a-Q8_0-00001-of-00002.gguf"], f"{REPO}:Q8_0", "lacks the part a-Q8_0-00002-of-00002.gguf"),
    ],
)
def test_a_name_that_fits_no_single_file_says_what_there_is(hub, files, name, words):
    publish(hub, files)
    assert_refused(["pull", name], 1, words)
    assert not hub.fetched


def test_commands_that_cannot_use_a_ready_file_do_not_fetch_it(hub):
    publish(hub, FILES)
    assert_refused(["convert", f"{REPO}:F16"], 1, "needs no converting")
    assert_refused(["quantize", f"{REPO}:Q8_0"], 1, "already quantized")


def test_a_local_path_with_a_colon_wins(hub):
    publish(hub, FILES)
    Path("owner").mkdir()
    (local := Path(f"{REPO}:Q4_K_M")).write_text("mine")
    assert model_path(f"{REPO}:Q4_K_M") == local
    assert not hub.fetched


@pytest.mark.parametrize("serves_trees", [True, False])
def test_a_download_that_stopped_is_not_taken_for_whole(hub, serves_trees):
    parts = [f"a-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    publish(hub, parts)
    hub.broken, hub.serves_trees = {parts[1]}, serves_trees
    for hub.online in (True, False):
        with pytest.raises(nspeed.CheckpointError, match=f"lacks {parts[1]}"):
            model_path(f"{REPO}:Q8_0")
    hub.online, hub.broken = True, set()
    assert model_path(f"{REPO}:Q8_0").with_name(parts[1]).is_file()


def test_a_split_file_in_a_folder_serves_in_the_commands(hub, tmp_path):
    checkpoint, name = tiny_checkpoint(tmp_path / "tiny"), f"{REPO}:F32"
    (tmp_path / "repo/F32").mkdir(parents=True)
    foreign_file(tmp_path / "repo/F32/tiny-F32.gguf", checkpoint, split_max_tensors=11)
    hub.publish(REPO, tmp_path / "repo")
    with nspeed.load(f"hf.co/{REPO}/F32/tiny-F32-00002-of-00002.gguf", threads=1) as model:
        np.testing.assert_allclose(model.logits(TOKENS), reference_logits(checkpoint, TOKENS), atol=1e-4)
    hub.online = False
    Path("text.txt").write_text(TRAINING_TEXT)
    flags = "--dataset", "text.txt", "-c", 16, "--chunks", 1, "-t", 1
    assert ns_json("perplexity", "-m", checkpoint, "--reference", name, *flags)["results"][0]["kl"] < 1e-6
    assert ns_json("run", "-m", name, "--draft", name, "-p", "Once", "-n", 2, "-t", 1)["results"]
    assert ns_ok("quantize", "-m", name, "--method", "rtn", "-t", 1).stdout.startswith("Wrote tiny-int4-g128.gguf")


def test_the_repositorys_projector_serves_a_model_in_a_folder_offline(hub, tmp_path):
    original, text, image = gemma3(tmp_path / "gemma"), "the <start_of_image> fox", picture(1)
    (tmp_path / "repo/F32").mkdir(parents=True)
    nspeed.convert_model(tmp_path / "gemma", "repo/F32/fox-F32.gguf", text_only=True)
    gemma3_mmproj(tmp_path / "repo/mmproj-F32.gguf", original, name="Some folder's name")
    hub.publish(REPO, tmp_path / "repo")
    ns_ok("pull", f"{REPO}:F32")
    hub.online, length = False, {"max_new_tokens": 4, "min_new_tokens": 4}
    with nspeed.load(f"{REPO}:F32", threads=1) as model:
        result = model.generate(text, images=image, **length)
    assert result.token_ids == original.generate(original.inputs(text, [image]), **length)[0]
