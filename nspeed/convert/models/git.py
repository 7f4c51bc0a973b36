"""GIT: a decoder with BERT's layers. CLIP's states are a prefix with bidirectional attention and no positions."""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms
from nspeed.convert.layers.vit import CLIP, Vit, map_projector, vision_norm, vision_states, with_towers
from nspeed.convert.processors import square_settings
from nspeed.convert.tensor_map import AnyOf, Computed, Source, TensorMap
from nspeed.convert.tensors import constant
from nspeed.formats.source import Floats
from nspeed.ir import Builder, Value
from nspeed.media.pixels import PROJECTOR, TOWER

ARCHITECTURE = "git"
TOWERS = "git"


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, vocab=30522, length=1024, width=768, inner=3072, layers=6, heads=12)
    config.require("position_embedding_type", "absolute")
    width, tensor_map = sizes.width, with_towers(TensorMap(ARCHITECTURE, base_prefix="git."), TOWERS)
    decoder.set_sizes(tensor_map, sizes)
    embeddings.map_biased_head(tensor_map, config, sizes, "embeddings.word_embeddings", "output")
    tensor_map.layer("position_embd", "embeddings.position_embeddings", (sizes.length, width))
    tensor_map.norm("token_embd_norm", "embeddings.LayerNorm", width, bias=True)
    tensor_map["prefix_gates.weight"] = constant(np.repeat(np.eye(2), width, axis=1))
    for block in tensor_map.blocks("encoder.layer", sizes.layers):
        for part in ("query", "key", "value"):
            block.linear(f"attn_{part[0]}", f"attention.self.{part}", width, width, bias=True)
        block.linear("attn_output", "attention.output.dense", width, width, bias=True)
        block.norm("attn_output_norm", "attention.output.LayerNorm", width, bias=True)
        mlp.map_plain(block, sizes, "intermediate.dense", "output.dense", bias=True)
        block.norm("layer_output_norm", "output.LayerNorm", width, bias=True)
    # GIT has no token for an image's rows, so they take the padding's.
    token = config.token_id("pad_token_id", 0)
    tensor_map.set_keys(
        {
            "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
            "nspeed.activation": config.activation("hidden_act", "gelu"),
            "nspeed.prefix_token_id": token,
        }
    )
    _map_vision(config, tensor_map, width, token)
    return tensor_map


def _map_vision(config: Config, tensor_map: TensorMap, width: int, token: int) -> None:
    vision = config.section("vision_config").with_defaults(**CLIP | {"patch_size": 16})
    vit = Vit(vision, tensor_map, ("image_encoder.vision_model.", "image_encoder."))
    vit.map_clip(vit.depth, has_class=True, final_norm=True)
    map_projector(tensor_map, ["visual_projection.visual_projection.0"], vit.width, bias=True)
    tensor_map.norm("mm.norm", "visual_projection.visual_projection.1", width, bias=True)
    if (frames := config.count("num_image_with_embedding", 1)) > 256:
        config.refuse("num_image_with_embedding", "the limit is 256")
    if config.has("num_image_with_embedding"):

        def for_each_row(*vectors: Floats) -> Floats:
            return np.repeat(np.concatenate(vectors)[:, 0], vit.patches + 1, axis=0)

        names = ("img_temporal_embedding", "img_temperal_embedding")  # The published checkpoints have the second.
        parts = (AnyOf(tuple(Source(f"{name}.{n}", (1, 1, vit.width)) for name in names)) for n in range(frames))
        shape = (frames * (vit.patches + 1), vit.width)
        tensor_map["mm.frame_embd.weight"] = Computed(tuple(parts), shape, for_each_row)
    rows = {"kind": "frames", "token": token, "leads": True, "class_rows": 1, "frames": frames}
    tensor_map.media = lambda processor: {"image": rows | square_settings(processor, vision, "CLIP")}


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    g.tower(TOWER, vision_norm(g, vision_states(g, hparams, weights)[-1], weights, "v.post_ln", hparams))
    x = g.features(weights.outputs("v.patch_embd"))
    if "mm.frame_embd" in weights:
        x = x + g.embed(g.positions, weights["mm.frame_embd"].weight)
    g.tower(PROJECTOR, vision_norm(g, g.linear(x, *weights["mm.0"]), weights, "mm.norm", hparams))


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    heads, token = hparams.heads, hparams.token_id("nspeed.prefix_token_id")
    position, in_prefix = g.prefix_positions()
    given = embeddings.embed_tokens(g, weights)
    text = given + g.embed(position, weights["position_embd"].weight)
    text = norms.layer_norm(g, text, weights["token_embd_norm"], hparams)
    is_text, is_image = g.split(g.embed(in_prefix, weights["prefix_gates"].weight), [hparams.width] * 2)
    x = text * is_text + given * is_image
    for block in weights.blocks(hparams.block_count):
        qkv = attention.project_qkv(g, x, block, hparams)
        mixed = g.attention(*qkv, heads=heads, kv_heads=heads, scale=hparams.head_dim**-0.5, prefix_of=token)
        x = norms.layer_norm(g, x + g.linear(mixed, *block["attn_output"]), block["attn_output_norm"], hparams)
        x = x + mlp.plain(g, x, block, hparams.text("nspeed.activation", "gelu"))
        x = norms.layer_norm(g, x, block["layer_output_norm"], hparams)
    return embeddings.lm_head(g, x, weights)
