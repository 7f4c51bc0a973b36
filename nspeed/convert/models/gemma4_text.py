"""Gemma 4: wider heads in the blocks without a window, blocks that share keys and values, and per-layer embeddings."""

import math
from dataclasses import replace

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, moe, norms, rope, sliding_window
from nspeed.convert.models import gemma, gemma2
from nspeed.convert.tensor_map import Layers, Source, TensorMap
from nspeed.errors import ModelFileError
from nspeed.ir import Builder, Value

ARCHITECTURE = "gemma4"
ALIASES = ("gemma4_unified_text",)
READS_PER_LAYER_CONFIG = True

_FULL, _SLIDING = "full_attention", "sliding_attention"
_PERIOD = 6
_ROPES = {
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    _SLIDING: {"rope_theta": 1e4},
}
_ROUTER_NORM, _EXPERT_SCALES = "ffn_gate_inp.scale", "ffn_down_exps.scale"


def mapping(config: Config) -> TensorMap:
    if config.text("model_type") in ALIASES:
        config = config.without("hidden_size_per_layer_input", "enable_moe_block")
        config = config.with_defaults(
            max_position_embeddings=262144, sliding_window=1024, hidden_size_per_layer_input=0
        )
    if config.values.get("use_bidirectional_attention") == "vision":  # Text stays causal.
        config = config.without("use_bidirectional_attention")
    sizes = decoder.read_sizes(config, vocab=262144, length=131072, **gemma2.SIZES | {"layers": 30})
    tensor_map = gemma.gemma_map(ARCHITECTURE, config.without("hidden_act"), sizes)
    blocks = list(tensor_map.blocks("layers", sizes.layers))
    kinds = _layer_types(config, sizes.layers)
    by_kind = _sizes_by_layer_type(config, sizes, kinds)
    full, local = by_kind[_FULL], by_kind.get(_SLIDING, sizes)
    shared = config.count("num_kv_shared_layers") if config.number("num_kv_shared_layers", 0) else 0
    own = max(sizes.layers - shared, 0)
    if set(kinds[:own]) != set(kinds):
        config.refuse("num_kv_shared_layers", "each type of layer needs an earlier one with keys and values of its own")
    per_layer = (
        config.count("hidden_size_per_layer_input", 256) if config.number("hidden_size_per_layer_input", 1) else 0
    )
    widening = 2 if config.flag("use_double_wide_mlp") else 1
    inners = [sizes.inner] * own + [widening * sizes.inner] * shared
    tensor_map.set_keys(
        {
            "feed_forward_length": np.array(inners, np.uint32),
            "embedding_length_per_layer_input": per_layer,
            "attention.head_count_kv": np.array([by_kind[kind].kv_heads for kind in kinds], np.uint32),
            "attention.key_length": full.head_dim,
            "attention.value_length": full.head_dim,
            "attention.key_length_swa": local.head_dim,
            "attention.value_length_swa": local.head_dim,
            "attention.shared_kv_layers": shared,
            "attention.sliding_window": config.count("sliding_window", 512),
            "attention.sliding_window_pattern": np.array([kind == _SLIDING for kind in kinds]),
            "rope.dimension_count_swa": local.head_dim,
            "final_logit_softcapping": float(config.number("final_logit_softcapping", 0)),
            "nspeed.activation": config.activation("hidden_activation", "gelu_pytorch_tanh"),
        }
    )
    _map_ropes(tensor_map, config, full)
    for index, (block, kind) in enumerate(zip(blocks, kinds, strict=True)):
        gemma2.map_block(block, config, replace(by_kind[kind], inner=inners[index]))
        attention.map_qk_norms(block, by_kind[kind])
        block["layer_output_scale.weight"] = block.source("layer_scalar", (1,))
        if index >= own:
            # The published checkpoints hold these all the same.
            tensor_map.buffers += _undeclare(block, "attn_k", "attn_v", "attn_k_norm")
        elif kind == _FULL and config.flag("attention_k_eq_v"):
            _undeclare(block, "attn_v")
    if config.flag("enable_moe_block"):
        _map_experts(tensor_map, blocks, config, sizes.width)
    if per_layer:
        _map_per_layer_embeddings(tensor_map, blocks, config, sizes, per_layer)
    return tensor_map


def _layer_types(config: Config, count: int) -> list[str]:
    kinds = [_SLIDING if sliding_window.slides(index, _PERIOD) else _FULL for index in range(count)]
    if config.has("layer_types"):
        kinds = config.choices("layer_types", count, (_SLIDING, _FULL))
    return [*kinds[:-1], _FULL]  # transformers overrules the last one too.


