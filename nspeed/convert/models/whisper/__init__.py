"""Whisper: two convolutions and an encoder over 30 s of log-mel frames, and a decoder that attends to the result."""

import functools

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, embeddings, mlp, norms
from nspeed.convert.models.whisper.settings import speech_metadata
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import kernel_as_matrix
from nspeed.ir import Builder, Value

ARCHITECTURE = "whisper"

_TAPS = 3


def mapping(config: Config) -> TensorMap:
    config.require("is_encoder_decoder", True)
    config = config.with_aliases(
        hidden_size="d_model", num_attention_heads="encoder_attention_heads", num_hidden_layers="encoder_layers"
    )
    width, mels = config.count("d_model", 384), config.count("num_mel_bins", 80)
    context = config.count("max_target_positions", 448)
    tensor_map = TensorMap(ARCHITECTURE, base_prefix="model.")
    tensor_map.speech = functools.partial(speech_metadata, config)
    tied = config.flag("tie_word_embeddings", True)
    tensor_map.vocabulary("decoder.embed_tokens", ("proj_out",), config.count("vocab_size", 51865), width, tied=tied)
    tensor_map.layer("enc.conv1", "encoder.conv1", (width, mels, _TAPS), width, kernel_as_matrix)
    tensor_map.layer("enc.conv2", "encoder.conv2", (width, width, _TAPS), width, kernel_as_matrix)

    def map_attention(block: Layers, name: str, source: str) -> None:
        block.norm(f"{name}_norm", f"{source}_layer_norm", width, bias=True)
        for part, projection in (("q", "q"), ("k", "k"), ("v", "v"), ("o", "out")):
            block.linear(f"{name}_{part}", f"{source}.{projection}_proj", width, width, bias=part != "k")

    sides = (("dec", "decoder", context), ("enc", "encoder", config.count("max_source_positions", 1500)))
    for side, stack, positions in sides:
        heads, inner = config.count(f"{stack}_attention_heads", 6), config.count(f"{stack}_ffn_dim", 1536)
        layers = config.count(f"{stack}_layers", 4)
        config.require_multiple("d_model", width, of=heads)
        tensor_map.layer(f"{side}.position_embd", f"{stack}.embed_positions", (positions, width))
        for block in tensor_map.blocks(f"{stack}.layers", layers):
            block.gguf_prefix = f"{side}.{block.gguf_prefix}"
            map_attention(block, "attn", "self_attn")
            if side == "dec":
                map_attention(block, "cross_attn", "encoder_attn")
            block.norm("ffn_norm", "final_layer_norm", width, bias=True)
            block.linear("ffn_up", "fc1", width, inner, bias=True)
            block.linear("ffn_down", "fc2", inner, width, bias=True)
        tensor_map.norm(f"{side}.output_norm", f"{stack}.layer_norm", width, bias=True)
        prefix = "decoder_" if side == "dec" else ""
        tensor_map.set_keys({f"{prefix}block_count": layers, f"attention.{prefix}head_count": heads})
    tensor_map.set_keys(
        {
            "context_length": context,
            "embedding_length": width,
            "mel_count": mels,
            "decoder_start_token_id": config.token_id("decoder_start_token_id", 50257),
            "attention.layer_norm_epsilon": 1e-5,
            "nspeed.activation": config.activation("activation_function", "gelu"),
        }
    )
    return tensor_map


def _stem(g: Builder, hparams: HParams, weights: Weights) -> Value:
    """A row has the 5 frames that its output depends on. The second convolution pads with zeros, hence the mask."""
    mels = hparams.count("mel_count")
    frames, mask = g.split(g.features(5 * mels + hparams.width), [5 * mels, hparams.width])
    taps = (g.emit("slice", [frames], start=tap * mels, stop=(tap + _TAPS) * mels) for tap in range(_TAPS))
    before, *others = (g.activation(g.linear(tap, *weights["enc.conv1"]), "gelu") for tap in taps)
    return g.activation(g.linear(g.concat([before * mask, *others]), *weights["enc.conv2"]), "gelu")


def _stack(g: Builder, hparams: HParams, weights: Weights, x: Value, source: Value | None) -> Value:
    side, prefix = ("enc", "") if source is None else ("dec", "decoder_")
    heads = hparams.count(f"attention.{prefix}head_count")
    scale = (hparams.width / heads) ** -0.5
    x = x + g.embed(g.positions, weights[f"{side}.position_embd"].weight)
    for block in weights.blocks(hparams.count(f"{prefix}block_count"), f"{side}.blk"):
        qkv = attention.project_separately(g, norms.layer_norm(g, x, block["attn_norm"], hparams), block)
        mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=scale, causal=source is not None)
        x = x + g.linear(mixed, *block["attn_o"])
        if source is not None:
            q = g.linear(norms.layer_norm(g, x, block["cross_attn_norm"], hparams), *block["cross_attn_q"])
            k, v = (g.linear(source, *block[f"cross_attn_{part}"]) for part in "kv")
            mixed = g.cross_attention(q, k, v, heads=heads, kv_heads=heads, scale=scale)
            x = x + g.linear(mixed, *block["cross_attn_o"])
        normed = norms.layer_norm(g, x, block["ffn_norm"], hparams)
        x = x + mlp.plain(g, normed, block, hparams.text("nspeed.activation", "gelu"))
    return norms.layer_norm(g, x, weights[f"{side}.output_norm"], hparams)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    encoded = _stack(g, hparams, weights, _stem(g, hparams, weights), None)
    source = g.encoder(encoded, width=hparams.width, start_token=hparams.token_id("decoder_start_token_id"))
    x = embeddings.embed_tokens(g, weights)
    return embeddings.lm_head(g, _stack(g, hparams, weights, x, source), weights)
