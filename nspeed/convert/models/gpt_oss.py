"""gpt-oss: attention sinks, a window in every other block, and experts with biases and a clamped SwiGLU."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, moe, norms, rope, sliding_window
from nspeed.convert.tensor_map import AnyOf, Layers, TensorMap
from nspeed.convert.tensors import Arrangement, columns_of_each, rows_of_each
from nspeed.formats.source import Tensor
from nspeed.ir import Builder, Value

ARCHITECTURE = "gpt-oss"
_SIZES = {"vocab": 201088, "length": 131072, "width": 2880, "inner": 2880, "layers": 36, "heads": 64, "kv_heads": 8}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_PERIOD, _LIMIT, _ALPHA = 2, 7.0, 1.702


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(num_experts="num_local_experts").without("hidden_act")
    config = config.with_defaults(rms_norm_eps=1e-5, sliding_window=128, head_dim=64)
    if not config.has("rope_parameters") and not config.has("rope_scaling"):
        config = config.without("rope_parameters").with_defaults(rope_parameters=_YARN)
    sizes = decoder.read_sizes(config, **_SIZES)
    tensor_map = decoder.llama_map(ARCHITECTURE, config, sizes)
    settings = rope.whole_head_settings(config, base=150000.0)
    rope.map_rope(tensor_map, settings.with_defaults(truncate=True), sizes.head_dim, sizes.length)
    count, used = config.count("num_local_experts", 128), config.count("num_experts_per_tok", 4)
    experts = moe.set_keys(tensor_map, config, count, used, sizes.width, sizes.inner)
    tensor_map.set_keys(
        {
            "expert_feed_forward_length": sizes.inner,
            "nspeed.swiglu.limit": config.positive("swiglu_limit", _LIMIT),
            "nspeed.swiglu.alpha": config.positive("swiglu_alpha", _ALPHA),
        }
    )
    bias = config.flag("attention_bias", True)
    for block in tensor_map.blocks("layers", sizes.layers):
        block.norm("attn_norm", "input_layernorm", sizes.width, bias=False)
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
        block["attn_sinks.weight"] = block.source("self_attn.sinks", (sizes.heads,))
        block.norm("post_attention_norm", "post_attention_layernorm", sizes.width, bias=False)
        block.linear("ffn_gate_inp", "mlp.router", sizes.width, count, bias=True)
        _map_experts(block, experts)
    sliding_window.set_keys(tensor_map, config, period=_PERIOD)
    return tensor_map


def _map_experts(block: Layers, experts: moe.Experts) -> None:
    """Gate and up alternate in one tensor. Floats are stored as [inputs, outputs], and MXFP4 the other way round."""
    count = experts.count
    for role, source, first, step in (("gate", "gate_up", 0, 2), ("up", "gate_up", 1, 2), ("down", "down", 0, 1)):
        inputs, outputs = (experts.inner, experts.width) if role == "down" else (experts.width, experts.inner)
        name, columns = f"mlp.experts.{source}_proj", slice(first, None, step)
        floats = block.source(name, (count, inputs, step * outputs), columns_of_each(columns))
        rows = rows_of_each(count, first, outputs, step=step)
        codes = block.source(f"{name}.weight", (count, step * outputs, inputs), rows)
        block[f"ffn_{role}_exps.weight"] = AnyOf((floats, codes))
        block[f"ffn_{role}_exps.bias"] = block.source(f"{name}_bias", (count, step * outputs), _pick(columns, outputs))


def _pick(columns: slice, outputs: int) -> Arrangement:
    return lambda bias: Tensor((bias.shape[0], outputs), lambda start, stop: bias.rows(start, stop)[:, columns].copy())


def _experts(g: Builder, x: Value, block: Weights, hparams: HParams) -> Value:
    layers = {"router": block["ffn_gate_inp"], **{role: block[f"ffn_{role}_exps"] for role in ("gate", "up", "down")}}
    biases = {f"{role}_bias": layer.bias for role, layer in layers.items() if layer.bias}
    return g.experts(
        x,
        {role: layer.weight for role, layer in layers.items()} | biases,
        activation=hparams.text("nspeed.activation", "silu"),
        used=hparams.count("expert_used_count"),
        normalize=True,
        limit=hparams.positive("nspeed.swiglu.limit", _LIMIT),
        alpha=hparams.positive("nspeed.swiglu.alpha", _ALPHA),
        up_offset=1.0,
    )


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    # Most files lack this key, and it is off in all published models.
    angles = rope.rope_angles(g, hparams.with_defaults({"rope.scaling.yarn_truncate": False}), weights)
    x = embeddings.embed_tokens(g, weights)
    for block, sliding in sliding_window.sliding_blocks(hparams, weights, period=_PERIOD):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        qkv = rope.apply(g, qkv, angles, hparams, interleaved=False)
        window = sliding_window.window_size(hparams) if sliding else None
        x = x + attention.attend(g, qkv, block, hparams, window=window, sinks=block["attn_sinks"].weight)
        x = x + _experts(g, norms.rms_norm(g, x, block["post_attention_norm"], hparams), block, hparams)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
