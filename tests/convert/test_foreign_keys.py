"""In another tool's file, an architecture's key means what it does in llama.cpp, and so does its absence."""

import json

import numpy as np
import pytest

import nspeed
from nspeed import ir
from nspeed.api.load import open_model_file
from nspeed.convert import open_checkpoint
from support.conversion import TOKENS
from support.models.checkpoints import SIZES, reference_logits, tiny_checkpoint
from support.weights.foreign_files import foreign_file, with_foreign_keys

TINY = SIZES["llama"] | {"head_dim": 16, "query_pre_attn_scalar": 16, "pad_token_id": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2}
ORIGINAL = "rope.scaling.original_context_length"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TWO_ROPES = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


def gemma_ropes(full, local_base=1e4):
    return {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": local_base}}


# The family, the config of the model that is meant, and keys that say so. None takes a key out.
MEANINGS = [
    ("qwen3", {"rope_parameters": YARN}, {"rope.scaling.yarn_attn_factor": 0.88, "rope.scaling.yarn_ext_factor": 0.5}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.3}}, {}),
    ("qwen3", {"rope_parameters": YARN | {"original_max_position_embeddings": 512}}, {ORIGINAL: 0}),
    ("llama", {}, {"attention.scale": 0.9, "nextn_predict_layers": 0}),
    ("llama", {}, {"attention.head_count": [4, 4], "attention.head_count_kv": [2, 2]}),
    ("gemma3_text", SLIDING, {"attention.sliding_window_pattern": 0, "attention.scale": 0.0}),
    (
        "granite",
        {"attention_multiplier": 0.25},
        dict.fromkeys(("attention.scale", "residual_scale", "embedding_scale"), 0.0),
    ),
    # Granite 4 with attention in every block.
    (
        "granite",
        {},
        {"attention.head_count_kv": [2, 2], "feed_forward_length": [96, 96], "rope.scaling.finetuned": True}
        | {"ssm.conv_kernel": 4, "ssm.state_size": 256, "ssm.group_count": 1, "expert_count": 0},
    ),
    # As Ollama's converter writes them.
    ("llama", {}, {"attention.head_dim": 16}),
    ("llama", {"head_dim": 8}, {"attention.head_dim": 8, "rope.dimension_count": 16}),
    ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, {"expert_weights_norm": None, "norm_top_k_prob": True}),
    ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, {"expert_weights_norm": None, "norm_top_k_prob": False}),
    (
        "gemma3_text",
        TWO_ROPES | {"rope_parameters": gemma_ropes({"rope_type": "default", "rope_theta": 900.0}, 50.0)},
        {
            "rope.freq_base": None,
            "rope.global.freq_base": 900.0,
            "rope.freq_base_swa": None,
            "rope.local.freq_base": 50.0,
        },
    ),
    (
        "gemma3_text",
        TWO_ROPES | {"rope_parameters": gemma_ropes(YARN | {"beta_fast": 4.0})},
        {"rope.scaling.yarn_beta_fast": None, "rope.scaling.beta_fast": 4.0, "rope.scaling.extrapolation_factor": 1.0},
    ),
    # Its older converter gives a soft cap to a model that has none, and its newer one only the config's.
    (
        "gemma3_text",
        TWO_ROPES,
        {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0},
    ),
    ("gemma3_text", TWO_ROPES | {"final_logit_softcapping": 30.0}, {"rope.local.freq_base": 1e4}),
]


def checkpoint(folder, model_type, **config):
    return tiny_checkpoint(folder, model_type, **json.loads(json.dumps(TINY | config)))


@pytest.mark.parametrize(("model_type", "config", "keys"), MEANINGS)
def test_keys_give_the_model_that_llama_cpp_takes_them_for(tmp_path, model_type, config, keys):
    folder = checkpoint(tmp_path, model_type, **config)
    with nspeed.load(with_foreign_keys(tmp_path / "m.gguf", folder, keys), threads=1) as model:
        np.testing.assert_allclose(model.logits(TOKENS), reference_logits(folder, TOKENS), rtol=0, atol=1e-4)


