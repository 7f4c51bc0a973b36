"""T5 (Flan-T5, T5 1.1): an encoder and a decoder, whose scores are unscaled and get a bias by relative position."""

import math

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, embeddings, mlp, norms
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.errors import ModelFileError
from nspeed.ir import Builder, Value

ARCHITECTURE = "t5"

# Positions are relative, so transformers takes any length, whatever n_positions says.
_LEAST_CONTEXT = 4096
_MOST_DISTANCE = 65536


def mapping(config: Config) -> TensorMap:
    config.require("is_encoder_decoder", True)
    config = config.with_aliases(
        hidden_size="d_model", num_attention_heads="num_heads", num_hidden_layers="num_layers", head_dim="d_kv"
    )
    if not config.has("tie_word_embeddings"):  # Here alone, transformers takes only false for off.
        config = config.without("tie_word_embeddings")
    width, inner = config.count("d_model", 512), config.count("d_ff", 2048)
    heads, head_dim = config.count("num_heads", 8), config.count("d_kv", 64)
    layers, buckets = config.count("num_layers", 6), config.count("relative_attention_num_buckets", 32)
    decoder_layers, tied = config.count("num_decoder_layers", layers), config.flag("tie_word_embeddings", True)
    kind = config.text("feed_forward_proj", "relu")
    gated = config.flag("is_gated_act", kind.startswith("gated-"))
    implied = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    activation = config.with_defaults(dense_act_fn=implied).activation("dense_act_fn", implied)

    # Some checkpoints hold a bias for cross-attention, which no implementation reads.
    tensor_map = TensorMap(ARCHITECTURE, base_prefix="", buffers=("EncDecAttention.relative_attention_bias.weight",))
    tensor_map.vocabulary("shared", ("lm_head",), config.count("vocab_size", 32128), width, tied=tied)
    tensor_map.embedding_copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")

    def map_attention(block: Layers, name: str, source: str, module: str) -> None:
        block.norm(f"{name}_norm", f"{source}.layer_norm", width, bias=False)
        for part in "qkv":
            block.linear(f"{name}_{part}", f"{source}.{module}.{part}", width, heads * head_dim, bias=False)
        block.linear(f"{name}_o", f"{source}.{module}.o", heads * head_dim, width, bias=False)

    for side, stack, count in (("dec", "decoder", decoder_layers), ("enc", "encoder", layers)):
        for depth, block in enumerate(tensor_map.blocks(f"{stack}.block", count)):
            block.gguf_prefix = f"{side}.{block.gguf_prefix}"
            map_attention(block, "attn", "layer.0", "SelfAttention")
            if depth == 0:
                block.layer("attn_rel_b", "layer.0.SelfAttention.relative_attention_bias", (buckets, heads))
            if side == "dec":
                map_attention(block, "cross_attn", "layer.1", "EncDecAttention")
            last = "layer.2" if side == "dec" else "layer.1"
            block.norm("ffn_norm", f"{last}.layer_norm", width, bias=False)
            for name, source in ({"ffn_gate": "wi_0", "ffn_up": "wi_1"} if gated else {"ffn_up": "wi"}).items():
                block.linear(name, f"{last}.DenseReluDense.{source}", width, inner, bias=False)
            block.linear("ffn_down", f"{last}.DenseReluDense.wo", inner, width, bias=False)
        tensor_map.norm(f"{side}.output_norm", f"{stack}.final_layer_norm", width, bias=False)
    tensor_map.set_keys(
        {
            "context_length": max(config.count("n_positions", 512), _LEAST_CONTEXT),
            "embedding_length": width,
            "feed_forward_length": inner,
            "block_count": layers,
            "decoder_block_count": decoder_layers,
            "decoder_start_token_id": config.token_id("decoder_start_token_id", config.token_id("pad_token_id", 0)),
            "attention.head_count": heads,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_rms_epsilon": config.number("layer_norm_epsilon", 1e-6),
            "attention.relative_buckets_count": buckets,
            "nspeed.attention.relative_max_distance": config.count("relative_attention_max_distance", 128),
            "nspeed.activation": activation,
            "nspeed.scale_output": config.flag("scale_decoder_outputs", tied),
        }
    )
    return tensor_map


def relative_buckets(count: int, reach: int, *, causal: bool) -> list[int]:
    """The bucket of each offset from -reach to reach. Near ones have their own, and far ones share by logarithm."""
    per_side = count if causal else count // 2
    if not 0 < (exact := per_side // 2) < reach <= _MOST_DISTANCE:
        raise ModelFileError(f"{count} buckets cannot cover relative positions up to {reach}. Check the config.")
    offsets = np.arange(-reach, reach + 1)
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    # In float32, as in training: some distances lie exactly on the border of two buckets.
    logs = np.log(np.maximum(distances, 1) / exact).astype(np.float32) / np.float32(math.log(reach / exact))
    far = np.minimum(exact + (logs * np.float32(per_side - exact)).astype(int), per_side - 1)
    ahead = 0 if causal else per_side * (offsets > 0)
    return [int(bucket) for bucket in np.where(distances < exact, distances, far) + ahead]


def _stack(g: Builder, hparams: HParams, weights: Weights, side: str, count: int, source: Value | None) -> Value:
    heads, causal = hparams.heads, source is not None
    reach = hparams.count("nspeed.attention.relative_max_distance", 128)
    buckets = relative_buckets(hparams.count("attention.relative_buckets_count"), reach, causal=causal)
    table = weights[f"{side}.blk.0.attn_rel_b"].weight
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(count, f"{side}.blk"):
        table = block["attn_rel_b"].weight if "attn_rel_b" in block else table
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=1, causal=causal, bias=table, buckets=buckets)
        x = x + g.linear(mixed, *block["attn_o"])
        if source is not None:
            q = g.linear(norms.rms_norm(g, x, block["cross_attn_norm"], hparams), *block["cross_attn_q"])
            k, v = (g.linear(source, *block[name]) for name in ("cross_attn_k", "cross_attn_v"))
            x = x + g.linear(g.cross_attention(q, k, v, heads=heads, kv_heads=heads, scale=1), *block["cross_attn_o"])
        feed_forward, usual = (mlp.gated, "gelu_tanh") if "ffn_gate" in block else (mlp.plain, "relu")
        normed = norms.rms_norm(g, x, block["ffn_norm"], hparams)
        x = x + feed_forward(g, normed, block, hparams.text("nspeed.activation", usual))
    return norms.rms_norm(g, x, weights[f"{side}.output_norm"], hparams)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    width = hparams.width
    if weights.outputs("enc.blk.0.attn_q") != hparams.heads * hparams.head_dim:
        raise ModelFileError(f"The model's queries are not {hparams.heads} heads of {hparams.head_dim} values.")
    weights.skip("dec.blk.0.cross_attn_rel_b")
    encoded = _stack(g, hparams, weights, "enc", hparams.block_count, None)
    source = g.encoder(encoded, width=width, start_token=hparams.token_id("decoder_start_token_id", 0))
    x = _stack(g, hparams, weights, "dec", hparams.count("decoder_block_count", hparams.block_count), source)
    if hparams.flag("nspeed.scale_output", "output" not in weights):
        x = g.scale(x, width**-0.5)
    return embeddings.lm_head(g, x, weights)
