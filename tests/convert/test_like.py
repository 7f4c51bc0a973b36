"""A model type that we lack: the families that are offered for it, and trying it as one of them."""

import json
import sys

import numpy as np
import pytest

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.convert.verification.verify import verify
from nspeed.formats.model_file import ModelFile
from support.commands import assert_refused, folder_contents, ns
from support.conversion import TOKENS, convert, edit_config
from support.hub import mock_hub
from support.models.checkpoints import SIZES, reference_logits, tiny_checkpoint

TINY = SIZES["llama"] | {"head_dim": 16, "pad_token_id": None}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def seed(tmp_path, monkeypatch):
    """Without biases, Seed-OSS computes what Llama does."""
    monkeypatch.chdir(tmp_path)
    return tiny_checkpoint(tmp_path / "seed", "seed_oss", **TINY, attention_bias=False)


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen3", {}), ("gemma2", {}), ("qwen3_moe", EXPERTS), ("granite", {"residual_multiplier": 0.5}), ("phi3", {})],
)
def test_the_nearest_family_is_found_whatever_the_name(tmp_path, family, config):
    folder = edit_config(tiny_checkpoint(tmp_path, family, **TINY, **config), model_type="llama9")
    with pytest.raises(
        nspeed.Error, match=rf"'llama9' are not.*config: {family} \(the same tensors\).*--like {family}`"
    ):
        open_checkpoint(folder)


def test_a_model_of_another_kind_is_offered_none(tmp_path):
    folder = tiny_checkpoint(tmp_path, "rwkv", hidden_size=32, num_hidden_layers=2)
    with pytest.raises(nspeed.Error, match="No family that nspeed has is near"):
        open_checkpoint(folder)


def test_a_multimodal_model_is_judged_by_its_text_model(tmp_path):
    path = tiny_checkpoint(tmp_path, "qwen3_moe", **TINY, **EXPERTS) / "config.json"
    path.write_text(json.dumps({"model_type": "new_vl", "text_config": json.loads(path.read_text())}))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(nspeed.Error, match=r"nearest to its text model: qwen3_moe.*--like"):
        open_checkpoint(tmp_path)


def test_a_hub_model_is_judged_without_its_weights_and_can_be_tried(seed, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in seed.iterdir()}
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish("owner/lone", files)
        with pytest.raises(nspeed.Error, match=r"nearest by its config: .*--like"):
            nspeed.convert_model("owner/lone")
        assert hub.fetched == {"config.json"}
        header = json.loads(files["model.safetensors"][8:][: int.from_bytes(files["model.safetensors"][:8], "little")])
        index = {"weight_map": dict.fromkeys(header.keys() - {"__metadata__"}, "model-1-of-1.safetensors")}
        files["model-1-of-1.safetensors"] = files.pop("model.safetensors")
        hub.publish(
            "owner/shards", files | {"model.safetensors.index.json": json.dumps(index | {"metadata": {}}).encode()}
        )
        with pytest.raises(nspeed.Error, match=r"llama \(the same tensors\)"):
            nspeed.convert_model("owner/shards")
        assert "model-1-of-1.safetensors" not in hub.fetched
        assert nspeed.convert_model("owner/shards", like="llama").is_file()


def test_a_model_that_matches_is_written(seed):
    result = ns("convert", seed, "--like", "llama")
    assert result.exit_code == 0, result.stderr
    assert all(f"{check}: ok" in result.stdout for check in ("Token ids", "Logits", "RoPE", "Long prompt"))
    with nspeed.load("seed-f32.gguf", threads=1) as model:
        np.testing.assert_allclose(model.logits(TOKENS), reference_logits(seed, TOKENS), rtol=0, atol=1e-4)
    with ModelFile(nspeed.convert_model(seed, like="llama", outtype="bf16")) as file:
        assert file.weights["blk.0.attn_q.weight"].format.label == "bf16"


@pytest.mark.parametrize(
    ("model_type", "config", "like", "failures"),
    [
        # Only one of the two has a window, and the short prompt fits in it.
        ("llama", {"max_position_embeddings": 8192}, "mistral", "Long prompt"),
        ("mistral", {"sliding_window": 400}, "granite", "Long prompt"),
        ("gemma", {}, "llama", "Logits"),  # Its norms add 1 to their weights.
        ("helium", {}, "llama", "Logits"),  # Its RoPE turns other pairs.
    ],
)
def test_a_model_that_differs_leaves_everything_as_it_was(tmp_path, model_type, config, like, failures):
    folder = tiny_checkpoint(tmp_path / "tiny", model_type, **TINY | config)
    if like == "granite":
        edit_config(folder, attention_multiplier=0.25)
    (tmp_path / "m.gguf").write_bytes(b"older")
    before = folder_contents(tmp_path)
    with pytest.raises(nspeed.Error, match=rf"As {like}, .* was not written: {failures} \("):
        nspeed.convert_model(folder, tmp_path / "m.gguf", like=like, outtype="bf16")
    assert folder_contents(tmp_path) == before


def test_rope_that_is_scaled_only_at_its_lowest_frequency_fails(tmp_path):
    rope = LLAMA_3 | {"original_max_position_embeddings": 500_000}
    path = convert(tiny_checkpoint(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 5e5}))
    edit_config(tmp_path, rope_parameters=rope, max_position_embeddings=1_000_000)
    assert "RoPE (its frequencies differ)" in verify(path, tmp_path, like="llama").failures()


def test_another_epsilon_fails(tmp_path):
    path = convert(tiny_checkpoint(tmp_path, rms_norm_eps=1e-6))
    assert not verify(path, edit_config(tmp_path, rms_norm_eps=1e-4), like="llama").ok


def test_what_cannot_be_verified_is_refused(seed, monkeypatch):
    assert_refused(["convert", seed, "--like", "lama"], 2, "'lama'", "--list")
    assert_refused(["convert", seed, "--like", "llama", "--compute_dtype", "int8"], 2, "--like", "--compute_dtype")
    assert_refused(["convert", seed, "--like", "qwen3"], 1, "lacks the tensor", "q_norm")
    (seed / "custom.py").write_text("open('ran', 'w').close()")
    edit_config(seed, model_type="custom", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    assert_refused(["convert", seed, "--like", "llama"], 1, "has no custom model", "never run")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_refused(["convert", seed, "--like", "llama"], 1, "--like", "pip install torch")
    edit_config(seed, quantization_config={"quant_method": "gptq", "bits": 4})
    assert_refused(["convert", seed, "--like", "llama"], 1, "--like", "gptq has quantized")
