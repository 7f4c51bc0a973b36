"""Phi-4-multimodal's audio tower: convolutions that subsample the spectrogram, and then conformer blocks."""

from typing import Any

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, mlp
from nspeed.convert.tensor_map import Computed, Layers, Source, TensorMap
from nspeed.convert.tensors import kernel_as_matrix, pick_rows
from nspeed.formats.source import Floats
from nspeed.ir import Builder, Value
from nspeed.media.processors import filterbank

_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 1536,
    "num_blocks": 24,
    "num_attention_heads": 16,
    "kernel_size": 3,
    "input_size": 80,
    "time_reduction": 8,
    "bias_max_distance": 1000,
    "nemo_conv_channels": 1024,
}
# Microsoft's code has more kinds of conformer than this one.
_FIXED = {
    "chunk_size": -1,
    "depthwise_multiplier": 1,
    "downsample_rate": 1,
    "bias_symmetric": False,
    "causal": True,
    "batch_norm": False,
    "ext_pw_kernel_size": 1,
    "input_layer": "nemo_conv",
    "linear_glu_in_convm": False,
}
_ACTIVATIONS = {"activation": "swish", "conv_activation": "swish", "conv_glu_type": "swish", "nemo_activation": "relu"}
_ENCODER = "embed_tokens_extend.audio_embed.encoder."
_EPS = 1e-5
_TAPS = 9  # 3 x 3
_WINDOW = 500  # A longer sound goes through the blocks in parts of this many rows.


def _halvings(config: Config) -> int:
    return config.count("time_reduction").bit_length() - 1


def _map_kernel(layers: Layers, name: str, source: str, *shape: int) -> None:
    layers.layer(name, source, shape, shape[0], kernel_as_matrix)


