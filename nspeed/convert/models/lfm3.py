"""LFM3: LFM2 with sliding windows, a gate on each attention head, p-RoPE, and norms after each layer too."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope, sliding_window
from nspeed.convert.models import lfm2
from nspeed.convert.tensor_map import AnyOf, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "lfm3"
_SIZES = {"vocab": 128000, "length": 128000, "width": 2048, "inner": 7680, "layers": 24, "heads": 16, "kv_heads": 4}
_CONV, _FULL, _SLIDING = _KINDS = ("conv", "full_attention", "sliding_attention")
_ROPES = {
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    _SLIDING: {"rope_theta": 1e4},
}


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **_SIZES, head_dim=128)
    tensor_map = lfm2.start_map(ARCHITECTURE, config, sizes, final_norm="output_norm")
    _map_ropes(tensor_map, config, sizes)
    for block in tensor_map.blocks("layers", sizes.layers):
        mlp.map_gated(block, sizes, sources=lfm2.MLP)
        if config.flag("use_sandwich_norm", True):
            block.norm("post_attention_norm", "post_operator_norm", sizes.width, bias=False)
            block.norm("post_ffw_norm", "post_ffn_norm", sizes.width, bias=False)
    kinds, bias = _layer_types(config, sizes.layers), config.flag("attention_bias", False)
    for block in lfm2.attention_blocks(tensor_map, config, sizes, [kind != _CONV for kind in kinds], taps=7):
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
        attention.map_qk_norms(block, sizes)
        if config.flag("use_attention_gate", True):
            gates = (
                block.source(f"self_attn.{name}_proj.weight", (sizes.heads, sizes.width)) for name in ("gate", "g")
            )
            block["attn_gate.weight"] = AnyOf(tuple(gates))
    if _SLIDING in kinds:
        window = config.only("sliding_window").with_defaults(sliding_window=256)
        if not window.has("sliding_window"):
            config.refuse("sliding_window", "some layers have a sliding window")
        sliding_window.set_keys(tensor_map, window, [kind == _SLIDING for kind in kinds])
    return tensor_map


def _layer_types(config: Config, layers: int) -> list[str]:
    if config.has("layer_types"):
        return config.choices("layer_types", layers, _KINDS)
    return [(_SLIDING, _CONV, _FULL, _CONV)[index % 4] if index else _CONV for index in range(layers)]


def _map_ropes(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes) -> None:
    if not config.has("rope_parameters"):
        config = config.without("rope_parameters").with_defaults(rope_parameters=_ROPES)
    if not any(map(config.section("rope_parameters").has, _ROPES)):
        config.refuse("rope_parameters", f"it must have a section for {_FULL} and one for {_SLIDING}")
    rope.map_sliding_rope(tensor_map, rope.whole_head_settings(config, base=1e6, layer_type=_SLIDING))
    settings = rope.read_settings(config, base=1e6, layer_type=_FULL)
    if settings.text("rope_type", "default") == "proportional":
        rope.map_proportional_rope(tensor_map, settings, sizes.head_dim, sizes.length)
    else:
        settings = rope.whole_head_settings(config, base=1e6, layer_type=_FULL)
        rope.map_rope(tensor_map, settings, sizes.head_dim, sizes.length)


def _gated_attention(
    g: Builder, x: Value, angles: Value, block: Weights, hparams: HParams, window: int | None
) -> Value:
    mixed = lfm2.attention_heads(g, x, angles, block, hparams, window)
    if "attn_gate" in block:
        gates = g.split(g.activation(g.linear(x, *block["attn_gate"]), "sigmoid"), [1] * block.outputs("attn_gate"))
        mixed = g.concat([gate for gate in gates for _ in range(hparams.head_dim)]) * mixed
    return g.linear(mixed, *block["attn_output"])


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    def post_norm(x: Value, block: Weights, name: str) -> Value:
        return norms.rms_norm(g, x, block[name], hparams) if name in block else x

    hparams.skip("attention.head_count_kv", "shortconv.l_cache")
    global_rope, local_rope = rope.rope_angles(g, hparams, weights), rope.sliding_angles(g, hparams, rope.DEFAULT_BASE)
    x = embeddings.embed_tokens(g, weights)
    for block, sliding in sliding_window.sliding_blocks(hparams, weights):
        normed = norms.rms_norm(g, x, block["attn_norm"], hparams)
        if "shortconv.conv" in block:
            mixed = lfm2.short_conv(g, normed, block, hparams)
        else:
            window = sliding_window.window_size(hparams) if sliding else None
            mixed = _gated_attention(g, normed, local_rope if sliding else global_rope, block, hparams, window)
        x = x + post_norm(mixed, block, "post_attention_norm")
        mixed = mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, "silu")
        x = x + post_norm(mixed, block, "post_ffw_norm")
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
