"""Families that need more than a causal KV cache: an encoder, a recurrent state, or a prompt that sees itself."""

from functools import partial

import torch

from support.conversion import edit_config, edited_tensors
from support.models.encoder_decoders import Seq2SeqOracle, write_t5
from support.models.family_cases import TOKENS, Case
from support.models.hybrids import write_jamba
from support.models.published_passes import chatglm1_oracle, write_chatglm1, write_yuan, yuan_oracle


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
]
