"""For each family that llama.cpp knows, it runs our file, and we run the file that its converter writes."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nspeed
from support.conversion import edit_config
from support.llama_cpp import assert_same_predictions
from support.models.family_cases import TOKENS, all_cases
from support.weights.quantizing import stored_tensors

# Changes that keep a case within what llama.cpp can express. docs/gguf.md lists what it cannot.
NO_WINDOW = {"sliding_window": None}
USUAL_SCALE = {"query_pre_attn_scalar": 24}
DENSE = {
    "llama-biases": {},
    "llama-3.1": {},
    "mistral-nemo": {},
    "qwen2": {},
    "qwen2-yarn": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": USUAL_SCALE,
    "gemma3_text": USUAL_SCALE
    | {"num_hidden_layers": 7, "sliding_window_pattern": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text-e2b": {},
    "gemma4_unified": {},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 256, "partial_rotary_factor": 0.5},
    "phi3": NO_WINDOW,
    "phi3-4-mini": {},
    "stablelm": {},
    "stablelm-12b": {},
    "glm": {"max_position_embeddings": 64, "rms_norm_eps": 1e-5},
    "glm4": {},
    "starcoder2": NO_WINDOW,
    "granite": {},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_bigcode": {},
    "bloom-6-heads": {},
    "mpt": {"attn_config": {"clip_qkv": 2.0}},
    "falcon-7b": {"num_kv_heads": 1},
    "falcon-40b": {},
    "smollm3": {},
    "olmo2": {},
    "olmo3": {},
    "ministral3": {},
    "mistral3": {},
    "lfm2": {},
}
EXPERTS = ("mixtral", "granitemoe", "qwen2_moe", "qwen3_moe", "deepseek_v2-lite", "deepseek_v3", "jamba")
EXPERTS += ("olmoe", "glm4_moe", "glm4_moe_lite", "lfm2_moe", "gemma4_text-a4b", "deepseek_v3-mtp")
GATED_DELTA = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
MAMBA2 = ("nemotron_h", "nemotron_h-moe", "nemotron_h-latent", "granitemoehybrid", "granitemoehybrid-dense")
MAMBA2 += ("granitemoehybrid-attention", "granitemoehybrid-attention-moe")
CHANGES = DENSE | {name: {} for name in (*EXPERTS, *GATED_DELTA, *MAMBA2, "gpt_oss-truncated")}
# Only the converter is asked about these. Builds of llama.cpp from May 2026 lack LFM3.
CONVERTED_ONLY = {"lfm3": {}, "mistral3-small": {}, "gemma4-e2b": {}, "gpt_oss": {}}
# The converter's files of these hold all of their settings.
COMPLETE = (
    "gemma4_text-e2b",
    "gemma4_unified",
    "gemma4_text-a4b",
    "gpt_oss",
    "smollm3",
    "olmo2",
    "olmo3",
    "olmoe",
    "glm4_moe",
    "glm4_moe_lite",
    "lfm2",
    "lfm2_moe",
    "ministral3",
    "mistral3",
    *GATED_DELTA,
    *MAMBA2,
    *CONVERTED_ONLY,
)
# The converter reads only the publishers' spelling of these.
PUBLISHED_KEYS = {
    "mpt": {"architectures": ["MPTForCausalLM"]},
    **{name: {"scoring_func": "sigmoid"} for name in ("deepseek_v3", "deepseek_v3-mtp")},
    "gpt2": {"n_ctx": 512},
    "gpt_neox": {"rotary_pct": 0.25},
    **{name: {"full_attention_interval": 2} for name in GATED_DELTA},
}
LATE_MTP = {"qwen3_next": "qwen3next.cpp", "glm4_moe_lite": "deepseek2.cpp", "deepseek_v3-mtp": "deepseek2.cpp"}
CASES = {case.name: case for case in all_cases()}


def prepare(folder, name, changes):
    folder.mkdir()
    replace(CASES[name], config=CASES[name].config | changes).prepare(folder)
    return folder


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, llama_source):
    """Each folder also has the converter's file."""
    # A model is named after its folder, and llama.cpp expects certain tokens if the name has "phi3".
    root = tmp_path_factory.mktemp("checkpoints")
    changes = CHANGES | CONVERTED_ONLY
    folders = {name: prepare(root / str(index), name, changes[name]) for index, name in enumerate(changes)}
    for name, keys in PUBLISHED_KEYS.items():
        edit_config(folders[name], **keys)
    script = Path(__file__).with_name("run_converter.py")
    subprocess.run([sys.executable, script, llama_source, *folders.values()], check=True)
    return folders


