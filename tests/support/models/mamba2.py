"""Tiny random checkpoints of Nemotron-H and Granite 4."""

import torch

from support.conversion import edited_tensors
from support.models.checkpoints import SIZES, tiny_checkpoint

NEMOTRON = {key: value for key, value in SIZES["llama"].items() if key != "num_hidden_layers"} | {
    "hybrid_override_pattern": "M*-M",
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
}
GRANITE = SIZES["llama"] | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "num_local_experts": 4,
    "shared_intermediate_size": 32,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}


def _settle(folder):
    generator = torch.Generator().manual_seed(0)
    with edited_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if name.endswith("A_log"):  # Rates around 0.05, so that a state which went astray shows for many tokens.
                tensors[name] = tensor * 3 - 6
            elif name.endswith("e_score_correction_bias"):
                tensors[name] = torch.randn(tensor.shape, generator=generator) * 0.2
            elif name.endswith("down_proj.weight"):  # A squared ReLU gives large values, the more with routing's scale.
                tensors[name] = tensor / (16 if ".experts." in name else 4)
    return folder


def write_nemotron(folder, **config):
    return _settle(tiny_checkpoint(folder, "nemotron_h", **NEMOTRON | config))


def write_granite(folder, **config):
    return _settle(tiny_checkpoint(folder, "granitemoehybrid", **GRANITE | config))
