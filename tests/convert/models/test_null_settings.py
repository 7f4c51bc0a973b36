"""Wherever transformers runs a model with a setting that is null or under another name, nspeed gives its logits."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from convert.models.cases.beyond_causal import LFM2, LFM3
from convert.models.cases.experts import (
    DEEPSEEK,
    GLM,
    GLM_FLASH,
    GPT_OSS,
    GRANITE,
    GROUPS,
    LFM2_MOE,
    MIXTRAL,
    OLMOE,
    QWEN,
    QWEN2,
)
from convert.models.cases.gemma4 import GEMMA4, PER_LAYER
from huggingface_hub.errors import StrictDataclassError

import nspeed
from nspeed.convert import model_types
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from support.conversion import TOKENS, assert_logits_match, convert, edit_config
from support.models.checkpoints import SIZES, tiny_checkpoint
from support.models.encoder_decoders import Seq2SeqOracle, write_t5
from support.models.encoders import ENCODERS
from support.models.gated_delta import EXPERTS, HYBRID
from support.models.mamba2 import GRANITE as GRANITE_4
from support.models.mamba2 import NEMOTRON

LLAMA = SIZES["llama"] | {"pad_token_id": None}
GPT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "phi", "phi3", "stablelm", "starcoder2", "granite"), LLAMA),
    **dict.fromkeys(("ministral", "gemma", "gemma2", "gemma3_text", "glm", "glm4"), LLAMA | {"head_dim": 16}),
    **dict.fromkeys(("qwen2", "qwen3"), LLAMA | WINDOW | {"head_dim": 16}),
    **dict.fromkeys(("gpt2", "gpt_neox", "gpt_bigcode", "opt", "bloom", "mpt", "falcon"), GPT),
    **dict.fromkeys(("gptj", "codegen"), GPT | {"rotary_dim": 8}),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LLAMA | DEEPSEEK | GROUPS),
    "mixtral": LLAMA | MIXTRAL,
    "granitemoe": LLAMA | GRANITE,
    "qwen2_moe": LLAMA | QWEN2 | WINDOW,
    "qwen3_moe": LLAMA | QWEN | WINDOW,
    **dict.fromkeys(("smollm3", "olmo2", "olmo3", "ministral3"), LLAMA),
    "gemma4_text": GEMMA4 | PER_LAYER,
    "gemma4_unified_text": GEMMA4,
    "olmoe": LLAMA | OLMOE,
    "gpt_oss": LLAMA | GPT_OSS,
    "glm4_moe": LLAMA | GLM,
    "glm4_moe_lite": LLAMA | GLM_FLASH,
    "lfm2": LFM2,
    "lfm2_moe": LLAMA | LFM2_MOE,
    "lfm3": LFM3,
    "qwen3_5_text": HYBRID,
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), HYBRID | EXPERTS),
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "ME*-"},
    "granitemoehybrid": GRANITE_4,
    "jamba": LLAMA | {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}
NOT_ARITHMETIC = (
    "token_id",
    "dropout",
    "use_cache",
    "pretraining_tp",
    "output_",
    "return_dict",
    "aux_loss",
    "_range",
    "is_encoder",
    "chunk_size",
)
# transformers accepts a null for these, and then fails on it.
FAILING = {
    "ministral": ("sliding_window",),
    "gemma2": ("sliding_window",),
    "gemma3_text": ("sliding_window", "use_bidirectional_attention"),
    "olmo3": ("sliding_window",),
    "gpt_oss": ("sliding_window",),
    "lfm3": ("sliding_window",),
    "glm": ("num_key_value_heads", "head_dim"),
    "falcon": ("layer_norm_epsilon", "activation"),
    "deepseek_v2": ("topk_method",),
    "deepseek_v3": ("v_head_dim", "n_group", "topk_group", "num_experts_per_tok", "first_k_dense_replace"),
    "granitemoe": ("embedding_multiplier", "logits_scaling", "residual_multiplier", *MIXTRAL),
    "granitemoehybrid": (
        "embedding_multiplier",
        "logits_scaling",
        "residual_multiplier",
        *MIXTRAL,
        "mamba_n_groups",
        "mamba_d_",
        "time_step_limit",
    ),
    "qwen2_moe": ("num_key_value_heads", "sliding_window"),
}
REFUSED = {("deepseek_v3", "rope_interleave")}


def nullable_settings():
    """Those whose null is not their default, and that the family's config class accepts."""
    for model_type, sizes in FAMILIES.items():
        family = transformers.CONFIG_MAPPING[model_type]
        for field in dataclasses.fields(family):
            left_out = (*NOT_ARITHMETIC, *FAILING.get(model_type, ()))
            if field.default is None or any(word in field.name for word in left_out):
                continue
            try:
                family(**sizes | {field.name: None})
            except (StrictDataclassError, TypeError):
                continue
            yield model_type, field.name