def _map_subsampling(tensor_map: TensorMap, config: Config) -> None:
    mels, channels = config.count("input_size"), config.count("nemo_conv_channels")
    mean, scale = (Source(f"{_ENCODER}encoder_embedding.global_{name}", (mels,)) for name in ("mean", "invstd"))
    tensor_map["a.standard.weight"] = scale
    tensor_map["a.standard.bias"] = Computed((mean, scale), (mels,), lambda mean, scale: -mean * scale)
    layers = Layers(tensor_map.tensors, "a.", f"{_ENCODER}embed.")
    _map_kernel(layers, "stage.0.mix", "conv.0", channels, 1, 3, 3)
    for stage in range(1, _halvings(config)):
        # The depthwise kernel becomes a factor for each of 9 neighbours side by side, which the graph then adds up.
        name, source, flat = f"a.stage.{stage}.taps", f"{layers.source_prefix}conv.{3 * stage - 1}", (_TAPS * channels,)
        kernels, bias = Source(f"{source}.weight", (channels, 1, 3, 3)), Source(f"{source}.bias", (channels,))
        tensor_map[f"{name}.weight"] = Computed((kernels,), flat, lambda taps: taps.reshape(-1, _TAPS).T.ravel())
        tensor_map[f"{name}.bias"] = Computed((bias,), flat, lambda one: np.pad(one, (0, (_TAPS - 1) * channels)))
        _map_kernel(layers, f"stage.{stage}.mix", f"conv.{3 * stage}", channels, channels, 1, 1)
    bands = -(-mels // config.count("time_reduction"))
    layers.linear("embd", "out", channels * bands, config.count("hidden_size"), bias=True)


def _map_convolution(block: Layers, width: int, taps: int) -> None:
    block.norm("conv_norm", "conv.layer_norm", width, bias=True)
    weight = block.source("conv.glu.ext_pw_conv_1d.weight", (2 * width, width, 1))
    bias = block.source("conv.glu.ext_pw_conv_1d.bias", (2 * width,))
    for half, name in enumerate(("conv_up", "conv_gate")):

        def part(both: Floats, more: Floats | None = None, half: int = half) -> Floats:
            own: Floats = np.split(both, 2)[half]
            return own.reshape(width, width) if more is None else own + more.ravel()

        block[f"{name}.weight"] = Computed((weight,), (width, width), part)
        block[f"{name}.bias"] = Computed((bias, block.source(f"conv.glu.b{half + 1}", (1, width, 1))), (width,), part)
    _map_kernel(block, "conv_taps", "conv.dw_sep_conv_1d.dw_conv", width, 1, taps)
    _map_kernel(block, "conv_mix", "conv.dw_sep_conv_1d.pw_conv", width, width, 1)
    _map_kernel(block, "conv_output", "conv.ext_pw_conv_1d", width, width, 1)


def map_conformer(tensor_map: TensorMap, config: Config, *, original_names: bool) -> Config:
    """Returns the config with its defaults. `original_names` are Microsoft's, and not those of transformers."""
    config = config.with_defaults(**_DEFAULTS)
    for key, value in _FIXED.items():
        config.require(key, value)
    if config.count("time_reduction") not in (2, 4, 8, 16):
        config.refuse("time_reduction", "it must be 2, 4, 8 or 16")
    if (reach := config.count("bias_max_distance")) > 65536 or config.count("num_blocks") > 1024:
        config.refuse("bias_max_distance" if reach > 65536 else "num_blocks", "that is too many")
    width, inner, heads = map(config.count, ("hidden_size", "intermediate_size", "num_attention_heads"))
    config.require_multiple("hidden_size", width, of=heads)
    _map_subsampling(tensor_map, config)
    tensor_map.layer("a.attn_rel_b", f"{_ENCODER}relative_attention_bias_layer.bias_values", (2 * reach, heads))
    up, down = ("net.0.linear", "net.2") if original_names else ("gate_up_proj", "down_proj")
    halves = {"up": pick_rows(lambda rows: rows[:inner]), "gate": pick_rows(lambda rows: rows[inner:])}
    for index in range(config.count("num_blocks")):
        block = Layers(tensor_map.tensors, f"a.blk.{index}.", f"{_ENCODER}encoders.{index}.")
        for side in ("in", "out"):
            block.norm(f"ffn_norm_{side}", f"feed_forward_{side}.layer_norm", width, bias=True)
            source = f"feed_forward_{side}.{up}"
            for name, half in halves.items():
                block.linear(f"ffn_{name}_{side}", source, width, 2 * inner, bias=True, arrange=half)
            block.linear(f"ffn_down_{side}", f"feed_forward_{side}.{down}", inner, width, bias=True)
        block.norm("attn_norm", "layer_norm_att", width, bias=True)
        for name in ("q", "k", "v", "output"):
            source = f"linear_{name[:3]}" if original_names else f"{name[0]}_proj"
            block.linear(f"attn_{name}", f"self_attn.{source}", width, width, bias=True)
        _map_convolution(block, width, config.count("kernel_size"))
        block.norm("output_norm", "layer_norm", width, bias=True)
    tensor_map.set_keys({f"nspeed.audio.{key}": config.activation(key, usual) for key, usual in _ACTIVATIONS.items()})
    return config


def conformer_settings(extractor: Config, config: Config, context: int) -> dict[str, Any]:
    """`extractor` is the config of the feature extractor."""
    reduction, rate = config.count("time_reduction"), extractor.count("sampling_rate", 16000)
    extractor.require("feature_size", config.count("input_size"))
    extractor.require("audio_compression_rate", reduction)
    extractor.require("audio_downsample_rate", 1)
    extractor.require("audio_feat_stride", 1)
    hop = extractor.count("hop_length", 160)
    return {
        "kind": "filterbank",
        "rate": rate,
        "hop": hop,
        "frame": extractor.count("win_length", 400),
        "fft": extractor.count("n_fft", 512),
        "mels": config.count("input_size"),
        "lowest_hz": extractor.number("mel_min_frequency", 0),
        "highest_hz": extractor.positive("mel_max_frequency", 7690),
        "preemphasis": extractor.number("preemphasis", 0.97),
        "halvings": _halvings(config),
        "window": _WINDOW,
        "max_seconds": context * reduction * hop / rate,
    }


def _block(g: Builder, x: Value, block: Weights, hparams: HParams, table: str) -> Value:
    def normed(x: Value, name: str) -> Value:
        return g.layer_norm(x, *block[name], eps=_EPS)

    def activation(key: str) -> str:
        return hparams.text(f"nspeed.audio.{key}", "silu")

    def with_half_mlp(x: Value, side: str) -> Value:
        return x + g.scale(mlp.gated(g, normed(x, f"ffn_norm{side}"), block, activation("activation"), side), 0.5)

    rows, heads = block.tensors[table].shape
    before = normed(x := with_half_mlp(x, "_in"), "attn_norm")
    qkv = attention.project_separately(g, before, block)
    scale, buckets = (block.outputs("attn_q") // heads) ** -0.5, [*range(rows), rows - 1]
    mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=scale, causal=False, bias=table, buckets=buckets)
    before = normed(x := x + g.linear(mixed, *block["attn_output"]), "conv_norm")
    gate = g.activation(g.linear(before, *block["conv_gate"]), activation("conv_glu_type"))
    mixed = g.linear(g.conv(gate * g.linear(before, *block["conv_up"]), *block["conv_taps"]), *block["conv_mix"])
    x = x + g.linear(g.activation(mixed, activation("conv_activation")), *block["conv_output"])
    return normed(with_half_mlp(x, "_out"), "output_norm")


def build_conformer(g: Builder, hparams: HParams, weights: Weights) -> None:
    # A convolution of one tap is a factor and an offset for each column.
    g.tower(filterbank.STANDARD, g.conv(g.features(weights.outputs("a.standard")), *weights["a.standard"]))
    for number, stage in enumerate(weights.blocks_with("mix", "a.stage")):
        x = g.features(stage.outputs("taps") if number else _TAPS)
        if number:
            first, *others = g.split(g.conv(x, *stage["taps"]), [stage.outputs("mix")] * _TAPS)
            x = sum(others, first)
        x = g.activation(g.linear(x, *stage["mix"]), hparams.text("nspeed.audio.nemo_activation", "relu"))
        g.tower(f"{filterbank.STAGE}{number}", x)
    width, inputs = weights.tensors[weights["a.embd"].weight].shape
    g.tower(filterbank.EMBEDDING, g.linear(g.features(inputs), *weights["a.embd"]))
    x = g.features(width)
    for block in weights.blocks_with("attn_q", "a.blk"):
        x = _block(g, x, block, hparams, weights["a.attn_rel_b"].weight)
    g.tower(filterbank.TOWER, x)