def _sizes_by_layer_type(config: Config, sizes: decoder.Sizes, kinds: list[str]) -> dict[str, decoder.Sizes]:
    """The publisher names the sizes of the layers without a window, and transformers saves them layer by layer."""

    def with_heads(settings: Config, head_dim: int) -> decoder.Sizes:
        kv_heads = settings.count("num_key_value_heads", sizes.kv_heads)
        config.require_multiple("num_attention_heads", sizes.heads, of=kv_heads)
        return replace(sizes, head_dim=settings.count("head_dim", head_dim), kv_heads=kv_heads)

    if "per_layer_config" not in config.values:
        names = {"global_head_dim": "head_dim"}
        if config.flag("attention_k_eq_v"):
            names["num_global_key_value_heads"] = "num_key_value_heads"
        return {_SLIDING: sizes, _FULL: with_heads(config.only(*names).with_aliases(**names), 512)}
    listed = config.section("per_layer_config")
    layers = {key.lstrip("0") or "0": listed.section(key) for key in listed.values}
    found: dict[str, decoder.Sizes] = {}
    for index, kind in enumerate(kinds):
        settings = layers.pop(str(index), listed.only())
        for key in settings.without("head_dim", "num_key_value_heads").values:
            settings.refuse(key, "only head_dim and num_key_value_heads may differ by layer")
        if found.setdefault(kind, own := with_heads(settings, sizes.head_dim)) != own:
            config.refuse("per_layer_config", f"all layers with {kind} must have the same heads")
    if layers:
        config.refuse("per_layer_config", f"the model's layers are numbered 0 to {len(kinds) - 1}")
    return found


def _map_ropes(tensor_map: TensorMap, config: Config, full: decoder.Sizes) -> None:
    config = config.only("rope_parameters")
    if not config.has("rope_parameters"):
        config = config.only().with_defaults(rope_parameters=_ROPES)
    if not config.section("rope_parameters").has(_FULL):
        config.refuse("rope_parameters", f"it must have a section for {_FULL}")
    rope.map_sliding_rope(tensor_map, rope.whole_head_settings(config, layer_type=_SLIDING))
    settings = rope.read_settings(config, base=1e6, layer_type=_FULL)
    if settings.one_of("rope_type", ("default", "proportional")) == "default":
        settings = settings.only("rope_theta")  # llama.cpp needs p-RoPE's tensor even if all of a head turns.
    rope.map_proportional_rope(tensor_map, settings, full.head_dim, full.length)


def _undeclare(block: Layers, *layers: str) -> tuple[str, ...]:
    """Take layers out of a block again, and return the names that their tensors would have in the checkpoint."""
    names = (f"{block.gguf_prefix}{layer}.{part}" for layer in layers for part in ("weight", "bias"))
    return tuple(source.name for name in names if isinstance(source := block.tensors.pop(name, None), Source))


def _map_experts(tensor_map: TensorMap, blocks: list[Layers], config: Config, width: int) -> None:
    config = config.with_aliases(top_k_experts="num_experts_per_tok")
    config = config.with_old_names(expert_intermediate_size="moe_intermediate_size")
    count, used, inner = (
        config.count("num_experts"),
        config.count("top_k_experts"),
        config.count("moe_intermediate_size"),
    )
    experts = moe.set_keys(tensor_map, config, count, used, width, inner)
    tensor_map.set_keys({"expert_feed_forward_length": inner})
    separate = [f"experts.{{}}.{role}_proj" for role in ("gate", "up", "down")]
    for block in blocks:
        moe.map_router(block, experts, "router.proj")
        block[_ROUTER_NORM] = block.source("router.scale", (width,))
        block[_EXPERT_SCALES] = block.source("router.per_expert_scale", (count,))
        moe.map_experts(block, experts, separate=separate, fused=[("experts.gate_up_proj", "experts.down_proj")])
        block.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2", width, bias=False)
        for part in "12":
            block.norm(f"post_ffw_norm_{part}", f"post_feedforward_layernorm_{part}", width, bias=False)


def _map_per_layer_embeddings(
    tensor_map: TensorMap, blocks: list[Layers], config: Config, sizes: decoder.Sizes, each: int
) -> None:
    rows, columns = config.count("vocab_size_per_layer_input", 262144), sizes.layers * each
    tensor_map.layer("per_layer_token_embd", "embed_tokens_per_layer", (rows, columns))
    tensor_map.linear("per_layer_model_proj", "per_layer_model_projection", sizes.width, columns, bias=False)
    tensor_map.norm("per_layer_proj_norm", "per_layer_projection_norm", each, bias=False)
    for block in blocks:
        block.linear("inp_gate", "per_layer_input_gate", sizes.width, each, bias=False)
        block.linear("proj", "per_layer_projection", each, sizes.width, bias=False)
        block.norm("post_norm", "post_per_layer_input_norm", sizes.width, bias=False)


def _per_layer_embeddings(g: Builder, x: Value, hparams: HParams, weights: Weights) -> list[Value]:
    """For each block, a blend of its part of the token's row in a second table and of the projected embedding."""
    if not hparams.number("embedding_length_per_layer_input", 0):
        return []
    each, eps = hparams.count("embedding_length_per_layer_input"), hparams.number("attention.layer_norm_rms_epsilon")
    looked_up = g.embed(g.tokens, weights["per_layer_token_embd"].weight, factor=math.sqrt(each), ids_only=True)
    projected = g.scale(g.linear(x, *weights["per_layer_model_proj"]), hparams.width**-0.5)
    projected = g.rms_norm(projected, weights["per_layer_proj_norm"].weight, eps=eps, head_dim=each)
    return g.split(g.scale(projected + looked_up, math.sqrt(0.5)), [each] * hparams.block_count)


