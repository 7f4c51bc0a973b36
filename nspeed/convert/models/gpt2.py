"""GPT-2 (DistilGPT2, Cerebras-GPT): learned positions, layer norms, and matrices stored as [inputs, outputs]."""

import math

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import transposed
from nspeed.ir import Builder, Value

ARCHITECTURE = "gpt2"
SIZES = {"vocab": 50257, "length": 1024, "width": 768, "layers": 12, "heads": 12}


def mapping(config: Config) -> TensorMap:
    config = config.with_old_names(**decoder.GPT_NAMES)
    sizes = decoder.read_gpt_sizes(config, "n_inner", **SIZES)
    tensor_map = gpt2_map(ARCHITECTURE, config, sizes)
    tensor_map.set_keys({"nspeed.attention.scale_by_depth": config.flag("scale_attn_by_inverse_layer_idx", False)})
    width, inner = sizes.width, sizes.inner
    for block in tensor_map.blocks("h", sizes.layers):
        block.norm("attn_norm", "ln_1", width, bias=True)
        block.layer("attn_qkv", "attn.c_attn", (width, 3 * width), 3 * width, transposed)
        block.layer("attn_output", "attn.c_proj", (width, width), width, transposed)
        block.norm("ffn_norm", "ln_2", width, bias=True)
        block.layer("ffn_up", "mlp.c_fc", (width, inner), inner, transposed)
        block.layer("ffn_down", "mlp.c_proj", (inner, width), width, transposed)
    return tensor_map


def gpt2_map(architecture: str, config: Config, sizes: decoder.Sizes) -> TensorMap:
    """All but the blocks."""
    config.require("add_cross_attention", False)
    eps, activation = config.number("layer_norm_epsilon", 1e-5), config.activation("activation_function", "gelu_new")
    tensor_map = decoder.gpt_map(architecture, sizes, base_prefix="transformer.", eps=eps, activation=activation)
    tensor_map.set_keys({"nspeed.attention.scale_by_head_dim": config.flag("scale_attn_weights", True)})
    embeddings.map_embedding(tensor_map, config, sizes, "wte", tied=True)
    tensor_map.layer("position_embd", "wpe", (sizes.length, sizes.width))
    tensor_map.norm("output_norm", "ln_f", sizes.width, bias=True)
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation = hparams.text("nspeed.activation", "gelu_tanh")
    scale = 1 / math.sqrt(hparams.head_dim) if hparams.flag("nspeed.attention.scale_by_head_dim", True) else 1.0
    by_depth = hparams.flag("nspeed.attention.scale_by_depth", False)
    x = embeddings.embed_tokens(g, weights) + embeddings.embed_positions(g, weights)
    for depth, block in enumerate(weights.blocks(hparams.block_count), start=1):
        qkv = attention.project_qkv(g, norms.layer_norm(g, x, block["attn_norm"], hparams), block, hparams)
        x = x + attention.attend(g, qkv, block, hparams, scale / depth if by_depth else scale)
        x = x + mlp.plain(g, norms.layer_norm(g, x, block["ffn_norm"], hparams), block, activation)
    return embeddings.lm_head(g, norms.layer_norm(g, x, weights["output_norm"], hparams), weights)
