"""StarCoder2: RoPE and a sliding window, with layer norms, biases and a plain MLP."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope, sliding_window
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "starcoder2"
_SIZES = {"vocab": 49152, "length": 4096, "width": 3072, "inner": 12288, "layers": 30, "heads": 24, "kv_heads": 2}


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **_SIZES)
    eps, activation = config.number("norm_epsilon", 1e-5), config.activation("hidden_act", "gelu_pytorch_tanh")
    bias = config.flag("use_bias", True)
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="model.", eps=eps, activation=activation)
    rope.map_rope(tensor_map, rope.whole_head_settings(config), sizes.head_dim, sizes.length)
    embeddings.map_embedding(tensor_map, config, sizes, "embed_tokens", tied=True)
    for block in tensor_map.blocks("layers", sizes.layers):
        norms.map_block_norms(block, sizes, bias=True)
        attention.map_projections(block, sizes, qkv_bias=bias, output_bias=bias)
        mlp.map_plain(block, sizes, "mlp.c_fc", "mlp.c_proj", bias=bias)
    tensor_map.norm("output_norm", "norm", sizes.width, bias=True)
    sliding_window.set_uniform_keys(tensor_map, config)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block, window in sliding_window.blocks(hparams, weights):
        qkv = attention.project_qkv(g, norms.layer_norm(g, x, block["attn_norm"], hparams), block, hparams)
        qkv = rope.apply(g, qkv, angles, hparams, interleaved=False)
        x = x + attention.attend(g, qkv, block, hparams, window=window)
        x = x + mlp.plain(g, norms.layer_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
