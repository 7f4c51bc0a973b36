"""GPT-J: attention and MLP read one layer norm, and RoPE rotates neighbouring values at the start of each head."""

from collections.abc import Callable

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "gptj"


def mapping(config: Config) -> TensorMap:
    return gptj_map(config, lambda block, sizes: attention.map_qkv(block, sizes, bias=False, source="attn"))


def gptj_map(config: Config, declare_qkv: Callable[[Layers, decoder.Sizes], None]) -> TensorMap:
    config = config.with_old_names(**decoder.GPT_NAMES).with_defaults(rotary_dim=64)
    sizes = decoder.read_gpt_sizes(config, "n_inner", vocab=50400, length=2048, width=4096, layers=28, heads=16)
    eps, activation = config.number("layer_norm_epsilon", 1e-5), config.activation("activation_function", "gelu_new")
    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="transformer.", eps=eps, activation=activation)
    settings = rope.fixed_settings(config, config.count("rotary_dim"), sizes.head_dim)
    rope.map_rope(tensor_map, settings, sizes.head_dim, sizes.length)
    embeddings.map_biased_head(tensor_map, config, sizes, "wte", "lm_head")
    for block in tensor_map.blocks("h", sizes.layers):
        block.norm("attn_norm", "ln_1", sizes.width, bias=True)
        declare_qkv(block, sizes)
        attention.map_output(block, sizes, "attn.out_proj", bias=False)
        mlp.map_plain(block, sizes, "mlp.fc_in", "mlp.fc_out", bias=True)
    tensor_map.norm("output_norm", "ln_f", sizes.width, bias=True)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        normed = norms.layer_norm(g, x, block["attn_norm"], hparams)
        qkv = rope.apply(g, attention.project_qkv(g, normed, block, hparams), angles, hparams, interleaved=True)
        x = x + attention.attend(g, qkv, block, hparams) + mlp.plain(g, normed, block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
