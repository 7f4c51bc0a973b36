import copy

import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from nspeed import ir
from nspeed.convert import open_checkpoint
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.rope import rope_angles
from support.conversion import assert_logits_match, edit_config
from support.models.checkpoints import tiny_checkpoint

ORIGINAL = {"original_max_position_embeddings": 16}
FACTORS = {"short_factor": np.linspace(1, 1.5, 8).tolist(), "long_factor": np.linspace(1.2, 4, 8).tolist()}
# (rope type, its settings, max_position_embeddings). Each one supports 64 tokens.
SCALINGS = [
    ("default", {}, 64),
    ("linear", {"factor": 4.0}, 16),
    ("dynamic", {"factor": 4.0}, 16),
    ("llama3", {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}, 64),
    ("yarn", {"factor": 4.0, **ORIGINAL}, 64),
    ("yarn", {"factor": 4.0}, 16),
    ("yarn", {"factor": 4.0, "beta_fast": 2, "beta_slow": 0.1, "truncate": False, **ORIGINAL}, 64),
    ("yarn", {"factor": 4.0, "attention_factor": 1.3, **ORIGINAL}, 64),
    ("yarn", {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5, **ORIGINAL}, 64),
    ("longrope", {**FACTORS, **ORIGINAL}, 64),
    ("longrope", {"factor": 2.0, **FACTORS, **ORIGINAL}, 64),
    ("longrope", {"attention_factor": 1.3, **FACTORS, **ORIGINAL}, 64),
]


def spelled(version, kind, settings):
    if version == 5:
        return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}
    return {"rope_theta": 500.0, "rope_scaling": None if kind == "default" else {"type": kind, **settings}}


def with_rope(folder, model_type, **config):
    return edit_config(tiny_checkpoint(folder, model_type), without=["rope_parameters"], **config)


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(("kind", "settings", "length"), SCALINGS)
def test_scaled_rope_matches_within_and_past_its_original_length(tmp_path, version, kind, settings, length):
    folder = with_rope(tmp_path, "llama", max_position_embeddings=length, **spelled(version, kind, settings))
    assert ir.from_json(open_checkpoint(folder).metadata[ir.GRAPH_KEY]).context_length == 64
    assert_logits_match(folder, lengths=(16, 17, 48))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"rotary_pct": 0.5, "rotary_emb_base": 300},
        {"rotary_pct": 1.0},
        {"rotary_pct": 0.35},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.75}},
        {"rotary_pct": 0.5, "max_position_embeddings": 16, "rope_scaling": {"type": "dynamic", "factor": 4.0}},
        {"rotary_pct": 0.5, "rope_scaling": {"rope_type": "yarn", "factor": 32.0, **ORIGINAL}},
    ],
    ids=str,
)
def test_partial_rope_matches(tmp_path, config):
    assert_logits_match(with_rope(tmp_path, "gpt_neox", **config))


def test_the_original_length_may_be_at_the_top_level(tmp_path):
    assert_logits_match(with_rope(tmp_path, "llama", rope_scaling={"type": "longrope", **FACTORS}, **ORIGINAL))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 16.0},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=lambda settings: settings["rope_type"],
)
@pytest.mark.parametrize("head_dim", [80, 128])
def test_full_size_frequencies_agree_to_float32_rounding(settings, head_dim):
    rope = {"rope_theta": 500000.0, "original_max_position_embeddings": 8192, **settings}
    values = {"head_dim": head_dim, "max_position_embeddings": 131072, "rope_parameters": rope}
    expected = LlamaRotaryEmbedding(transformers.LlamaConfig(**copy.deepcopy(values))).inv_freq.numpy()
    tensor_map, g = tensor_map_for(Config({"model_type": "llama", **values}, "config.json")), ir.Builder()
    angles = rope_angles(g, HParams(tensor_map.metadata), Weights(tensor_map.tensors))
    found = g.decoder(angles, 1).entries[ir.DECODER].nodes[angles.node].attrs["frequencies"]
    np.testing.assert_array_max_ulp(np.float32(found), expected, maxulp=4)