def test_ollamas_gemma_3_runs_without_its_tower_and_with_the_settings_that_it_leaves_out(tmp_path):
    ropes = gemma_ropes({"rope_type": "default", "rope_theta": 1e6})
    folder = checkpoint(tmp_path, "gemma3_text", **TWO_ROPES, rope_parameters=ropes, max_position_embeddings=131072)
    absent = ("rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor")
    keys = dict.fromkeys((*absent, "attention.layer_norm_rms_epsilon")) | {"vision.block_count": 1}
    path = with_foreign_keys(tmp_path / "m.gguf", folder, keys, ["v.patch_embedding.weight", "mm.norm.weight"])
    expected = reference_logits(folder, TOKENS)
    with nspeed.load(path, threads=1) as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, rtol=0, atol=1e-4)
    with nspeed.load(nspeed.quantize_model(path, tmp_path / "q.gguf", weight_dtype="int8"), threads=1) as model:
        assert np.linalg.norm(model.logits(TOKENS) - expected) < 0.1 * np.linalg.norm(expected)
    with open_model_file(tmp_path / "q.gguf") as file:
        assert not any(name.startswith(("v.", "mm.")) for name in file.weights)


@pytest.mark.parametrize(
    ("blocks", "rope", "keys"),
    [
        (26, {"rope_type": "default"}, {"final_logit_softcapping": 30.0}),
        (34, LINEAR | {"factor": 8.0}, dict.fromkeys(("rope.scaling.type", "rope.scaling.factor"))),
    ],
)
def test_ollamas_gemma_3_of_a_published_depth_has_the_checkpoints_graph(tmp_path, blocks, rope, keys):
    ropes = gemma_ropes(rope | {"rope_theta": 1e6})
    folder = checkpoint(tmp_path, "gemma3_text", num_hidden_layers=blocks, sliding_window=8, rope_parameters=ropes)
    with open_model_file(with_foreign_keys(tmp_path / "m.gguf", folder, keys | {"rope.local.freq_base": 1e4})) as file:
        assert ir.to_json(file.graph) == open_checkpoint(folder).metadata[ir.GRAPH_KEY]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"attention.head_dim": 8, "attention.key_length": 16},
            "head_dim and llama.attention.key_length mean the same",
        ),
        ({"rope.scaling.extrapolation_factor": 0.5}, "sets llama.rope.scaling.extrapolation_factor"),
        ({"rope.local.freq_base": 50.0}, "sets llama.rope.freq_base_swa"),
    ],
)
def test_a_key_of_ollamas_that_cannot_be_followed_is_refused(tmp_path, keys, message):
    with pytest.raises(nspeed.Error, match=message):
        nspeed.load(with_foreign_keys(tmp_path / "m.gguf", checkpoint(tmp_path, "llama"), keys))


@pytest.mark.parametrize(
    ("kind", "original", "length"),
    [("linear", None, 512), ("yarn", None, 512), ("yarn", 128, 512), ("yarn", 512, 2048)],
)
def test_the_context_is_the_stated_one_unless_the_file_says_what_was_stretched(tmp_path, kind, original, length):
    def edit(writer):
        writer.add_string("llama.rope.scaling.type", kind)
        writer.add_rope_scaling_factor(4.0)
        if original:
            writer.add_rope_scaling_orig_ctx_len(original)

    with nspeed.load(foreign_file(tmp_path / "m.gguf", tiny_checkpoint(tmp_path), edit=edit), threads=1) as model:
        assert model.engine.context_length == length


def test_gemma_3_has_one_context_in_our_file_and_in_llama_cpps(tmp_path):
    ropes = {"full_attention": LINEAR | {"factor": 3.0}, "sliding_attention": {"rope_type": "default"}}
    folder = checkpoint(tmp_path, "gemma3_text", rope_parameters=ropes)
    with nspeed.load(with_foreign_keys(tmp_path / "m.gguf", folder, {ORIGINAL: None}), threads=1) as model:
        assert model.engine.context_length == 512
    assert ir.from_json(open_checkpoint(folder).metadata[ir.GRAPH_KEY]).context_length == 512


def test_gemma_2_without_the_keys_has_its_published_window_and_soft_caps(tmp_path):
    folder = checkpoint(tmp_path, "gemma2", max_position_embeddings=8192)
    absent = dict.fromkeys(("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"))
    with open_model_file(with_foreign_keys(tmp_path / "m.gguf", folder, absent)) as file:
        nodes = file.graph.entries[ir.DECODER].nodes
        assert [node.attrs.get("window") for node in nodes if node.op == "attention"] == [4096, None]
        assert ir.to_json(file.graph) == open_checkpoint(folder).metadata[ir.GRAPH_KEY]
