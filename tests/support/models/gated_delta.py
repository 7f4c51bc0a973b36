"""Tiny random checkpoints of Qwen3-Next and Qwen3.5."""

import torch
import transformers

from support.conversion import edited_tensors
from support.models.checkpoints import SIZES, VOCAB_SIZE, randomize, save_tokenizer, tiny_checkpoint
from support.models.oracles import CausalOracle

HYBRID = SIZES["llama"] | {
    "head_dim": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}


def settled(folder):
    with edited_tensors(folder) as tensors:
        for name in tensors:
            if name.endswith("A_log"):  # Rates around 0.05, so that a state which went astray shows for many tokens.
                tensors[name] = tensors[name] * 3 - 6
            elif name.endswith("out_proj.weight"):  # The norm of a random head's small output magnifies any rounding.
                tensors[name] = tensors[name] / 2
            elif name.endswith("norm.weight") and "linear_attn" not in name:  # These are centred on zero.
                tensors[name] = tensors[name] - 1
    return folder


def write_text(folder, model_type="qwen3_5_text", **config):
    return settled(tiny_checkpoint(folder, model_type, **HYBRID | config))


def write_multimodal(folder, model_type, *, tied, **text):
    """As published: with a vision tower, and with an MTP layer that transformers does not load."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    tokens = {"vocab_size": VOCAB_SIZE, "eos_token_id": 0, "bos_token_id": 0, "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=HYBRID | tokens | {"mtp_num_hidden_layers": 1} | text,
        vision_config=vision | {"out_hidden_size": 64, "num_position_embeddings": 4},
        tie_word_embeddings=tied,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model.model.language_model, 0)
    if not tied:
        torch.nn.init.normal_(model.lm_head.weight, std=0.2, generator=torch.Generator().manual_seed(1))
    model.save_pretrained(folder)
    return with_mtp(settled(save_tokenizer(folder)))


def write_next(folder, **config):
    return with_mtp(write_text(folder, "qwen3_next", **EXPERTS | config))


def with_mtp(folder):
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors["mtp.layers.0." + name.partition(".layers.1.")[2]] = tensors[name] * 2
        norm = next(tensor for name, tensor in tensors.items() if name.endswith("model.norm.weight"))
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{name}.weight"] = norm * 2
        tensors["mtp.fc.weight"] = norm[:, None] * norm[[0] * 2 * len(norm)]
    return folder


def multimodal_oracle(folder):
    return CausalOracle(transformers.AutoModelForImageTextToText.from_pretrained(folder))
