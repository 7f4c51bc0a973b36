"""A config that says one thing in two places is merged or refused, and what transformers ignores is ignored."""

import json
import logging

import numpy as np
import pytest

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from support.conversion import TOKENS, assert_logits_match, convert, edit_config
from support.models.checkpoints import SIZES, reference_logits, tiny_checkpoint

TINY = SIZES["llama"] | {"head_dim": 16, "pad_token_id": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}


@pytest.mark.parametrize(
    ("model_type", "meant", "written"),
    [
        ("qwen3", {"rope_parameters": PLAIN | YARN}, {"rope_parameters": PLAIN, "rope_scaling": YARN}),
        ("llama", {"rope_parameters": PLAIN | YARN}, {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("llama", {"rope_parameters": PLAIN}, {"rope_theta": 500}),
        ("llama", {"rope_parameters": PLAIN}, {"rope_theta": 10000.0}),
        ("mixtral", {"rope_parameters": PLAIN | {"rope_theta": 1e6}}, {"rope_parameters": None, "rope_theta": None}),
        (
            "phi",
            {"rope_parameters": PLAIN | LINEAR | {"partial_rotary_factor": 0.75}},
            {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.75}, "rope_scaling": LINEAR},
        ),
        (
            "phi3",
            {"rope_parameters": PLAIN | LONG, "original_max_position_embeddings": 16},
            {"original_max_position_embeddings": None, "rope_scaling": {"type": "yarn"}},
        ),
        (
            "gemma3_text",
            GEMMA | {"rope_parameters": LOCAL | {"full_attention": PLAIN | LINEAR}},
            {"rope_parameters": LOCAL | {"full_attention": PLAIN}, "rope_scaling": {"type": "linear", "factor": 4.0}},
        ),
        (
            "gemma3_text",
            GEMMA | {"rope_parameters": LOCAL | {"full_attention": PLAIN}},
            {"rope_parameters": None, "rope_scaling": LOCAL | {"full_attention": PLAIN}},
        ),
        ("qwen2", {}, {"use_sliding_window": False, "sliding_window": 8, "layer_types": ["sliding_attention"] * 2}),
    ],
)
def test_settings_in_two_places_are_merged(tmp_path, model_type, meant, written):
    folder = tiny_checkpoint(tmp_path, model_type, **json.loads(json.dumps(TINY | meant)))
    expected = reference_logits(folder, TOKENS)
    with nspeed.load(convert(edit_config(folder, **written)), threads=1) as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"rope_parameters": PLAIN, "rope_theta": 7e5},
            r"^rope_parameters in config.json sets rope_theta to 500.0, but config.json sets rope_theta to 700000",
        ),
        (
            {"rope_parameters": YARN, "rope_scaling": {"type": "linear"}},
            'rope_scaling.*"linear".*rope_parameters.*"yarn"',
        ),
        ({"rope_parameters": YARN, "rope_scaling": YARN | {"factor": 2}}, "factor to 2, but rope_parameters.*to 4"),
        ({"rope_parameters": PLAIN | {"type": "yarn"}}, 'rope_type to "default", but .* sets type to "yarn"'),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 64}, "embeddings to 128, but config.json sets"),
        ({"rope_scaling": YARN, "rope_theta": 0.5}, "^config.json sets rope_theta to 0.5"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_theta": "high"}}, "^rope_parameters in config.json sets"),
        ({"rope_parameters": {"full_attention": YARN}}, "full_attention.*one RoPE for all layers"),
        ({"model_type": "gpt_neox", "rope_parameters": PLAIN, "rotary_emb_base": 30}, "rotary_emb_base to 30"),
        ({"model_type": "gemma3_text", "rope_parameters": LOCAL, "rope_local_base_freq": 30}, "base_freq to 30"),
        ({"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": {"type": "linear"}}}, '"linear"'),
        ({"model_type": "mixtral", "num_hidden_layers": 2, **GEMMA}, "layer_types.*sliding_window"),
    ],
)
def test_settings_that_disagree_are_named_with_their_places(values, message):
    with pytest.raises(nspeed.CheckpointError, match=message):
        tensor_map_for(Config({"model_type": "llama", **values}, "config.json"))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"original_max_position_embeddings": 0}),
        ("llama", {"rope_parameters": PLAIN | YARN | {"truncate": None, "beta_fast": None}}),
        ("qwen2", {"rope_parameters": PLAIN | {"type": "mrope", "mrope_section": [2, 3, 3]}}),
        ("stablelm", {"rotary_scaling_factor": 2.0}),
    ],
    ids=str,
)
def test_rope_leftovers_mean_what_they_do_in_transformers(tmp_path, model_type, changes):
    assert_logits_match(edit_config(tiny_checkpoint(tmp_path, model_type, **TINY), **changes))


def test_an_ignored_rope_setting_is_reported(tmp_path, caplog):
    rope = PLAIN | YARN | {"attn_factor": 0.88, "extrapolation_factor": 0.5}
    with caplog.at_level(logging.WARNING, "nspeed"):
        assert_logits_match(edit_config(tiny_checkpoint(tmp_path), rope_parameters=rope))
    assert "ignores the RoPE settings ['attn_factor', 'extrapolation_factor']" in caplog.text


def test_rope_settings_are_not_blamed_on_the_tokenizer(tmp_path):
    folder = edit_config(
        tiny_checkpoint(tmp_path), rope_scaling={"type": "yarn", "original_max_position_embeddings": 64}
    )
    assert open_checkpoint(folder).metadata["llama.rope.scaling.factor"] == 8


def test_the_text_models_settings_are_those_of_text_config():
    text = {"rope_theta": 500.0, "sliding_window": 8}
    outer = {"rope_theta": 30.0, "rope_scaling": LINEAR, "sliding_window": 4, "hidden_size": 8}
    found, expected = (
        tensor_map_for(Config({"model_type": "gemma3", "text_config": text, **more}, "config.json"))
        for more in (outer, {})
    )
    assert found.metadata == expected.metadata
    assert found.metadata["gemma3.rope.freq_base"] == 500
