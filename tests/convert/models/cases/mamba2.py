"""Nemotron-H and Granite 4."""

import json
from functools import partial

from support.conversion import edit_config
from support.models.family_cases import Case
from support.models.mamba2 import write_granite, write_nemotron

MOE = {"hybrid_override_pattern": "ME*E", "routed_scaling_factor": 2.5}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 32, "tie_word_embeddings": True}
ATTENTION = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}


def nemotron(variant="", *, published=True, **config):
    def publish(folder):
        pattern = config.get("hybrid_override_pattern", "M*-M")
        unused = [] if "E" in pattern else ["num_experts_per_tok"]
        edit_config(folder, without=["layers_block_type", *unused], hybrid_override_pattern=pattern)
        edit_config(folder, num_hidden_layers=len(pattern), norm_eps=1e-5, time_step_limit=[0.0, float("inf")])

    return Case("nemotron_h", variant, write=partial(write_nemotron, **config), publish=publish if published else None)


def granite(variant="", *, published=True, **config):
    def publish(folder):
        kinds = json.loads((folder / "config.json").read_text())["layer_types"]
        edit_config(folder, layer_types=["attention" if kind == "full_attention" else "mamba" for kind in kinds])

    write = partial(write_granite, **config)
    return Case("granitemoehybrid", variant, write=write, publish=publish if published else None)


CASES = [
    nemotron(),
    nemotron("moe", **MOE),
    nemotron("latent", **MOE, moe_latent_size=32, n_group=4, topk_group=2, num_experts_per_tok=3),
    nemotron(
        "odd",
        published=False,
        hybrid_override_pattern="*EM-",
        mamba_num_heads=6,
        mamba_head_dim=19,
        n_groups=3,
        ssm_state_size=7,
        conv_kernel=2,
        use_bias=True,
        use_conv_bias=False,
        mlp_bias=True,
        moe_latent_size=24,
        norm_topk_prob=False,
        mlp_hidden_act="gelu",
        mamba_hidden_act="gelu",
        layer_norm_epsilon=0.01,
    ),
    granite(),
    granite("dense", **DENSE),
    granite("attention", **DENSE | ATTENTION),
    granite("attention-moe", **ATTENTION),
    granite("attention-nope", **DENSE | ATTENTION | {"position_embedding_type": "nope"}),
    granite(
        "odd",
        published=False,
        position_embedding_type="rope",
        num_local_experts=0,
        mamba_expand=3,
        mamba_n_heads=8,
        mamba_n_groups=4,
        mamba_d_state=5,
        mamba_d_conv=3,
        mamba_proj_bias=True,
        mamba_conv_bias=False,
        attention_bias=True,
        hidden_act="gelu",
    ),
]
