"""OLMo 2: norms after attention and the MLP and none before them, and a QK norm over all heads at once."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope, sliding_window
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "olmo2"
SIZES = {"vocab": 50304, "length": 2048, "width": 4096, "inner": 11008, "layers": 32, "heads": 32}
WINDOW_PERIOD = 4  # Of OLMo 3, whose files have this architecture too.


def mapping(config: Config) -> TensorMap:
    config.require("sliding_window", None)
    return post_norm_map(config, rope.whole_head_settings(config))


def post_norm_map(config: Config, rope_settings: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **SIZES)
    tensor_map = decoder.llama_map(ARCHITECTURE, config.with_defaults(rms_norm_eps=1e-5), sizes)
    rope.map_rope(tensor_map, rope_settings, sizes.head_dim, sizes.length)
    for block in tensor_map.blocks("layers", sizes.layers):
        map_attention(block, config, sizes)
        block.norm("post_attention_norm", "post_attention_layernorm", sizes.width, bias=False)
        mlp.map_gated(block, sizes)
        block.norm("post_ffw_norm", "post_feedforward_layernorm", sizes.width, bias=False)
    return tensor_map


def map_attention(block: Layers, config: Config, sizes: decoder.Sizes) -> None:
    bias = config.flag("attention_bias", False)
    attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
    block.norm("attn_q_norm", "self_attn.q_norm", sizes.q_width, bias=False)
    block.norm("attn_k_norm", "self_attn.k_norm", sizes.kv_width, bias=False)


def normed_qkv(g: Builder, x: Value, block: Weights, hparams: HParams) -> attention.Qkv:
    q, k, v = attention.project_qkv(g, x, block, hparams)
    q, k = norms.rms_norm(g, q, block["attn_q_norm"], hparams), norms.rms_norm(g, k, block["attn_k_norm"], hparams)
    return attention.Qkv(q, k, v)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    global_rope = rope.rope_angles(g, hparams, weights)
    local_rope = rope.sliding_angles(g, hparams, hparams.positive("rope.freq_base", rope.DEFAULT_BASE))
    x = embeddings.embed_tokens(g, weights)
    for block, sliding in sliding_window.sliding_blocks(hparams, weights, period=WINDOW_PERIOD):
        qkv = normed_qkv(g, x, block, hparams)
        qkv = rope.apply(g, qkv, local_rope if sliding else global_rope, hparams, interleaved=False)
        window = sliding_window.window_size(hparams) if sliding else None
        attended = attention.attend(g, qkv, block, hparams, window=window)
        x = x + norms.rms_norm(g, attended, block["post_attention_norm"], hparams)
        x = x + norms.rms_norm(g, mlp.gated(g, x, block, activation), block["post_ffw_norm"], hparams)
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