def _heads(g: Builder, hparams: HParams, weights: Weights) -> dict[bool, tuple[int, Value]]:
    """The size of a head and RoPE's angles, by whether a block has a window."""
    hparams.skip("attention.head_count_kv", "attention.value_length_swa")
    head_dim = hparams.count("attention.key_length_swa")
    if (dims := hparams.count("rope.dimension_count_swa", head_dim)) > head_dim:
        raise ModelFileError(f"The model's rope.dimension_count_swa is {dims}, and its heads are {head_dim} wide.")
    frequencies = 1 / rope.base_powers(hparams.positive("rope.freq_base_swa", rope.DEFAULT_BASE), dims)
    return {
        True: (head_dim, g.rope_angles(frequencies.tolist())),
        False: (hparams.head_dim, rope.rope_angles(g, hparams, weights)),
    }


def _feed_forward(g: Builder, x: Value, block: Weights, hparams: HParams, activation: str) -> Value:
    """The MLP, and any experts beside it. The experts and their router each have a norm of their own."""
    dense = mlp.gated(g, norms.rms_norm(g, x, block["ffn_norm"], hparams), block, activation)
    if "ffn_gate_inp" not in block:
        return dense
    dense = norms.rms_norm(g, dense, block["post_ffw_norm_1"], hparams)
    for_router = g.rms_norm(x, block.prefix + _ROUTER_NORM, eps=hparams.number("attention.layer_norm_rms_epsilon"))
    for_router = g.scale(for_router, hparams.width**-0.5)
    # In llama.cpp's NVFP4 files, the experts' scales are part of their matrices.
    scales = {"scales": name} if (name := block.prefix + _EXPERT_SCALES) in block.tensors else {}
    routed = g.experts(
        norms.rms_norm(g, x, block["pre_ffw_norm_2"], hparams),
        moe.expert_weights(block) | scales,
        router_input=for_router,
        activation=activation,
        used=hparams.count("expert_used_count"),
        normalize=True,
    )
    return dense + norms.rms_norm(g, routed, block["post_ffw_norm_2"], hparams)


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    activation, eps = hparams.text("nspeed.activation", "gelu_tanh"), hparams.number("attention.layer_norm_rms_epsilon")
    own = hparams.block_count - hparams.number("attention.shared_kv_layers", 0)
    heads = _heads(g, hparams, weights)
    x = gemma.embed_scaled(g, hparams, weights)
    per_layer = _per_layer_embeddings(g, x, hparams, weights)
    latest: dict[bool, tuple[Value, Value, int]] = {}  # K, V and the number of their heads, for each type of block.
    for index, (block, sliding) in enumerate(sliding_window.sliding_blocks(hparams, weights, period=_PERIOD)):
        head_dim, angles = heads[sliding]
        normed = norms.rms_norm(g, x, block["attn_norm"], hparams)
        q = g.rms_norm(g.linear(normed, *block["attn_q"]), block["attn_q_norm"].weight, eps=eps, head_dim=head_dim)
        q = g.rope(q, angles, head_dim=head_dim, interleaved=False)
        if index < own or sliding not in latest:
            k = g.linear(normed, *block["attn_k"])
            v = g.linear(normed, *block["attn_v"]) if "attn_v" in block else k
            k = g.rms_norm(k, block["attn_k_norm"].weight, eps=eps, head_dim=head_dim)
            k = g.rope(k, angles, head_dim=head_dim, interleaved=False)
            latest[sliding] = k, g.rms_norm(v, None, eps=eps, head_dim=head_dim), block.outputs("attn_k") // head_dim
        else:
            for unused in ("attn_k", "attn_v", "attn_k_norm"):
                block.skip(unused)
        k, v, kv_heads = latest[sliding]
        window = sliding_window.window_size(hparams) if sliding else None
        # Only the blocks with a window let an image's tokens see each other both ways.
        mask = {"window": window, "spans": sliding or None}
        attended = g.attention(q, k, v, heads=hparams.heads, kv_heads=kv_heads, scale=1.0, **mask)
        x = x + norms.rms_norm(g, g.linear(attended, *block["attn_output"]), block["post_attention_norm"], hparams)
        x = x + norms.rms_norm(g, _feed_forward(g, x, block, hparams, activation), block["post_ffw_norm"], hparams)
        if per_layer:
            gated = g.activation(g.linear(x, *block["inp_gate"]), activation) * per_layer[index]
            x = x + norms.rms_norm(g, g.linear(gated, *block["proj"]), block["post_norm"], hparams)
        if "layer_output_scale" in block:
            x = g.scale(x, float(block.fold("layer_output_scale", 1)[0]))
    logits = embeddings.lm_head(g, norms.rms_norm(g, x, weights["output_norm"], hparams), weights)
    return g.softcap(logits, cap) if (cap := hparams.number("final_logit_softcapping", 30.0)) else logits
