"""Files with the architecture names, keys and tensor names that Ollama's converters have written."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import transformers

import nspeed
from nspeed.convert.llama_cpp.gguf_import import foreign_graph
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import ModelSource
from support.models.checkpoints import SIZES
from support.models.family_cases import TOKENS, Case, all_cases
from support.weights.foreign_files import with_foreign_keys

CASES = {case.name: case for case in all_cases()}
CASES["olmo3"] = Case("olmo3", config=SIZES["llama"] | {"num_hidden_layers": 4, "sliding_window": 8})
TOWER = ["v.patch_embd.weight", "mm.0.weight"]
VISION = {"vision.block_count": 1, "vision.rope.freq_base": 100.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
MAGNITUDE = "rope.scaling.attn_factor"
GPT_OSS_NAMES = [("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")]
DELTA = {"attention.recurrent_layers": None, "feed_forward_length": 0, "attention.head_count_kv": [0, 2, 2]}
QWEN_3_5 = DELTA | VISION | {"image_token_id": 7, "vision_start_token_id": 5, "rope.mrope_interleaved": True}
QWEN_3_5 |= {key: [11, 11, 10] for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")}
DT = [("ssm_dt.bias", "ssm_dt")]
GLM_SIZES = {"key_length": 40, "value_length": 24, "key_length_mla": 40, "value_length_mla": 32, "head_count_kv": 4}
NO_SCALING = {f"rope.scaling.{key}": 0.0 for key in ("factor", "beta_fast", "beta_slow")} | {"rope.scaling.type": ""}
DAMAGE = ("text", ["a", "b", "c"], np.uint64(2**63), np.float32("nan"), np.float32(-10), np.zeros(0), np.zeros(3), True)


def ministral(**magnitudes):
    config = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "beta_fast": 4.0} | magnitudes}
    keys = dict.fromkeys((MAGNITUDE, "attention.temperature_scale", "attention.temperature_length"))
    keys |= {"rope.scaling_beta": 0.3, "rope.scaling.beta_fast": 4.0, "rope.scaling.yarn_beta_fast": None}
    keys |= {f"rope.scaling.{name}": value for name, value in magnitudes.items()}
    return {"case": "ministral3", "config": config, "keys": keys}


def olmo(architecture, **keys):
    full = YARN | {"attention_factor": 1.4}
    ropes = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 500.0}}
    keys |= {MAGNITUDE: 1.4, "rope.freq_base_swa": None}
    return {"case": "olmo3", "config": {"rope_parameters": ropes}, "architecture": architecture, "keys": keys}


FILES = {
    "gptoss": {
        "case": "gpt_oss",
        "architecture": "gptoss",
        "keys": dict.fromkeys(("rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length")),
        "renames": GPT_OSS_NAMES,
    },
    "mistral small": {
        "case": "mistral3-small",
        "architecture": "mistral3",
        "keys": NO_SCALING | VISION | {"image_token_index": 10, "spatial_merge_size": 2, "mm.projector_bias": False},
        "more": TOWER,
    },
    "ministral": ministral(mscale=1.5, mscale_all_dim=0.5),
    "devstral": ministral(mscale=1.0, mscale_all_dim=0.0),
    "olmo3": olmo("olmo3"),
    "olmo3 as olmo2": olmo("olmo2", **{"tokenizer.ggml.scores": [0.0] * 320}),
    "glm flash": {
        "case": "glm4_moe_lite",
        "architecture": "glm4moelite",
        "keys": {f"attention.{key}": size for key, size in GLM_SIZES.items()},
    },
    "qwen3.5": {
        "case": "qwen3_5_moe",
        "keys": QWEN_3_5 | {"ssm.v_head_reordered": True},
        "renames": DT,
        "more": [*TOWER, "mtp.fc.weight"],
    },
    "qwen3-next": {"case": "qwen3_next", "keys": DELTA | {"norm_top_k_prob": True}, "renames": DT},
    "qwen3-next as qwen3.5": {"case": "qwen3_next", "architecture": "qwen35moe", "keys": {}},
    "qwen3-vl": {
        "case": "qwen3_vl_moe",
        "keys": dict.fromkeys(("rope.dimension_sections", "n_deepstack_layers", "expert_weights_norm"))
        | {"rope.mrope_section": [24, 20, 20], "vision.deepstack_visual_indexes": [0, 1], "norm_top_k_prob": True},
        "more": TOWER,
    },
    "nemotron-h": {
        "case": "nemotron_h-latent",
        "architecture": "nemotron_h_omni",
        "keys": VISION | {"moe_latent_size": None, "rope.freq_base": 1e4, "expert_shared_count": 1},
        "renames": [("ffn_latent_down", "ffn_latent_in"), ("ffn_latent_up", "ffn_latent_out")],
        "more": [*TOWER, "a.blk.0.attn_q.weight", "mtp.layers.0.norm.weight"],
    },
    "lfm2": {"case": "lfm2", "keys": {"feed_forward_length": 7}, "renames": [("token_embd_norm", "output_norm")]},
    "gemma4": {
        "case": "gemma4_text-unusual-experts",
        "keys": VISION
        | {"audio.block_count": 1, "final_logit_softcapping": None, "nspeed.activation": "silu"}
        | {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"},
        "renames": [("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")],
        "more": [*TOWER, "a.conv1d.0.weight"],
    },
}


def write(folder, case, keys, config=None, more=(), **spelling):
    oracle = replace(CASES[case], config=CASES[case].config | (config or {})).prepare(folder)
    return with_foreign_keys(folder / "ollama.gguf", folder, keys, more, **spelling), oracle


@pytest.mark.parametrize("name", FILES)
def test_its_file_gives_transformers_logits_and_a_damaged_key_no_crash(tmp_path, name):
    path, oracle = write(tmp_path, **FILES[name])
    with nspeed.load(path, threads=1, prompt_chunk=7) as model:
        np.testing.assert_allclose(model.logits(TOKENS), oracle.logits(TOKENS), rtol=0, atol=1e-4)
    with ModelFile(path) as file:
        source = file.source()
        for key in [key for key in source.metadata if key.endswith(tuple(FILES[name]["keys"]))]:
            for value in DAMAGE:
                with suppress(nspeed.ModelFileError):  # Any other error fails the test.
                    foreign_graph(ModelSource({**source.metadata, key: value}, source.tensors), "damaged.gguf")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptoss", {"renames": [("ffn_gate_exps", "ffn_gate_up_exps")]}, "alternate in ffn_gate_up_exps"),
        ("ministral", {"keys": {"rope.scaling_beta": 0.3, "rope.scaling.type": None}}, "lacks YaRN's"),
        ("qwen3-next", {"keys": {"attention.head_count_kv": [0, 2, 1]}}, "head_count_kv"),
        ("ministral", {"keys": {"attention.causal": False}}, "not causal"),
        ("lfm2", {"more": ["blk.0.unknown.weight"]}, "blk.0.unknown.weight"),
    ],
)
def test_a_file_that_would_run_wrong_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(nspeed.ModelFileError, match=message):
        nspeed.load(write(tmp_path, **FILES[name] | changes)[0], threads=1)


def test_a_file_without_a_template_chats_with_that_of_the_original(tmp_path):
    spelling = FILES["gptoss"] | {"keys": FILES["gptoss"]["keys"] | {"tokenizer.chat_template": None}}
    path, chat = write(tmp_path, **spelling)[0], [{"role": "user", "content": "Hello"}]
    with nspeed.load(path, threads=1) as model, pytest.raises(nspeed.InputError, match="no chat template"):
        model.tokenizer.encode_chat(chat)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        chat, add_generation_prompt=True
    )
    with nspeed.load(path, threads=1, tokenizer=tmp_path) as model:
        assert model.tokenizer.encode_chat(chat) == expected["input_ids"]
