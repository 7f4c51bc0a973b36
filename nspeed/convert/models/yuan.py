"""Yuan 2: a Llama with localized filtering attention, whose Q and K come from two short causal convolutions."""

import math

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import Join, Layers, Source, TensorMap
from nspeed.convert.tensors import kernel_as_matrix, pick_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "yuan2"

_TAPS = 2
_FILTER_EPS = 1e-6  # The filter's norm does not follow rms_norm_eps.


def _query_and_key(block: Layers, sizes: decoder.Sizes) -> None:
    """Whatever their names, q_proj and then k_proj hold each head's query followed by its key."""

    def every_other(source: str, first: int) -> Source:
        pick = pick_rows(lambda rows: rows[rows // sizes.head_dim % 2 == first % 2])
        return block.source(f"self_attn.{source}.weight", (sizes.width, sizes.width), pick)

    for first, name in enumerate(("attn_q", "attn_k")):
        parts = (every_other("q_proj", first), every_other("k_proj", first + sizes.heads))
        block[f"{name}.weight"] = Join(parts)


def mapping(config: Config) -> TensorMap:
    config = config.with_defaults(tie_word_embeddings=True)
    sizes = decoder.read_sizes(config, vocab=135040, length=8192, width=2048, inner=8192, layers=24, heads=32)
    width = sizes.width
    config.require("use_shareqk", False)
    config.require("causal_mask", True)
    config.require("num_key_value_heads", sizes.heads)
    config.require("head_dim", width // sizes.heads)
    config.require("moe_config", None)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    if config.flag("reset_attention_mask", False) and config.flag("reset_position_ids", False):
        tensor_map.set_keys({"nspeed.attention.restart_token_id": config.token_id("eod_token")})
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        for number, (inputs, outputs) in enumerate([(width, width // 2), (width // 2, width)], 1):
            kernel = (outputs, inputs, _TAPS, 1)
            block.layer(f"attn_conv{number}", f"self_attn.lf_gate.conv{number}", kernel, outputs, kernel_as_matrix)
        block.norm("attn_conv_norm", "self_attn.lf_gate.output_layernorm", width, bias=False)
        _query_and_key(block, sizes)
        block.linear("attn_v", "self_attn.v_proj", width, width, bias=False)
        attention.map_output(block, sizes, "self_attn.o_proj", bias=False)
        # It is up_proj that goes through the activation.
        mlp.map_gated(block, sizes, sources=("mlp.up_proj", "mlp.gate_proj", "mlp.down_proj"))
    return tensor_map


def _filter(g: Builder, x: Value, block: Weights) -> Value:
    halved = g.linear(g.unfold(x, _TAPS), *block["attn_conv1"])
    filtered = x + g.linear(g.unfold(halved, _TAPS), *block["attn_conv2"])
    return g.rms_norm(filtered, block["attn_conv_norm"].weight, eps=_FILTER_EPS)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation, heads, scale = hparams.text("nspeed.activation", "silu"), hparams.heads, 1 / math.sqrt(hparams.head_dim)
    key = "nspeed.attention.restart_token_id"
    end_of_document = hparams.token_id(key) if hparams.has(key) else None
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        normed = norms.rms_norm(g, x, block["attn_norm"], hparams)
        filtered = _filter(g, normed, block)
        q, k = (g.linear(filtered, *block[name]) for name in ("attn_q", "attn_k"))
        qkv = rope.apply(g, attention.Qkv(q, k, g.linear(normed, *block["attn_v"])), angles, hparams, interleaved=False)
        mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=scale, restart_after=end_of_document)
        x = x + g.linear(mixed, *block["attn_output"])
        x = x + mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