@pytest.mark.parametrize("name", CHANGES)
def test_llama_cpp_runs_our_file(llama, llama_source, checkpoints, tmp_path, name):
    if name in LATE_MTP and "nextn" not in (llama_source / "src" / "models" / LATE_MTP[name]).read_text():
        pytest.skip("this llama.cpp does not know this family's MTP layer yet")
    assert_same_predictions(llama, nspeed.convert_model(checkpoints[name], tmp_path / "ours.gguf"), tmp_path, 0.01)


@pytest.mark.parametrize("name", DENSE)
def test_llama_cpp_runs_our_quantized_file(llama, checkpoints, tmp_path, name):
    # Seven random blocks would magnify each program's rounding of activations past the bound.
    folder = prepare(tmp_path / "model", name, USUAL_SCALE) if name == "gemma3_text" else checkpoints[name]
    path = nspeed.quantize_model(folder, tmp_path / "ours.gguf", precision="q4_0", method="rtn", threads=1)
    assert_same_predictions(llama, path, tmp_path, 0.08)


# The converter fails on StableLM's norms per head, and llama.cpp cannot load its file of a tiny DeepSeek V2-Lite.
# Its builds of May 2026 cannot load GLM-4.7-Flash or Qwen3-Next with the MTP layer, which the converter keeps,
# nor the dense Qwen3.5, some of whose matrices it joins.
UNLOADABLE = ("stablelm-12b", "deepseek_v2-lite", "glm4_moe_lite", "qwen3_next", "qwen3_5")
# It takes a dense Nemotron-H for one with experts, whose settings transformers fills in.
UNLOADABLE += ("nemotron_h",)
# It keeps the MTP layer's copies of the embedding and the head, drops DeepSeek's layer, and joins Gemma's gate and up.
OTHER_TENSORS = {
    "glm4_moe": "embed_tokens|shared_head_head",
    "deepseek_v3-mtp": r"^blk\.2\.",
    "gemma4_text-a4b": "(gate|up)_exps",
}


@pytest.mark.parametrize("name", [name for name in CHANGES if name not in UNLOADABLE])
def test_its_converter_writes_our_tensors_and_we_run_its_file(llama, checkpoints, tmp_path, name):
    failure, theirs = checkpoints[name] / "failure.txt", checkpoints[name] / "theirs.gguf"
    assert not failure.exists(), failure.read_text()
    expected = stored_tensors(theirs)
    found = stored_tensors(nspeed.convert_model(checkpoints[name], tmp_path / "ours.gguf"))
    if differing := OTHER_TENSORS.get(name):
        found, expected = ({key: one[key] for key in one if not re.search(differing, key)} for one in (found, expected))
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        # Only rope's factors and Mamba's rates are computed, not copied.
        is_computed = "rope" in key or key.endswith("ssm_a")
        np.testing.assert_allclose(tensor.data, expected[key].data, rtol=1e-6 * is_computed, err_msg=key, strict=True)
    assert_same_predictions(llama, theirs, tmp_path, 0.01)


@pytest.mark.parametrize("name", COMPLETE)
def test_its_converters_file_gives_transformers_logits_and_tokens(checkpoints, name):
    failure, oracle = checkpoints[name] / "failure.txt", CASES[name].oracle(checkpoints[name])
    assert not failure.exists(), failure.read_text()
    greedy = {"max_new_tokens": 16, "min_new_tokens": 16}
    with nspeed.load(checkpoints[name] / "theirs.gguf", threads=1, memory_dtype="f32", prompt_chunk=7) as model:
        np.testing.assert_allclose(model.logits(TOKENS), oracle.logits(TOKENS), rtol=0, atol=1e-4)
        assert model.generate(TOKENS[:21], **greedy).token_ids == oracle.greedy(TOKENS[:21], **greedy)
