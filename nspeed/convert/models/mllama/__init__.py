"""Llama 3.2 Vision: a Llama with gated cross-attention blocks for images. A prompt without any skips those."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, rope
from nspeed.convert.layers.vit import with_towers
from nspeed.convert.models.mllama.vision import build_towers, gate, layer_numbers, map_tower, tower_settings
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import constant
from nspeed.ir import DECODER, Builder, Entry, Value

__all__ = ["build", "build_towers", "build_variants", "mapping"]

ARCHITECTURE = "mllama"
TOWERS = "mllama"
TEXT_ONLY_CAUSAL_CLASS = True

_SIZES = {"vocab": 128256, "length": 131072, "width": 4096, "inner": 14336, "layers": 40, "heads": 32, "kv_heads": 8}
_INPUT_ONLY_TOKENS = 8  # The image's token is among these, which have no logits.
_WITH_IMAGES = "image_decoder"


def mapping(config: Config) -> TensorMap:
    text = config.section("text_config").with_defaults(rms_norm_eps=1e-5)
    sizes = decoder.read_sizes(text, **_SIZES)
    tensor_map = decoder.llama_map(ARCHITECTURE, text, sizes)
    tensor_map.base_prefix = "language_model.model."
    tensor_map.other_prefixes = ("language_model.", "model.language_model.", "model.")
    tensor_map.vocabulary("embed_tokens", (), sizes.vocab + _INPUT_ONLY_TOKENS, sizes.width, tied=False)
    tensor_map.linear("output", "lm_head", sizes.width, sizes.vocab, bias=False)
    rope.map_rope(tensor_map, rope.whole_head_settings(text, base=500000.0), sizes.head_dim, sizes.length)
    cross_layers = layer_numbers(text, "cross_attention_layers", list(range(3, sizes.layers, 5)), sizes.layers)
    if not cross_layers:
        text.refuse("cross_attention_layers", "without one, the model cannot see images")
    for index, block in enumerate(tensor_map.blocks("layers", sizes.layers)):
        norms.map_block_norms(block, sizes)
        mlp.map_gated(block, sizes)
        if index not in cross_layers:
            attention.map_projections(block, sizes, qkv_bias=False, output_bias=False, interleave=True)
            continue
        attention.map_qkv(block, sizes, bias=False, source="cross_attn")
        attention.map_output(block, sizes, "cross_attn.o_proj", bias=False)
        for part in "qk":
            block.norm(f"attn_{part}_norm", f"cross_attn.{part}_norm", sizes.head_dim, bias=False)
        for ours, theirs in (("attn", "attn"), ("ffn", "mlp")):
            block[f"{ours}_opening.weight"] = block.source(f"cross_attn_{theirs}_gate", (1,))
    tensor_map["reached_embd.weight"] = constant([[0] * sizes.width, [1] * sizes.width])
    vision = map_tower(tensor_map, config.section("vision_config"), sizes.width)
    token = config.with_aliases(image_token_id="image_token_index").token_id("image_token_index", 128256)
    placing = {"token": token, "decoder": _WITH_IMAGES, "before_bos": True}
    tensor_map.media = lambda processor: {"image": placing | tower_settings(processor, vision)}
    return with_towers(tensor_map, TOWERS)


def build(g: Builder, hparams: HParams, weights: Weights, images: Value | None = None) -> Value:
    activation = hparams.text("nspeed.activation", "silu")
    angles = rope.rope_angles(g, hparams, weights)
    x = embeddings.embed_tokens(g, weights)
    # Text before the first image goes through the cross-attention, but not through the MLP that follows it.
    reached = images and g.embed(g.emit("source_reached", []), weights["reached_embd"].weight)
    for block in weights.blocks(hparams.block_count):
        if "attn_opening" not in block:
            qkv = attention.project_qkv(g, norms.rms_norm(g, x, block["attn_norm"], hparams), block, hparams)
            x = x + attention.attend(g, rope.apply(g, qkv, angles, hparams, interleaved=True), block, hparams)
            x = x + mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
        elif images and reached:
            q = g.linear(norms.rms_norm(g, x, block["attn_norm"], hparams), *block["attn_q"])
            k, v = (g.linear(images, *block[name]) for name in ("attn_k", "attn_v"))
            qkv = attention.qk_rms_norm(g, attention.Qkv(q, k, v), block, hparams)
            seen = g.cross_attention(*qkv, heads=hparams.heads, kv_heads=hparams.kv_heads, scale=hparams.head_dim**-0.5)
            x = x + g.scale(g.linear(seen, *block["attn_output"]), gate(block, "attn_opening"))
            mixed = mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
            x = x + g.scale(mixed, gate(block, "ffn_opening")) * reached
    return embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)


def build_variants(_decoder: Entry, hparams: HParams, weights: Weights) -> dict[str, Entry]:
    g = Builder()
    logits = build(g, hparams, weights, g.emit("source", [], width=hparams.width))
    return {_WITH_IMAGES: g.decoder(logits, 1).entries[DECODER]}
