"""Phi-4-multimodal: Phi-4-mini with SigLIP and a conformer before it, and an adapter for images and one for sound."""

from typing import Any

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.vit import SIGLIP, Vit, masked_attention, reshaped, vision_mlp, with_towers
from nspeed.convert.lora.builtin_lora import adapted, has_adapter, map_inner_adapters
from nspeed.convert.models import phi3
from nspeed.convert.models.phi4_multimodal.audio import build_conformer, conformer_settings, map_conformer
from nspeed.convert.processors import HALF_COLORS, image_processor, patch_settings
from nspeed.convert.tensor_map import Join, Layers, Source, TensorMap
from nspeed.ir import Builder, Entry
from nspeed.media.pixels import PROJECTOR, TOWER
from nspeed.media.processors import crops, filterbank

TOWERS = "phi4_multimodal"
ALIASES = ("phi4mm",)  # Microsoft's own checkpoint, which has the adapters among its tensors.

_TEXT = {"vocab_size": 200064, "max_position_embeddings": 131072, "num_key_value_heads": 8}
_VISION = {**SIGLIP, "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_VISION |= {"num_attention_heads": 16, "image_size": 448, "patch_size": 14}
_ADAPTERS = {"image": "vision", "audio": "speech"}  # With both media, the first counts.
_IMAGE, _AUDIO = "embed_tokens_extend.image_embed.", "embed_tokens_extend.audio_embed."
# The layers of each entry's projector, in transformers and in Microsoft's checkpoint.
_PROJECTORS = {
    PROJECTOR: (_IMAGE + "img_projection_{}", _IMAGE + "img_projection.{}"),
    filterbank.PROJECTOR: (_AUDIO + "{}_proj_for_speech", _AUDIO + "audio_projection.speech.{}"),
    filterbank.BESIDE_IMAGES: (_AUDIO + "{}_proj_for_vision_speech", _AUDIO + "audio_projection.vision.{}"),
}
_IMAGE_RULES = {"hd_transform_order": "sub_glb", "image_token_compression_cls": "avg_pool_2d", "use_hd_transform": True}
_BILINEAR = 2


def _original_sections(config: Config) -> tuple[Config, Config]:
    """The towers' configs in transformers' terms. Microsoft's code has the vision tower's sizes built in."""
    image, sound = (config.section("embd_layer").section(f"{medium}_embd_layer") for medium in ("image", "audio"))
    for key, value in _IMAGE_RULES.items():
        image.require(key, value)
    for key, value in {"downsample_rate": 1, "use_qformer": False, "use_conv_downsample": False}.items():
        sound.require(key, value)
    vision = config.section("vision_config").with_defaults(
        crop_size=image.count("crop_size", 448), feature_layer=config.section("img_processor").values.get("layer_idx")
    )
    audio = config.section("audio_processor").section("config")
    convolutions, bias = audio.section("nemo_conv_settings"), audio.section("relative_attention_bias_args")
    bias.require("type", "t5")
    bias.require("t5_bias_symmetric", False)
    convolutions.require("is_causal", False)
    audio = audio.with_aliases(
        attention_dim="hidden_size", attention_heads="num_attention_heads", linear_units="intermediate_size"
    )
    return vision, audio.with_defaults(
        nemo_conv_channels=convolutions.count("conv_channels", 256),
        bias_max_distance=bias.count("t5_bias_max_distance", 1000),
        audio_token_id=config.section("audio_config").values.get("audio_token_id"),
    )


def _map_vision(tensor_map: TensorMap, config: Config, *, original_names: bool) -> Config:
    vit = Vit(config.with_defaults(**_VISION), tensor_map, (f"{_IMAGE}img_processor.",))
    config.require("crop_size", vit.config.count("image_size"))
    layer = config.values["feature_layer"] if config.has("feature_layer") else -2
    if type(layer) is not int or not -vit.depth <= layer <= vit.depth:
        config.refuse("feature_layer", f"the tower has {vit.depth} layers")
    vit.map_clip(layer % (vit.depth + 1), has_class=False, final_norm=False)
    names = ("sub_GN", "glb_GN") if original_names else ("sub_img_feature_extensor", "global_img_feature_extensor")
    shapes, row = ((1, 1, 1, vit.width), (1, 1, vit.width)), reshaped(1, vit.width)
    parts = (Source(_IMAGE + name, shape, row) for name, shape in zip(names, shapes, strict=True))
    tensor_map["v.separator_embd.weight"] = Join(tuple(parts))
    return vit.config


def mapping(config: Config) -> TensorMap:
    config, is_original = config.with_defaults(**_TEXT), config.text("model_type") in ALIASES
    tensor_map = with_towers(phi3.mapping(config), TOWERS)
    if is_original:
        vision, audio = _original_sections(config)
        inner = {medium: (name, config.section(f"{name}_lora")) for medium, name in _ADAPTERS.items()}
        sizes = {
            medium: (name, lora.count("r"), lora.positive("lora_alpha"))
            for medium, (name, lora) in inner.items()
            if lora.values
        }
        map_inner_adapters(tensor_map, sizes)
    else:
        vision, audio = config.section("vision_config"), config.section("audio_config")
        tensor_map.adapter_folders = {medium: f"{name}-lora" for medium, name in _ADAPTERS.items()}
    vision = _map_vision(tensor_map, vision, original_names=is_original)
    audio = map_conformer(tensor_map, audio, original_names=is_original)
    hparams = HParams(tensor_map.metadata)
    for entry, sources in _PROJECTORS.items():
        up, down = map(sources[is_original].format, ("0", "2") if is_original else ("up", "down"))
        layers, inputs = Layers(tensor_map.tensors, f"{entry}."), (vision if entry == PROJECTOR else audio)
        layers.linear("up", up, inputs.count("hidden_size"), hparams.width, bias=True)
        layers.linear("down", down, hparams.width, hparams.width, bias=True)
    context = hparams.count("context_length")
    tensor_map.media = lambda processor: _settings(tensor_map, processor, vision, audio, context)
    return tensor_map


def _settings(tensor_map: TensorMap, processor: Config, vision: Config, audio: Config, context: int) -> dict[str, Any]:
    images, edge = image_processor(processor).with_defaults(**HALF_COLORS), vision.count("image_size")
    for side in ("height", "width"):
        images.section("size").require(side, edge)
    # The processor's own filter is that of the small copy, and is always bicubic.
    images.require("resample", 3)
    image = patch_settings(images, vision) | {"resample": _BILINEAR, "crops": images.count("dynamic_hd", 36)}
    extractor = processor.with_old_names(audio_processor="feature_extractor").section("feature_extractor")
    media = {
        "image": {"kind": "crops", "token": vision.token_id("image_token_id", 200010), **image},
        "audio": {"token": audio.token_id("audio_token_id", 200011), **conformer_settings(extractor, audio, context)},
    }
    for medium, settings in media.items():
        settings["numbered"] = f"<|{medium}_{{n}}|>"
        if has_adapter(tensor_map, medium):
            settings["decoder"] = f"{medium}_decoder"
    return media


def build_towers(g: Builder, hparams: HParams, weights: Weights) -> None:
    g.tower(crops.POSITIONS, g.embed(g.tokens, weights["v.position_embd"].weight))
    g.tower(crops.SEPARATORS, g.embed(g.tokens, weights["v.separator_embd"].weight))
    width, inputs = weights.tensors[weights["v.patch_embd"].weight].shape
    patches, positions, *masks = g.split(g.features(inputs + width + 2), [inputs, width, 1, 1])
    x = g.linear(patches, *weights["v.patch_embd"]) + positions
    for block in weights.blocks_with("attn_q", "v.blk"):
        x = x + masked_attention(g, x, masks, block, hparams)
        x = x + vision_mlp(g, x, block, hparams)
    g.tower(TOWER, x)
    build_conformer(g, hparams, weights)
    for entry in _PROJECTORS:
        up = weights[f"{entry}.up"]
        x = g.linear(g.features(weights.tensors[up.weight].shape[1]), *up)
        g.tower(entry, g.linear(g.activation(x, "gelu"), *weights[f"{entry}.down"]))


def build_variants(decoder: Entry, _hparams: HParams, weights: Weights) -> dict[str, Entry]:
    media = [medium for medium in _ADAPTERS if has_adapter(weights, medium)]
    return {f"{medium}_decoder": adapted(decoder, weights, medium) for medium in media}
