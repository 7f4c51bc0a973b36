"""Tiny files as llama.cpp writes them: with its keys and tensor names, and no graph."""

import functools

import numpy as np
from fuzz.drafts import TOKENIZER, Draft, Stored
from fuzz.seed_graphs import CONTEXT, VOCABULARY

from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.tensor_map import AnyOf, Join, Source
from nspeed.convert.tensors import CheckpointTensor

_SIZES = {
    "hidden_size d_model n_embd intermediate_size d_ff moe_intermediate_size shared_expert_intermediate_size": 32,
    "num_hidden_layers num_layers n_layer n_layers attn_layer_period expert_layer_period n_shared_experts": 1,
    "num_attention_heads num_key_value_heads num_heads n_head n_heads num_experts_per_tok n_group": 2,
    "num_local_experts num_experts n_routed_experts": 4,
    "head_dim d_kv kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim": 16,
    "qk_rope_head_dim rotary_dim": 8,
    "max_position_embeddings n_positions max_seq_len": CONTEXT,
    "vocab_size": VOCABULARY,
}
_YARN = {"rope_scaling": {"type": "yarn", "factor": 2.0, "mscale": 1.0, "mscale_all_dim": 1.0}}
_LONG = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
FAMILIES = {
    "bloom": {},
    "deepseek_v3": {**_YARN, "first_k_dense_replace": 0, "topk_group": 1, "head_dim": None},
    "falcon": {"alibi": True},
    "gemma2": {"sliding_window": 8},
    "gemma3_text": {},
    "gpt2": {},
    "gpt_neox": {},
    "granitemoe": {},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_offset": 0},
    "llama": _YARN,
    "mixtral": {"sliding_window": 8},
    "mpt": {},
    "nemotron_h": {
        "mamba_num_heads": 2,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 4,
        "moe_shared_expert_intermediate_size": 32,
    },
    "phi3": {"rope_scaling": _LONG, "original_max_position_embeddings": 16},
    "qwen2_moe": {},
    "qwen3": {},
    "stablelm": {},
    "starcoder2": {},
    "t5": {},
}


def _shape(declared):
    if isinstance(declared, AnyOf):
        return _shape(declared.options[0])
    if isinstance(declared, Join):
        return (sum(_shape(part)[0] for part in declared.parts), *_shape(declared.parts[0])[1:])
    return (
        declared.arrange(CheckpointTensor(declared.shape, None, None, "F32")).shape
        if isinstance(declared, Source)
        else declared.shape
    )


@functools.cache
def _tensor_map(family):
    sizes = {name: size for names, size in _SIZES.items() for name in names.split()}
    tensor_map = tensor_map_for(Config({"model_type": family, **sizes, **FAMILIES[family]}, family))
    return tensor_map.metadata, {name: _shape(declared) for name, declared in tensor_map.tensors.items()}


def foreign_model(rng, family=None):
    metadata, shapes = _tensor_map(family or rng.choice(list(FAMILIES)))
    draft, kind = Draft(TOKENIZER | metadata), rng.choice([0, 1, 1, 30, 2, 8])
    for name, shape in shapes.items():
        is_matrix = len(shape) > 1 and shape[-1] % 32 == 0
        ones = Stored.of(np.ones(shape, np.float32))
        draft.tensors[name] = Stored.noise(shape, kind, rng.randrange(1 << 15)) if is_matrix else ones
    return draft
