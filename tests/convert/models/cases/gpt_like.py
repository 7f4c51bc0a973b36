"""Families with layer norms and a plain MLP."""

import functools

import torch

from support.conversion import edit_config, edited_tensors, rename_tensors, replace_config
from support.models.checkpoints import SIZES, reference_model, tiny_checkpoint
from support.models.family_cases import Case
from support.models.oracles import CausalOracle

GPT = SIZES["gpt2"]
TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
OPT = TINY | {"ffn_dim": 96, "max_position_embeddings": 64}
MPT = {"d_model": 72, "n_layers": 2, "n_heads": 6, "max_seq_len": 64}
FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}
# transformers rounds the bias to bfloat16, which is exact for the slopes of four heads.
FALCON_RW = {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}
OLD_SIZES = {"hidden_size": 64, "n_layer": 2, "n_head": 4}


def without_prefix(folder):
    rename_tensors(folder, (r"^(model|transformer)\.", ""))


def with_masks(folder):
    with edited_tensors(folder) as tensors:
        for name in ("bias", "masked_bias", "causal_mask"):
            tensors[f"transformer.h.0.attn.{name}"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)


def old_bloom(folder):
    without_prefix(folder)
    replace_config(folder, model_type="bloom", n_embed=64, n_layer=2, num_attention_heads=4, seq_length=64)


def old_falcon(model_type, variant, config, **old_keys):
    write = functools.partial(tiny_checkpoint, model_type="falcon", **TINY, **config)
    publish = functools.partial(replace_config, model_type=model_type, **OLD_SIZES, **old_keys)
    return Case(model_type, variant, write=write, publish=publish)


def steeper_mpt(folder):
    """transformers has the arithmetic for `alibi_bias_max`, but does not hand it the config's value."""
    model = reference_model(folder)
    usual = model.transformer.build_mpt_alibi_tensor
    model.transformer.build_mpt_alibi_tensor = functools.partial(usual, alibi_bias_max=16)
    return CausalOracle(model, use_cache=False)


def starcoder_with_norms(folder):
    """An MPT with biases, learned positions and one shared key is a StarCoder. Its norms on Q and K are added here."""
    model, generator = reference_model(folder), torch.Generator().manual_seed(0)
    with edited_tensors(folder) as tensors:
        for index, block in enumerate(model.transformer.h):
            norms = {"q": torch.nn.LayerNorm(64), "k": torch.nn.LayerNorm(16)}
            for part, norm in norms.items():
                for role, values in norm.state_dict().items():
                    values += 0.3 * torch.randn(values.shape, generator=generator)
                    tensors[f"transformer.h.{index}.attn.{part}_ln.{role}"] = values

            def normalise(_module, _inputs, output, norms=norms):
                q, k, v = output.split([64, 16, 16], -1)
                return torch.cat([norms["q"](q), norms["k"](k), v], -1)

            block.attn.c_attn.register_forward_hook(normalise)
    return CausalOracle(model)


def starcoder_as_mpt(folder):
    layers = [("c_attn", "Wqkv"), ("attn.c_proj", "attn.out_proj"), ("mlp.c_fc", "ffn.up_proj")]
    rename_tensors(folder, *layers, ("mlp.c_proj", "ffn.down_proj"), (r"\.h\.", ".blocks."), (r"\.ln_", ".norm_"))
    attention = {"alibi": False, "attn_type": "multiquery_attention", "qk_ln": True}
    sizes = {"d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 512, "expansion_ratio": 1.5}
    replace_config(folder, model_type="mpt", no_bias=False, attn_config=attention, **sizes)


CASES = [
    Case("gpt2"),
    Case("gpt_neox"),
    Case("gpt_neox", "sequential", {"use_parallel_residual": False}),
    Case("gptj", "", GPT | {"rotary_dim": 6}, publish=with_masks),
    Case("codegen", "", GPT | {"n_head": 8, "rotary_dim": 4}, publish=with_masks),
    Case("gpt_bigcode", "", GPT | {"activation_function": "gelu"}),
    Case("gpt_bigcode", "multi-head", GPT | {"multi_query": False, "n_inner": 80}),
    Case("opt", "", OPT),
    Case("opt", "350m", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32}, publish=without_prefix),
    Case(
        "opt",
        "galactica",
        OPT | {"enable_bias": False, "layer_norm_elementwise_affine": False, "activation_function": "gelu"},
    ),
    Case("bloom", "6-heads", TINY | {"hidden_size": 72, "num_attention_heads": 6}),
    Case("bloom", "old-keys", TINY, publish=old_bloom),
    Case("bloom", "residual-from-norm", TINY | {"apply_residual_connection_post_layernorm": True}),
    Case("mpt", "", MPT),
    Case(
        "mpt",
        "storywriter",
        MPT | {"attn_config": {"clip_qkv": 2.0, "softmax_scale": 0.2, "alibi_bias_max": 16}},
        oracle=steeper_mpt,
    ),
    Case(
        "mpt",
        "sea-lion",
        write=functools.partial(
            tiny_checkpoint, model_type="gpt_bigcode", **GPT, n_inner=96, activation_function="gelu"
        ),
        oracle=starcoder_with_norms,
        publish=starcoder_as_mpt,
    ),
    Case("falcon", "7b", TINY),
    Case(
        "falcon", "40b", TINY | FALCON_40B, publish=functools.partial(edit_config, without=["num_ln_in_parallel_attn"])
    ),
    Case(
        "falcon",
        "11b",
        TINY | FALCON_40B | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 96, "tie_word_embeddings": False},
    ),
    Case("falcon", "alibi", TINY | FALCON_RW),
    old_falcon("RefinedWeb", "", FALCON_40B, n_head_kv=2, parallel_attn=True),
    old_falcon("RefinedWebModel", "7b", {}, multi_query=True, parallel_attn=True),
    old_falcon("RefinedWebModel", "alibi", FALCON_RW, **FALCON_RW),
]
