"""Tiny random Jamba checkpoints."""

from support.conversion import edited_tensors
from support.models.checkpoints import SIZES, tiny_checkpoint

JAMBA = SIZES["llama"] | {
    "num_hidden_layers": 3,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_experts": 4,
    "mamba_d_state": 8,
}


def write_jamba(folder, **config):
    with edited_tensors(tiny_checkpoint(folder, "jamba", **JAMBA | config)) as tensors:
        for name in (name for name in tensors if name.endswith("A_log")):
            # Rates from about 0.01 to 1, so that a state which went astray still shows many tokens later.
            tensors[name] = tensors[name] * 6 - 2.5
    return folder
