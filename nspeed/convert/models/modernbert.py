"""ModernBERT: a pre-norm encoder with RoPE and GeGLU. Two blocks in three have a window, and a RoPE of their own."""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, encoder, mlp, norms, pooling, rope, sliding_window
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "modern-bert"
_PERIOD = 3
_EPS = 1e-5
_PATTERN = "attention.sliding_window_pattern"
_CLASSIFIER_POOLING, _CLASSIFIER_ACTIVATION = "classifier.pooling_type", "classifier.activation"


def mapping(config: Config) -> TensorMap:
    sizes = encoder.read_sizes(config, vocab=50368, length=8192, inner=1152, layers=22)
    eps, activation = config.number("norm_eps", _EPS), config.activation("hidden_activation", "gelu")
    table = "embeddings.tok_embeddings"
    tensor_map = encoder.encoder_map(ARCHITECTURE, sizes, "model.", table, eps=eps, activation=activation)
    full, local = (
        rope.whole_head_settings(
            config.without("rope_theta").with_aliases(**{key: "rope_theta"}), base=base, layer_type=kind
        )
        for key, base, kind in (
            ("global_rope_theta", 160000.0, "full_attention"),
            ("local_rope_theta", 1e4, "sliding_attention"),
        )
    )
    full.require("rope_type", "default")
    rope.map_rope(tensor_map, full, sizes.head_dim, sizes.length)
    rope.map_sliding_rope(tensor_map, local)
    norm_bias, attention_bias, mlp_bias = (config.flag(f"{part}_bias") for part in ("norm", "attention", "mlp"))
    tensor_map.norm("token_embd_norm", "embeddings.norm", sizes.width, bias=norm_bias)
    tensor_map.norm("output_norm", "final_norm", sizes.width, bias=norm_bias)
    for index, block in enumerate(tensor_map.blocks("layers", sizes.layers)):
        if index:
            block.norm("attn_norm", "attn_norm", sizes.width, bias=norm_bias)
        attention.map_fused_qkv(block, sizes, "attn.Wqkv", bias=attention_bias)
        attention.map_output(block, sizes, "attn.Wo", bias=attention_bias)
        block.norm("ffn_norm", "mlp_norm", sizes.width, bias=norm_bias)
        block.linear("ffn_up", "mlp.Wi", sizes.width, 2 * sizes.inner, bias=mlp_bias)
        block.linear("ffn_down", "mlp.Wo", sizes.inner, sizes.width, bias=mlp_bias)
    period = config.count("global_attn_every_n_layers", _PERIOD)
    sliding = sliding_window.listed_types(config, sizes.layers) or [index % period > 0 for index in range(sizes.layers)]
    window = config.count("local_attention", 128)
    tensor_map.set_keys(
        {"attention.sliding_window": window, _PATTERN: np.array(sliding), "hidden_activation": activation}
    )
    return tensor_map


def map_classifier(tensor_map: TensorMap, config: Config) -> None:
    width = HParams(tensor_map.metadata).width
    tensor_map.left_out = ()
    tensor_map.linear("cls", "head.dense", width, width, bias=config.flag("classifier_bias"))
    tensor_map.norm("cls.norm", "head.norm", width, bias=config.flag("norm_bias"))
    tensor_map.linear("cls.output", "classifier", width, 1, bias=True)
    mode, activation = (
        config.one_of("classifier_pooling", ("cls", "mean")),
        config.activation("classifier_activation", "gelu"),
    )
    tensor_map.set_keys({_CLASSIFIER_POOLING: pooling.type_number(mode), _CLASSIFIER_ACTIVATION: activation})


def _with_eps(hparams: HParams) -> HParams:
    """llama.cpp's converter puts `norm_eps` under the key of an RMSNorm."""
    eps = np.float32(hparams.number("attention.layer_norm_rms_epsilon", _EPS))
    return hparams.with_defaults({"attention.layer_norm_epsilon": eps})


def build_states(g: Builder, hparams: HParams, weights: Weights) -> Value:
    hparams = _with_eps(hparams)
    hparams.skip(_CLASSIFIER_POOLING, _CLASSIFIER_ACTIVATION)  # llama.cpp's files of embedders have them too.
    # Those files have transformers' name for the activation.
    named = Config({"hidden_activation": hparams.text("hidden_activation", "gelu")}, "The model's file")
    activation = hparams.text("nspeed.activation", "") or named.activation("hidden_activation", "gelu")
    sliding = hparams.block_flags(_PATTERN) or [
        at % hparams.count(_PATTERN, _PERIOD) > 0 for at in range(hparams.block_count)
    ]
    global_rope, local_rope = rope.rope_angles(g, hparams, weights), rope.sliding_angles(g, hparams, rope.DEFAULT_BASE)
    x = encoder.embed(g, hparams, weights, positions=False)
    for block, slides in zip(weights.blocks(hparams.block_count), sliding, strict=True):
        normed = x if block.prefix == "blk.0." else norms.layer_norm(g, x, block["attn_norm"], hparams)
        qkv = attention.project_qkv(g, normed, block, hparams)
        qkv = rope.apply(g, qkv, local_rope if slides else global_rope, hparams, interleaved=False)
        x = x + encoder.attend(g, qkv, block, hparams, window=sliding_window.two_way(hparams) if slides else None)
        x = x + mlp.fused_gated(g, norms.layer_norm(g, x, block["ffn_norm"], hparams), block, activation)
    hparams.skip("attention.sliding_window")
    return norms.layer_norm(g, x, weights["output_norm"], hparams)


def build_score(g: Builder, states: Value, hparams: HParams, weights: Weights) -> Value:
    """Without the key for its pooling, llama.cpp takes the mean."""
    pooled = g.pool(states, pooling.stated_mode(hparams, _CLASSIFIER_POOLING) or "mean")
    hparams = _with_eps(hparams)
    x = g.activation(g.linear(pooled, *weights["cls"]), hparams.text(_CLASSIFIER_ACTIVATION, "gelu"))
    return g.linear(norms.layer_norm(g, x, weights["cls.norm"], hparams), *weights["cls.output"])
