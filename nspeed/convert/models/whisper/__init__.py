"""Whisper: two convolutions and an encoder over 30 s of log-mel frames, and a decoder that attends to the result."""

import functools

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import embed_tokens, layer_norm, mlp, output_head
from nspeed.convert.models.whisper.settings import speech_metadata
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import CheckpointTensor
from nspeed.formats.source import Tensor
from nspeed.ir import Builder, Value

ARCHITECTURE = "whisper"

_TAPS = 3


def _tap_by_tap(tensor: CheckpointTensor) -> Tensor:
    """A convolution of [outputs, inputs, taps] as a matrix that multiplies its input's rows side by side."""
    if len(tensor.shape) == 1:
        return tensor
    outputs, inputs, taps = tensor.shape

    return Tensor((outputs, taps * inputs), lambda start, stop: tensor.rows(start, stop).mT.reshape(-1, taps * inputs))


def mapping(config: Config) -> TensorMap:
    config.require("is_encoder_decoder", True)
    config = config.with_aliases(
        hidden_size="d_model", num_attention_heads="encoder_attention_heads", num_hidden_layers="encoder_layers"
    )
    width, mels = config.count("d_model", 384), config.count("num_mel_bins", 80)
    context = config.count("max_target_positions", 448)
    layout = TensorMap(ARCHITECTURE, base_prefix="model.")
    layout.speech = functools.partial(speech_metadata, config)
    tied = config.flag("tie_word_embeddings", True)
    layout.vocabulary("decoder.embed_tokens", ("proj_out",), config.count("vocab_size", 51865), width, tied=tied)
    layout.layer("enc.conv1", "encoder.conv1", (width, mels, _TAPS), width, _tap_by_tap)
    layout.layer("enc.conv2", "encoder.conv2", (width, width, _TAPS), width, _tap_by_tap)

    def attention(block: Layers, name: str, source: str) -> None:
        block.norm(f"{name}_norm", f"{source}_layer_norm", width, bias=True)
        for part, projection in (("q", "q"), ("k", "k"), ("v", "v"), ("o", "out")):
            block.linear(f"{name}_{part}", f"{source}.{projection}_proj", width, width, bias=part != "k")

    sides = (("dec", "decoder", context), ("enc", "encoder", config.count("max_source_positions", 1500)))
    for side, stack, positions in sides:
        heads, inner = config.count(f"{stack}_attention_heads", 6), config.count(f"{stack}_ffn_dim", 1536)
        layers = config.count(f"{stack}_layers", 4)
        config.require_multiple("d_model", width, of=heads)
        layout.layer(f"{side}.position_embd", f"{stack}.embed_positions", (positions, width))
        for block in layout.blocks(f"{stack}.layers", layers):
            block.gguf_prefix = f"{side}.{block.gguf_prefix}"
            attention(block, "attn", "self_attn")
            if side == "dec":
                attention(block, "cross_attn", "encoder_attn")
            block.norm("ffn_norm", "final_layer_norm", width, bias=True)
            block.linear("ffn_up", "fc1", width, inner, bias=True)
            block.linear("ffn_down", "fc2", inner, width, bias=True)
        layout.norm(f"{side}.output_norm", f"{stack}.layer_norm", width, bias=True)
        prefix = "decoder_" if side == "dec" else ""
        layout.set_keys({f"{prefix}block_count": layers, f"attention.{prefix}head_count": heads})
    layout.set_keys(
        {
            "context_length": context,
            "embedding_length": width,
            "mel_count": mels,
            "decoder_start_token_id": config.token_id("decoder_start_token_id", 50257),
            "attention.layer_norm_epsilon": 1e-5,
            "nspeed.activation": config.activation("activation_function", "gelu"),
        }
    )
    return layout


def _stem(g: Builder, shape: HParams, weights: Weights) -> Value:
    """A row has the 5 frames that its output depends on. The second convolution pads with zeros, hence the mask."""
    mels = shape.count("mel_count")
    frames, mask = g.split(g.features(5 * mels + shape.width), [5 * mels, shape.width])
    taps = (g.emit("slice", [frames], start=tap * mels, stop=(tap + _TAPS) * mels) for tap in range(_TAPS))
    before, *others = (g.activation(g.linear(tap, *weights["enc.conv1"]), "gelu") for tap in taps)
    return g.activation(g.linear(g.concat([before * mask, *others]), *weights["enc.conv2"]), "gelu")


def _stack(g: Builder, shape: HParams, weights: Weights, x: Value, source: Value | None) -> Value:
    side, prefix = ("enc", "") if source is None else ("dec", "decoder_")
    heads = shape.count(f"attention.{prefix}head_count")
    scale = (shape.width / heads) ** -0.5
    x = x + g.embed(g.positions, weights[f"{side}.position_embd"].weight)
    for block in weights.blocks(shape.count(f"{prefix}block_count"), f"{side}.blk"):
        normed = layer_norm(g, x, block["attn_norm"], shape)
        qkv = (g.linear(normed, *block[f"attn_{part}"]) for part in "qkv")
        mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=scale, causal=source is not None)
        x = x + g.linear(mixed, *block["attn_o"])
        if source is not None:
            q = g.linear(layer_norm(g, x, block["cross_attn_norm"], shape), *block["cross_attn_q"])
            k, v = (g.linear(source, *block[f"cross_attn_{part}"]) for part in "kv")
            mixed = g.cross_attention(q, k, v, heads=heads, kv_heads=heads, scale=scale)
            x = x + g.linear(mixed, *block["cross_attn_o"])
        x = x + mlp(g, layer_norm(g, x, block["ffn_norm"], shape), block, shape.text("nspeed.activation", "gelu"))
    return layer_norm(g, x, weights[f"{side}.output_norm"], shape)


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    encoded = _stack(g, shape, weights, _stem(g, shape, weights), None)
    source = g.encoder(encoded, width=shape.width, start_token=shape.token_id("decoder_start_token_id"))
    x = embed_tokens(g, weights)
    return output_head(g, _stack(g, shape, weights, x, source), weights)
