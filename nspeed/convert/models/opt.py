"""OPT (Galactica): learned positions and a ReLU MLP. The 350m is post-norm, with a narrower embedding."""

from dataclasses import replace

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import constant, pick_rows
from nspeed.ir import Builder, Value

ARCHITECTURE = "opt"
_SIZES = {"vocab": 50272, "length": 2048, "width": 768, "inner": 3072, "layers": 12, "heads": 12}
_OFFSET = 2  # The position embedding starts with rows for padding.


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_gpt_sizes(config, "ffn_dim", **_SIZES)
    narrow, bias = config.count("word_embed_proj_dim", sizes.width), config.flag("enable_bias", True)
    norm_first, activation = config.flag("do_layer_norm_before", True), config.activation("activation_function", "relu")

    def norm(layers: Layers, name: str, source: str) -> None:
        if config.flag("layer_norm_elementwise_affine", True):
            layers.norm(name, source, sizes.width, bias=True)
        else:
            layers[f"{name}.weight"] = constant(np.ones(sizes.width))

    tensor_map = decoder.gpt_map(ARCHITECTURE, sizes, base_prefix="model.decoder.", eps=1e-5, activation=activation)
    tensor_map.other_prefixes = ("decoder.",)
    tensor_map.buffers += ("decoder.version",)
    tensor_map.set_keys({"nspeed.norm_first": norm_first})
    embeddings.map_embedding(tensor_map, config, replace(sizes, width=narrow), "embed_tokens", tied=True)
    positions = pick_rows(lambda rows: rows[_OFFSET:])
    tensor_map.layer("position_embd", "embed_positions", (sizes.length + _OFFSET, sizes.width), None, positions)
    if narrow != sizes.width:
        tensor_map.linear("project_in", "project_in", narrow, sizes.width, bias=False)
        tensor_map.linear("project_out", "project_out", sizes.width, narrow, bias=False)
    for block in tensor_map.blocks("layers", sizes.layers):
        norm(block, "attn_norm", "self_attn_layer_norm")
        attention.map_qkv(block, sizes, bias=bias)
        attention.map_output(block, sizes, "self_attn.out_proj", bias=bias)
        norm(block, "ffn_norm", "final_layer_norm")
        mlp.map_plain(block, sizes, "fc1", "fc2", bias=bias)
    if norm_first and not config.flag("_remove_final_layer_norm", False):
        norm(tensor_map, "output_norm", "final_layer_norm")
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation, norm_first = hparams.text("nspeed.activation", "relu"), hparams.flag("nspeed.norm_first", True)
    x = embeddings.embed_tokens(g, weights)
    if "project_in" in weights:
        x = g.linear(x, *weights["project_in"])
    x = x + embeddings.embed_positions(g, weights)
    for block in weights.blocks(hparams.block_count):
        if norm_first:
            qkv = attention.project_qkv(g, norms.layer_norm(g, x, block["attn_norm"], hparams), block, hparams)
            x = x + attention.attend(g, qkv, block, hparams)
            x = x + mlp.plain(g, norms.layer_norm(g, x, block["ffn_norm"], hparams), block, activation)
        else:
            x = x + attention.attend(g, attention.project_qkv(g, x, block, hparams), block, hparams)
            x = norms.layer_norm(g, x, block["attn_norm"], hparams)
            x = norms.layer_norm(g, x + mlp.plain(g, x, block, activation), block["ffn_norm"], hparams)
    if "output_norm" in weights:
        x = norms.layer_norm(g, x, weights["output_norm"], hparams)
    if "project_out" in weights:
        x = g.linear(x, *weights["project_out"])
    return embeddings.lm_head(g, x, weights)
