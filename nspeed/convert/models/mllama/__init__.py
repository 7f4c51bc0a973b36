"""Llama 3.2 Vision: a Llama with further, gated blocks that attend to images. A prompt without any skips those."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import (
    Qkv,
    attend,
    embed_tokens,
    gated_mlp,
    output_head,
    project_qkv,
    rms_norm,
    rms_norm_heads,
    rotate,
)
from nspeed.convert.layers.parts import (
    attention_layers,
    gated_mlp_layers,
    llama_layout,
    norm_layers,
    qkv_layers,
    read_sizes,
)
from nspeed.convert.layers.rope import map_rope, rope_angles, whole_head_rope
from nspeed.convert.layers.vit import gate, with_towers
from nspeed.convert.models.mllama.vision import build_towers, layer_numbers, map_tower, tower_settings
from nspeed.convert.tensor_map import Source, TensorMap
from nspeed.convert.tensors import constant, halves_to_pairs
from nspeed.ir import DECODER, Builder, Entry, Value

__all__ = ["build", "build_towers", "build_variants", "mapping"]

ARCHITECTURE = "mllama"

_SIZES = {"vocab": 128256, "length": 131072, "width": 4096, "inner": 14336, "layers": 40, "heads": 32, "kv_heads": 8}
_READ_ONLY_TOKENS = 8  # The image's token is among these, which have no logits.
_WITH_IMAGES = "image_decoder"


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config").with_defaults(rms_norm_eps=1e-5)
    sizes = read_sizes(text, **_SIZES)
    layout = llama_layout(ARCHITECTURE, text, sizes)
    layout.base_prefix = "language_model.model."
    layout.other_prefixes = ("language_model.", "model.language_model.", "model.")
    layout.vocabulary("embed_tokens", (), sizes.vocab + _READ_ONLY_TOKENS, sizes.width, tied=False)
    layout.linear("output", "lm_head", sizes.width, sizes.vocab, bias=False)
    map_rope(layout, whole_head_rope(text, base=500000.0), sizes.head_dim, sizes.length)
    crossing = layer_numbers(text, "cross_attention_layers", list(range(3, sizes.layers, 5)), sizes.layers)
    if not crossing:
        text.refuse("cross_attention_layers", "without one, the model cannot see images")
    for index, block in enumerate(layout.blocks("layers", sizes.layers)):
        norm_layers(block, sizes)
        gated_mlp_layers(block, sizes)
        if index not in crossing:
            attention_layers(block, sizes, qkv_bias=False, output_bias=False, arrange=halves_to_pairs(sizes.head_dim))
            continue
        qkv_layers(block, sizes, bias=False, source="cross_attn")
        block.linear("attn_output", "cross_attn.o_proj", sizes.q_width, sizes.width, bias=False)
        for part in "qk":
            block.norm(f"attn_{part}_norm", f"cross_attn.{part}_norm", sizes.head_dim, bias=False)
        for ours, theirs in (("attn", "attn"), ("ffn", "mlp")):
            opening = Source(f"{block.source_prefix}cross_attn_{theirs}_gate", (1,))
            layout.tensors[f"{block.gguf_prefix}{ours}_opening.weight"] = opening
    layout.tensors["reached_embd.weight"] = constant([[0] * sizes.width, [1] * sizes.width])
    vision = map_tower(layout, config.section("vision_config"), sizes.width)
    token = config.with_aliases(image_token_id="image_token_index").token_id("image_token_index", 128256)
    placing = {"token": token, "decoder": _WITH_IMAGES, "before_bos": True}
    layout.media = lambda processor: {"image": placing | tower_settings(processor, vision)}
    return with_towers(layout, "mllama")


def _logits(g: Builder, shape: HParams, weights: Weights, images: Value | None) -> Value:
    activation = shape.text("nspeed.activation", "silu")
    angles = rope_angles(g, shape, weights)
    x = embed_tokens(g, weights)
    # Text before the first image goes through the cross-attention, but not through the MLP that follows it.
    reached = images and g.embed(g.emit("source_reached", []), weights["reached_embd"].weight)
    for block in weights.blocks(shape.block_count):
        if "attn_opening" not in block:
            qkv = project_qkv(g, rms_norm(g, x, block["attn_norm"], shape), block, shape)
            x = x + attend(g, rotate(g, qkv, angles, shape, interleaved=True), block, shape)
            x = x + gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
        elif images and reached:
            q = g.linear(rms_norm(g, x, block["attn_norm"], shape), *block["attn_q"])
            k, v = (g.linear(images, *block[name]) for name in ("attn_k", "attn_v"))
            qkv = rms_norm_heads(g, Qkv(q, k, v), block, shape)
            seen = g.cross_attention(*qkv, heads=shape.heads, kv_heads=shape.kv_heads, scale=shape.head_dim**-0.5)
            x = x + g.scale(g.linear(seen, *block["attn_output"]), gate(block, "attn_opening"))
            fed = gated_mlp(g, rms_norm(g, x, block["ffn_norm"], shape), block, activation)
            x = x + g.scale(fed, gate(block, "ffn_opening")) * reached
    return output_head(g, rms_norm(g, x, weights["output_norm"], shape), weights)


def build(g: Builder, shape: HParams, weights: Weights) -> Value:
    return _logits(g, shape, weights, None)


def build_variants(_decoder: Entry, shape: HParams, weights: Weights) -> dict[str, Entry]:
    g = Builder()
    logits = _logits(g, shape, weights, g.emit("source", [], width=shape.width))
    return {_WITH_IMAGES: g.decoder(logits, 1).entries[DECODER]}
