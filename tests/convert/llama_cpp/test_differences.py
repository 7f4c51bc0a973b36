"""Writing a file for llama.cpp says what it would compute differently."""

import logging

import pytest

import nspeed
from support.models.checkpoints import SIZES, tiny_checkpoint

TINY = SIZES["llama"] | {"head_dim": 16, "pad_token_id": None}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LONG = {"rope_type": "longrope", "long_factor": [2.0] * 8, "short_factor": [1.0] * 8}


def notices(caplog):
    return [message for message in caplog.messages if "will compute this model differently" in message]


@pytest.mark.parametrize(
    ("model_type", "config", "words"),
    [
        ("llama", {}, None),
        ("llama", {"hidden_act": "relu"}, "nspeed.activation (relu)"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "nspeed.rope.dynamic_factor"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 32.0}}, None),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 4.0}}, "yarn_beta_fast"),
        ("mistral", {"sliding_window": 8}, "llama.attention.sliding_window (8)"),
        ("mistral", {"sliding_window": 512}, None),
        ("gemma2", {"sliding_window": 8, "query_pre_attn_scalar": 16}, None),
        ("gemma2", {"query_pre_attn_scalar": 20}, "gemma2.attention.scale"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, None),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "expert_weights_norm"),
        ("smollm3", {}, None),
        ("smollm3", {"no_rope_layers": [0, 1]}, "attention.rope_pattern"),
        ("olmo3", {"sliding_window": 8}, None),
        ("olmoe", EXPERTS | {"num_key_value_heads": 4}, None),
        ("olmoe", EXPERTS | {"num_key_value_heads": 4, "clip_qkv": 1.0}, "attention.clamp_kqv"),
        ("ministral3", {}, None),
        ("gpt_oss", EXPERTS | {"rope_parameters": YARN}, None),
        ("gpt_oss", EXPERTS, "YaRN's ramp"),
        ("gpt_oss", EXPERTS | {"rope_parameters": YARN, "swiglu_limit": 5.0}, "nspeed.swiglu.limit"),
        ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 128}, "LongRoPE"),
    ],
)
def test_only_a_setting_that_changes_the_arithmetic_is_named(tmp_path, caplog, model_type, config, words):
    with caplog.at_level(logging.INFO, "nspeed"):
        nspeed.convert_model(tiny_checkpoint(tmp_path, model_type, **TINY | config), tmp_path / "m.gguf")
    assert [words in notice for notice in notices(caplog)] == ([True] if words else [])


@pytest.mark.parametrize(("options", "count"), [({"precision": "q8_0"}, 1), ({"weight_dtype": "int8"}, 0)])
def test_quantizing_says_so_for_ggmls_types(tmp_path, caplog, options, count):
    folder = tiny_checkpoint(tmp_path / "tiny", "mistral", **TINY, sliding_window=8)
    with caplog.at_level(logging.INFO, "nspeed"):
        nspeed.quantize_model(folder, tmp_path / "m.gguf", **options)
    assert len(notices(caplog)) == count