@pytest.mark.parametrize(("model_type", "key"), list(nullable_settings()))
def test_a_null_means_what_it_does_in_transformers(tmp_path, model_type, key):
    settings = FAMILIES[model_type] | {key: None}
    folder = edit_config(tiny_checkpoint(tmp_path, model_type, **settings), **{key: None})
    if (model_type, key) in REFUSED:
        with pytest.raises(nspeed.CheckpointError, match=f"{key} to null"):
            convert(folder)
    else:
        assert_logits_match(folder)


@pytest.mark.parametrize("model_type", ["glm", "glm4", "phi3"])
def test_a_null_rotary_share_turns_whole_heads(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type, **FAMILIES[model_type], partial_rotary_factor=1.0)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    edit_config(folder, without=["rope_parameters"], partial_rotary_factor=None)
    with nspeed.load(convert(folder), threads=1) as model, torch.no_grad():
        np.testing.assert_allclose(model.logits(TOKENS), reference(torch.tensor([TOKENS])).logits[0], atol=1e-4)


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text"])
def test_a_null_window_leaves_each_gemma_layer_its_rope(tmp_path, model_type):
    sizes = FAMILIES[model_type] | {"max_position_embeddings": 8192, "sliding_window": 8192}
    folder = tiny_checkpoint(tmp_path, model_type, **sizes)
    expected = tensor_map_for(Config(transformers.AutoConfig.from_pretrained(folder).to_dict(), "config.json")).metadata
    found = nspeed.convert.open_checkpoint(edit_config(folder, sliding_window=None)).metadata
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    "changes",
    [{"tie_word_embeddings": None}, {"scale_decoder_outputs": None}, {"num_heads": 1, "num_attention_heads": 3}],
)
def test_t5_reads_nulls_and_other_names(tmp_path, changes):
    folder = edit_config(write_t5(tmp_path), without=["scale_decoder_outputs"], **changes)
    oracle = Seq2SeqOracle.load(folder)
    with nspeed.load(convert(folder), threads=1) as model:
        np.testing.assert_allclose(oracle.our_logits(model, TOKENS), oracle.logits(TOKENS), rtol=0, atol=1e-4)


def described(values):
    tensor_map = tensor_map_for(Config(values, "config.json"))
    keys = {key: np.asarray(value).tolist() for key, value in tensor_map.metadata.items()}
    return keys, {name: getattr(tensor, "shape", None) for name, tensor in tensor_map.tensors.items()}


@pytest.mark.parametrize("model_type", [*FAMILIES, "t5"])
def test_of_two_names_for_a_setting_the_one_that_transformers_takes_counts(model_type):
    family = transformers.CONFIG_MAPPING[model_type]
    usual = family().to_dict()
    if "first_k_dense_replace" in usual:  # Naming each expert of the full-size model takes seconds.
        usual["num_hidden_layers"] = 4
    for alias, key in family.attribute_map.items():
        value = getattr(family(), key)
        both = usual | {alias: value, key: 2 * value}
        assert described(both) == described(family.from_dict(dict(both)).to_dict()), alias


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_bigcode", "gptj", "opt", "bloom", "mpt"])
def test_llamas_names_for_sizes_mean_nothing_to_a_family_that_lacks_them(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type, **FAMILIES[model_type])
    assert_logits_match(edit_config(folder, num_key_value_heads=2, head_dim=8, intermediate_size=24))


def test_the_sweep_has_every_text_decoder_of_transformers():
    others = {"t5", "whisper", "gemma3", "mistral3", "git", "idefics3", "smolvlm", "llava", "mllama", "phi4_multimodal"}
    others |= {"gemma4", "gemma4_unified"}
    others |= {"qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"}
    assert {name for name in model_types() if name in transformers.CONFIG_MAPPING} == {*FAMILIES, *others, *ENCODERS}
