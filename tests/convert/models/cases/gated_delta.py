"""Qwen3-Next and Qwen3.5."""

from functools import partial

from support.models.family_cases import Case
from support.models.gated_delta import EXPERTS, multimodal_oracle, write_multimodal, write_next, write_text

ODD = {
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 19,
    "linear_conv_kernel_dim": 3,
    "head_dim": 24,
    "attention_bias": True,
    "hidden_act": "gelu",
    "rms_norm_eps": 0.01,
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "linear_attention", "linear_attention"],
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
MROPE = {"partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2], "mrope_interleaved": True}


def text(model_type, variant="", **config):
    return Case(model_type, variant, write=partial(write_text, model_type=model_type, **config))


def multimodal(model_type, **config):
    return Case(model_type, write=partial(write_multimodal, model_type=model_type, **config), oracle=multimodal_oracle)


CASES = [
    Case("qwen3_next", write=write_next),
    text("qwen3_next", "odd", **EXPERTS | ODD, norm_topk_prob=False, mlp_only_layers=[1]),
    text("qwen3_5_text", linear_num_value_heads=2, tie_word_embeddings=True),
    text("qwen3_5_text", "odd", **ODD, rope_parameters=YARN | MROPE),
    text("qwen3_5_moe_text", **EXPERTS, linear_num_key_heads=1),
    multimodal("qwen3_5", tied=True),
    multimodal("qwen3_5_moe", tied=False, **EXPERTS),
]
