"""Keys that llama.cpp's converter seldom writes or leaves out give the same predictions in both programs."""

from dataclasses import replace

import pytest

from support.llama_cpp import assert_same_predictions
from support.models.family_cases import all_cases
from support.weights.foreign_files import with_foreign_keys

CASES = {case.name: case for case in all_cases()}
GEMMA = {"query_pre_attn_scalar": 24}
GEMMA3 = GEMMA | {"num_hidden_layers": 7, "sliding_window_pattern": 6}
KEYS = [
    ("qwen2-yarn", {}, {"rope.scaling.yarn_attn_factor": 0.5, "rope.scaling.yarn_ext_factor": 0.3}),
    ("qwen2-yarn", {}, {"rope.scaling.attn_factor": 1.4, "rope.scaling.original_context_length": 0}),
    ("llama", {}, {"attention.scale": 0.9, "attention.head_count_kv": [2, 2]}),
    ("llama-linear", {}, {}),
    ("llama-linear", {}, {"rope.scaling.type": None, "rope.freq_base": None, "rope.dimension_count": None}),
    ("llama-linear", {}, {"rope.scaling.type": "none"}),
    ("gemma2", GEMMA, dict.fromkeys(("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"))),
    ("gemma2", GEMMA, {"rope.freq_base_swa": 50.0}),
    ("gemma3_text", GEMMA3, {"rope.dimension_count": 12}),
    ("gemma3_text", GEMMA, {"attention.sliding_window": None}),
    (
        "gemma3_text",
        GEMMA3,
        {"attention.sliding_window_pattern": None, "rope.freq_base_swa": None},
    ),
    ("phi3-4-mini", {}, {"rope.scaling.factor": 2.0}),
    ("granite", {}, {"attention.scale": 0.0, "residual_scale": 0.0, "embedding_scale": 0.0}),
    ("deepseek_v3", {}, {"rope.scaling.yarn_attn_factor": 0.5}),
    ("deepseek_v3", {}, {"rope.scaling.attn_factor": 0.8}),
    ("deepseek_v3", {}, {"expert_weights_norm": None, "expert_weights_scale": None}),
]


@pytest.mark.parametrize(("name", "config", "keys"), KEYS, ids=str)
def test_both_programs_read_the_keys_alike(llama, tmp_path, name, config, keys):
    (folder := tmp_path / "model").mkdir()
    replace(CASES[name], config=CASES[name].config | config).prepare(folder)
    assert_same_predictions(llama, with_foreign_keys(tmp_path / "m.gguf", folder, keys), tmp_path, 0.01)
