"""Nemotron-H and Nemotron 3: each block is only one of Mamba-2, attention without positions, an MLP and experts."""

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mamba2, mlp, moe
from nspeed.convert.tensor_map import AnyOf, Layers, TensorMap
from nspeed.convert.tensors import halves_to_pairs
from nspeed.ir import Builder, Value

ARCHITECTURE = "nemotron_h"
OTHER_ARCHITECTURES = ("nemotron_h_moe",)
_SIZES = {"vocab": 131072, "length": 4096, "width": 4096, "inner": 21504, "heads": 32, "kv_heads": 8, "head_dim": 128}
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "moe": "E", "mlp": "-"}
_EXPERT_KEYS = (
    "count",
    "used_count",
    "shared_count",
    "group_count",
    "group_used_count",
    "weights_norm",
    "weights_scale",
)
_ALIASES = {
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def _pattern(config: Config) -> str:
    if isinstance(kinds := config.values.get("layers_block_type"), list) and kinds:
        return "".join(_LETTERS[kind] for kind in config.choices("layers_block_type", len(kinds), tuple(_LETTERS)))
    config.require("layers_block_type", None)
    pattern = config.text("hybrid_override_pattern", "ME*-")
    if not pattern or set(pattern) - set(_LETTERS.values()):
        config.refuse("hybrid_override_pattern", "it must be made of M, *, E and -")
    return pattern


def _map_experts(tensor_map: TensorMap, block: Layers, config: Config, width: int) -> None:
    """They have no gate, and may work in a narrower, latent space."""
    count, inner = config.count("n_routed_experts", 8), config.count("moe_intermediate_size", 7688)
    shared, latent = config.count("moe_shared_expert_intermediate_size", 7688), config.count("moe_latent_size", width)
    used, bias = config.count("num_experts_per_tok", 2), config.flag("mlp_bias", False)
    moe.map_router(block, moe.set_keys(tensor_map, config, count, used, width, inner), "mixer.gate")
    tensor_map.set_keys(
        {
            "expert_feed_forward_length": inner,
            "expert_shared_feed_forward_length": shared,
            "expert_weights_norm": config.flag("norm_topk_prob", True),
            "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
            "expert_group_count": config.count("n_group", 1),
            "expert_group_used_count": config.count("topk_group", 1),
        }
    )
    block[moe.ROUTER_BIAS] = block.source("mixer.gate.e_score_correction_bias", (count,))
    for role, shape in (("up", (inner, latent)), ("down", (latent, inner))):
        separate = block.stack((f"mixer.experts.{number}.{role}_proj" for number in range(count)), shape)
        fused = block.source(f"mixer.experts.{role}_proj", (count, *shape))
        block[f"ffn_{role}_exps.weight"] = AnyOf((separate, fused))
    block.linear("ffn_up_shexp", "mixer.shared_experts.up_proj", width, shared, bias=bias)
    block.linear("ffn_down_shexp", "mixer.shared_experts.down_proj", shared, width, bias=bias)
    if config.has("moe_latent_size"):
        tensor_map.set_keys({"moe_latent_size": latent})
        block.linear("ffn_latent_down", "mixer.fc1_latent_proj", width, latent, bias=bias)
        block.linear("ffn_latent_up", "mixer.fc2_latent_proj", latent, width, bias=bias)


def mapping(config: Config) -> TensorMap:
    config = config.with_aliases(**_ALIASES).with_old_names(attention_head_dim="head_dim")
    config.require("sliding_window", None)
    pattern = _pattern(config)
    sizes = decoder.read_sizes(config.without("num_hidden_layers"), **_SIZES, layers=len(pattern))
    tensor_map = TensorMap(OTHER_ARCHITECTURES[0] if "E" in pattern else ARCHITECTURE, base_prefix="backbone.")
    tensor_map.other_prefixes, tensor_map.left_out = ("model.",), ("mtp.",)
    decoder.set_sizes(tensor_map, sizes)
    eps, kinds = config.number("layer_norm_epsilon", 1e-5), np.array(list(pattern))
    tensor_map.set_keys(
        {
            "attention.layer_norm_epsilon": eps,
            "attention.layer_norm_rms_epsilon": eps,
            "nspeed.activation": config.activation("mlp_hidden_act", "relu2"),
            "nspeed.ssm.activation": config.activation("mamba_hidden_act", "silu"),
            # llama.cpp tells a block's kind by these.
            "attention.head_count_kv": np.where(kinds == "*", sizes.kv_heads, 0).astype(np.int32),
            "feed_forward_length": np.where(np.isin(kinds, ["E", "-"]), sizes.inner, 0).astype(np.int32),
        }
    )
    heads, groups = config.count("mamba_num_heads", 128), config.count("n_groups", 8)
    config.require_multiple("mamba_num_heads", heads, of=groups)
    mamba = mamba2.Mamba2Sizes(
        sizes.width,
        heads * config.count("mamba_head_dim", 64),
        heads,
        groups,
        state=config.count("ssm_state_size", 128),
        taps=config.count("conv_kernel", 4),
        bias=config.flag("use_bias", False),
        conv_bias=config.flag("use_conv_bias", True),
    )
    mamba2.set_keys(tensor_map, config, mamba)
    tensor_map.vocabulary("embeddings", ("lm_head",), sizes.vocab, sizes.width, tied=config.flag("tie_word_embeddings"))
    for block, kind in zip(tensor_map.blocks("layers", sizes.layers), pattern, strict=True):
        block.norm("attn_norm", "norm", sizes.width, bias=False)
        if kind == "M":
            mamba2.map_layer(block, "mixer", mamba)
        elif kind == "*":
            # Without RoPE the order of the rows does not matter, and this is that of llama.cpp's converter.
            attention.map_qkv(block, sizes, bias=False, source="mixer", arrange=halves_to_pairs(sizes.head_dim))
            attention.map_output(block, sizes, "mixer.o_proj", bias=False)
        elif kind == "E":
            _map_experts(tensor_map, block, config, sizes.width)
        else:
            mlp.map_plain(block, sizes, "mixer.up_proj", "mixer.down_proj", bias=config.flag("mlp_bias", False))
    tensor_map.norm("output_norm", "norm_f", sizes.width, bias=False)
    return tensor_map


def _experts(g: Builder, x: Value, block: Weights, hparams: HParams, activation: str) -> Value:
    names = {role: block[f"ffn_{role}_exps"].weight for role in ("up", "down")}
    names |= {"router": block["ffn_gate_inp"].weight, "bias": block.prefix + moe.ROUTER_BIAS}
    groups, kept = (int(hparams.number(f"expert_group_{key}", 0)) for key in ("count", "used_count"))
    is_latent = "ffn_latent_down" in block
    mixed = g.experts(
        g.linear(x, *block["ffn_latent_down"]) if is_latent else x,
        names,
        activation=activation,
        used=hparams.count("expert_used_count"),
        scoring="sigmoid",
        normalize=hparams.flag("expert_weights_norm", False),
        groups=(groups, kept, 2) if groups > 1 else None,
        router_input=x if is_latent else None,
    )
    mixed = g.scale(mixed, hparams.number("expert_weights_scale", 0) or 1.0)
    shared = g.linear(g.activation(g.linear(x, *block["ffn_up_shexp"]), activation), *block["ffn_down_shexp"])
    return (g.linear(mixed, *block["ffn_latent_up"]) if is_latent else mixed) + shared


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    # llama.cpp's converter also writes keys of parts that the model does not have.
    hparams.skip("attention.head_count_kv", "rope.freq_base", "rope.dimension_count", "moe_latent_size")
    hparams.skip(*(f"expert_{key}" for key in _EXPERT_KEYS))
    own_eps = "attention.layer_norm_epsilon"  # llama.cpp's converter takes the other from a setting that has no effect.
    eps = hparams.number(own_eps if hparams.has(own_eps) else "attention.layer_norm_rms_epsilon")
    activation = hparams.text("nspeed.activation", "relu2")
    x = embeddings.embed_tokens(g, weights)
    for block in weights.blocks(hparams.block_count):
        if "nextn.eh_proj" in block:  # An MTP layer, on which no logit depends.
            hparams.skip("nextn_predict_layers")
            weights.folded.update(name for name in weights.tensors if name.startswith(block.prefix))
            continue
        normed = g.rms_norm(x, block["attn_norm"].weight, eps=eps)
        if "ssm_in" in block:
            x = x + mamba2.mix(g, normed, block, hparams, hparams.text("nspeed.ssm.activation", "silu"), eps)
        elif "attn_output" in block:
            x = x + attention.attend(g, attention.project_qkv(g, normed, block, hparams), block, hparams)
        elif "ffn_gate_inp" in block:
            x = x + _experts(g, normed, block, hparams, activation)
        else:
            x = x + mlp.plain(g, normed, block, activation)
    return embeddings.lm_head(g, g.rms_norm(x, weights["output_norm"].weight, eps=eps), weights)
