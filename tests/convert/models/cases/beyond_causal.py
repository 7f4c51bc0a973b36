"""Families that need more than a causal KV cache: an encoder, a recurrent state, or a prompt that sees itself."""

from functools import partial

import torch

from support.conversion import edit_config, edited_tensors
from support.models.checkpoints import SIZES, tiny_checkpoint
from support.models.encoder_decoders import Seq2SeqOracle, write_t5
from support.models.family_cases import TOKENS, Case
from support.models.hybrids import write_jamba
from support.models.published_passes import chatglm1_oracle, write_chatglm1, write_yuan, yuan_oracle

LFM = SIZES["llama"] | {"pad_token_id": None}
LFM2 = LFM | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32}
LFM3 = LFM | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "sliding_attention", "full_attention"],
    "head_dim": 24,
    "sliding_window": 8,
}


def lfm2_in_old_keys(folder):
    tiny_checkpoint(
        folder, "lfm2", **LFM2 | {"intermediate_size": 100, "block_ffn_dim_multiplier": 1.5, "norm_eps": 0.01}
    )
    without = ("layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters")
    edit_config(folder, without=without, block_ff_dim=100, tie_embedding=True, rope_theta=300.0)


def lfm3_ropes(**full):
    sliding = {"rope_type": "default", "rope_theta": 200.0}
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": {"rope_theta": 50.0, **full}}}


def t5(variant="", publish=None, **config):
    return Case("t5", variant, write=partial(write_t5, **config), oracle=Seq2SeqOracle.load, publish=publish)


def as_first_t5(folder):
    """No activation's name, an embedding for each stack, and a bias that nothing reads."""
    later = ("feed_forward_proj", "dense_act_fn", "is_gated_act", "num_decoder_layers", "scale_decoder_outputs")
    edit_config(folder, without=(*later, "relative_attention_max_distance", "tie_word_embeddings"))
    with edited_tensors(folder) as tensors:
        shared = tensors.pop("shared.weight")
        tensors |= {f"{stack}.embed_tokens.weight": shared.clone() for stack in ("encoder", "decoder")}
        tensors["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = torch.ones(32, 3)


def as_flan(folder):
    edit_config(folder, without=("dense_act_fn", "is_gated_act", "scale_decoder_outputs"), tie_word_embeddings=False)


def jamba(variant="", **config):
    return Case("jamba", variant, write=partial(write_jamba, **config))


def yuan(variant="", **config):
    return Case("yuan", variant, write=partial(write_yuan, **config), oracle=yuan_oracle)


def chatglm1(variant, **ids):
    return Case("chatglm1", variant, write=partial(write_chatglm1, **ids), oracle=chatglm1_oracle)


CASES = [
    t5("", as_first_t5),
    t5("flan", as_flan, feed_forward_proj="gated-gelu", tie_word_embeddings=False, own_head=True),
    t5(
        "uneven",
        feed_forward_proj="gated-silu",
        num_layers=3,
        num_decoder_layers=2,
        relative_attention_num_buckets=10,
        relative_attention_max_distance=12,
    ),
    jamba(),
    jamba("dense", num_experts=1, mamba_d_conv=2, mamba_dt_rank=7, mamba_expand=3, tie_word_embeddings=True),
    jamba("biases", attn_layer_offset=0, mamba_conv_bias=False, mamba_proj_bias=True),
    yuan(),
    yuan("documents", eod_token=TOKENS[9], num_attention_heads=3, hidden_size=72),
    yuan("no-documents", eod_token=TOKENS[9], reset_attention_mask=False),
    chatglm1("", mask=TOKENS[3], gmask=TOKENS[19], bos=TOKENS[20]),
    chatglm1("blank", mask=TOKENS[3], gmask=5, bos=TOKENS[17]),
    Case("lfm2", config=LFM2),
    Case("lfm2", "old-keys", write=lfm2_in_old_keys),
    Case(
        "lfm2",
        "biases",
        LFM2
        | {
            "full_attn_idxs": [0],
            "conv_bias": True,
            "conv_L_cache": 5,
            "block_auto_adjust_ff_dim": False,
            "tie_word_embeddings": False,
        },
    ),
    Case("lfm3", config=LFM3),
    Case(
        "lfm3",
        "biases",
        LFM3
        | {"attention_bias": True, "conv_bias": True, "tie_word_embeddings": False}
        | lfm3_ropes(rope_type="proportional", partial_rotary_factor=0.3, factor=2.0),
    ),
    Case(
        "lfm3",
        "plain",
        LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False} | lfm3_ropes(rope_type="linear", factor=2.0),
    ),
]
