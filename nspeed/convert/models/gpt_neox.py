"""GPT-NeoX (Pythia, Dolly): attention and MLP read the same residual; rope turns part of each head."""

from nspeed.convert.blocks import attend, embed_tokens, layer_norm, mlp, output_head, project_qkv, rotate
from nspeed.convert.config import Config
from nspeed.convert.layout import Layout
from nspeed.convert.rope import rope_angles
from nspeed.convert.rope_config import map_rope, rope_settings
from nspeed.convert.shape import Shape, Weights
from nspeed.convert.tensors import heads_to_qkv
from nspeed.ir import Builder, Value

ARCHITECTURE = "gptneox"
BUFFERS = (".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq")


def mapping(config: Config) -> Layout:
    vocab, length = config.count("vocab_size", 50432), config.count("max_position_embeddings", 2048)
    width, inner = config.count("hidden_size", 6144), config.count("intermediate_size", 24576)
    heads, bias = config.count("num_attention_heads", 64), config.flag("attention_bias", True)
    tied = config.flag("tie_word_embeddings", False)
    config.require_multiple("hidden_size", width, of=heads)
    config.require("head_dim", width // heads)
    rope = rope_settings(config, base_key="rotary_emb_base", share_key="rotary_pct", share=0.25)

    layout = Layout(ARCHITECTURE, base_prefix="gpt_neox.", buffers=BUFFERS)
    layout.set_keys(
        {
            "embedding_length": width,
            "feed_forward_length": inner,
            "use_parallel_residual": config.flag("use_parallel_residual", True),
            "attention.head_count": heads,
            "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-5),
            "nspeed.activation": config.activation("hidden_act", "gelu"),
        }
    )
    map_rope(layout, rope, width // heads, length)
    layout.vocabulary("embed_in", ("embed_out", "lm_head"), vocab, width, tied=tied)
    qkv_order = heads_to_qkv(heads, width // heads)
    for block in layout.blocks("layers", config.count("num_hidden_layers", 44)):
        block.norm("attn_norm", "input_layernorm", width, bias=True)
        block.linear("attn_qkv", "attention.query_key_value", width, 3 * width, bias=bias, arrange=qkv_order)
        block.linear("attn_output", "attention.dense", width, width, bias=bias)
        block.norm("ffn_norm", "post_attention_layernorm", width, bias=True)
        block.linear("ffn_up", "mlp.dense_h_to_4h", width, inner, bias=True)
        block.linear("ffn_down", "mlp.dense_4h_to_h", inner, width, bias=True)
    layout.norm("output_norm", "final_layer_norm", width, bias=True)
    return layout


def build(g: Builder, shape: Shape, weights: Weights) -> Value:
    activation = shape.text("nspeed.activation", "gelu_tanh")
    parallel = shape.flag("use_parallel_residual", True)
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    for block in weights.blocks(shape.block_count):
        qkv = project_qkv(g, layer_norm(g, x, block["attn_norm"], shape), block, shape)
        attended = x + attend(g, rotate(g, qkv, angles, shape, interleaved=False), block, shape)
        x = attended + mlp(g, layer_norm(g, x if parallel else attended, block["ffn_norm"], shape), block, activation)
    return output_head(g, layer_norm(g, x, weights["output_norm"], shape), weights)
