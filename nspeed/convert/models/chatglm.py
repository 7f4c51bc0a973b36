"""ChatGLM 2 and 3, CodeGeeX 2 and the original GLM-4: fused projections, and RoPE over half of each head."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.models import chatglm1
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import as_stored, groups_to_qkv
from nspeed.ir import Builder, Value

ARCHITECTURE = "chatglm"

_CHATGLM2_32K_RATIO = 16


def _read_sizes(config: Config, grouped: bool) -> decoder.Sizes:
    """Not by `read_sizes`: some configs also have Llama's names, which the publisher's code does not read."""
    heads = config.count("num_attention_heads", 32)
    kv_heads = config.count("multi_query_group_num", 1) if grouped else heads
    config.require_multiple("num_attention_heads", heads, of=kv_heads)
    return decoder.Sizes(
        vocab=config.count("padded_vocab_size", 65024),
        length=config.count("seq_length", 2048),
        width=config.count("hidden_size", 4096),
        inner=config.count("ffn_hidden_size", 13696),
        layers=config.count("num_layers", 28),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.count("kv_channels", 128),
    )


def _map_rope(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes) -> None:
    """`rope_ratio` divides the positions in ChatGLM 2, and multiplies the base in later models. No key says which."""
    if sizes.head_dim % 4:
        config.refuse("kv_channels", "RoPE rotates half of each head in pairs, so it must be a multiple of 4")
    ratio = config.positive("rope_ratio", 1.0)
    name = config.text("_name_or_path", "").lower()
    tensor_map.set_keys({"rope.dimension_count": sizes.head_dim // 2})
    if ratio > 1 and ("chatglm2" in name or (ratio == _CHATGLM2_32K_RATIO and "chatglm3" not in name)):
        tensor_map.set_keys(
            {
                "rope.freq_base": rope.DEFAULT_BASE,
                "rope.scaling.type": "linear",
                "rope.scaling.factor": ratio,
                "rope.scaling.original_context_length": max(1, int(sizes.length / ratio)),
            }
        )
    else:
        tensor_map.set_keys({"rope.freq_base": rope.DEFAULT_BASE * ratio})


def mapping(config: Config) -> TensorMap:
    if config.has("position_encoding_2d") or config.has("inner_hidden_size"):
        return chatglm1.mapping(config)
    grouped = config.flag("multi_query_attention", False)
    sizes = _read_sizes(config, grouped)
    bias = config.flag("add_bias_linear", False)
    qkv_bias = bias or config.flag("add_qkv_bias", False)
    config.require("rmsnorm", True)
    config.require("post_layer_norm", True)
    config.require("apply_residual_connection_post_layernorm", False)
    config.require("quantization_bit", 0)
    config.require("pre_seq_len", None)

    tensor_map = TensorMap(ARCHITECTURE, base_prefix="transformer.", buffers=("rotary_pos_emb.inv_freq",))
    decoder.set_sizes(tensor_map, sizes)
    tensor_map.set_keys({"attention.layer_norm_rms_epsilon": config.number("layernorm_epsilon", 1e-5)})
    _map_rope(tensor_map, config, sizes)
    width, order = sizes.width, as_stored if grouped else groups_to_qkv(sizes.heads, sizes.head_dim)
    tensor_map.layer("token_embd", "embedding.word_embeddings", (sizes.vocab, width))
    for block in tensor_map.blocks("encoder.layers", sizes.layers):
        norms.map_block_norms(block, sizes)
        attention.map_fused_qkv(block, sizes, "self_attention.query_key_value", bias=qkv_bias, arrange=order)
        attention.map_output(block, sizes, "self_attention.dense", bias=bias)
        block.linear("ffn_up", "mlp.dense_h_to_4h", width, 2 * sizes.inner, bias=bias)
        block.linear("ffn_down", "mlp.dense_4h_to_h", sizes.inner, width, bias=bias)
    tensor_map.norm("output_norm", "encoder.final_layernorm", width, bias=False)
    tensor_map.linear("output", "output_layer", width, sizes.vocab, bias=False)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
        x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=True), block, hparams)
        x = x + mlp.fused_gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, "silu")
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
