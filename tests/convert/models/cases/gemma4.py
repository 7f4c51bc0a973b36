"""Gemma 4 in the shapes of E2B, of the larger dense models and of 26B-A4B, alone and inside its multimodal wrappers."""

import json

import torch
import transformers

from support.conversion import edit_config, edited_tensors
from support.models.checkpoints import SIZES, VOCAB_SIZE, randomize, save_tokenizer
from support.models.family_cases import Case

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = SIZES["llama"] | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8}
PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
CAP = {"final_logit_softcapping": 7.0}
SHARED = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
E2B = GEMMA4 | PER_LAYER | CAP | SHARED | {"num_key_value_heads": 1, "use_double_wide_mlp": True}
DENSE = GEMMA4 | CAP | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32}
A4B = DENSE | EXPERTS | {"hidden_size_per_layer_input": 0}
# The second table is as wide as the first, and the last blocks pass over a later block of the other type.
UNUSUAL = DENSE | {
    "num_hidden_layers": 4,
    "layer_types": [FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 1,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB_SIZE + 3,
    "head_dim": 24,
    "global_head_dim": 12,
    "attention_bias": True,
    "hidden_activation": "silu",
    "rms_norm_eps": 0.01,
    "final_logit_softcapping": None,
    "tie_word_embeddings": False,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.7, "factor": 2.0},
    },
}
PLAIN_ROPES = {kind: {"rope_type": "default", "rope_theta": base} for kind, base in ((SLIDING, 90.0), (FULL, 700.0))}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma4": {
        "vision_config": TOWER | {"intermediate_size": 16, "num_key_value_heads": 2, "position_embedding_size": 8},
        "audio_config": TOWER | {"output_proj_dims": 16},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
        "audio_config": {},
    },
}


@torch.no_grad()
def write_gemma4(folder, model_type, text):
    settings = text | {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if model_type in TOWERS:
        settings = {"text_config": settings, **TOWERS[model_type]}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    decoder = model.model.language_model if model_type in TOWERS else model
    randomize(decoder, 0)
    for index, layer in enumerate(getattr(decoder, "model", decoder).layers):
        layer.layer_scalar.fill_(0.7 + 0.2 * index)
        # The scores have no scale but the norms' weights, and with weights near 1 one key would take all attention.
        layer.self_attn.q_norm.weight.mul_(layer.self_attn.head_dim**-0.5)
    model.save_pretrained(folder)
    return save_tokenizer(folder)


def as_published(folder, text):
    """The publisher's keys for the heads, and the unused keys and values of the blocks that share."""
    saved = json.loads((folder / "config.json").read_text())["text_config"]
    del saved["per_layer_config"]
    edit_config(folder, text_config=saved | {key: value for key, value in text.items() if "global" in key})
    with edited_tensors(folder) as tensors:
        for index in range(text["num_hidden_layers"])[::-1][: text.get("num_kv_shared_layers", 0)]:
            for part in ("k_proj", "v_proj", "k_norm"):
                name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
                tensors[name.format(index)] = -tensors[name.format(index % 2)]


def case(model_type, variant, text):
    def write(folder):
        write_gemma4(folder, model_type, text)
        if model_type in TOWERS:
            as_published(folder, text)

    return Case(model_type, variant, write=write)


CASES = [
    case("gemma4", "e2b", E2B),
    case("gemma4_unified", "", DENSE),
    case("gemma4_text", "e2b", E2B),
    case("gemma4_text", "unusual", UNUSUAL),
    case("gemma4_text", "a4b", A4B),
    case("gemma4_text", "unusual-experts", UNUSUAL | EXPERTS | {"moe_intermediate_size": 24}),
    case("gemma4_unified_text", "", GEMMA4 | {"rope_parameters": PLAIN_ROPES, "num_global_key_value_heads": 1}),
]
