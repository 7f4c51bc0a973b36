"""Families whose code is not in transformers. Each is an equivalent transformers model under its publisher's names."""

import json
import re
from functools import partial

import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from support.conversion import edited_tensors
from support.models.checkpoints import SIZES, VOCAB_SIZE, reference_model, tiny_checkpoint
from support.models.family_cases import Case
from support.models.oracles import CausalOracle, ForwardOracle

WIDTH, INNER, HEADS, BLOCKS = 64, 96, 4, 2
COMMON = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "eos_token_id": 0, "auto_map": {"AutoConfig": "a.B"}}
CHATGLM = {
    "model_type": "chatglm",
    "padded_vocab_size": VOCAB_SIZE,
    "ffn_hidden_size": INNER,
    "num_layers": BLOCKS,
    "kv_channels": 16,
    "seq_length": 512,
    "layernorm_epsilon": 0.01,
    "add_qkv_bias": True,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
}
CHATGLM_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn.qkv": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
LLAMA_SIZES = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": BLOCKS}
BAICHUAN = {"model_type": "baichuan", "intermediate_size": INNER, "rms_norm_eps": 0.01, **LLAMA_SIZES}
QWEN = {
    "model_type": "qwen",
    "intermediate_size": 2 * INNER,
    "kv_channels": 16,
    "seq_length": 128,
    "layer_norm_epsilon": 0.01,
    **LLAMA_SIZES,
}
QWEN_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "self_attn.qkv": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "up_proj": "w1",
    "gate_proj": "w2",
    "down_proj": "c_proj",
}


def publish(folder, config, names, *, by_head=False, change=lambda tensors: None):
    """Join Q, K and V, whole or head by head, and rename every tensor."""
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            if by_head:
                parts = torch.stack([part.unflatten(0, (HEADS, -1)) for part in parts], 1).flatten(0, 1).unbind()
            tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
        for name in list(tensors):
            tensors[re.sub("|".join(map(re.escape, names)), lambda found: names[found[0]], name)] = tensors.pop(name)
        change(tensors)
    (folder / "config.json").write_text(json.dumps(COMMON | config))


def writer(model_type, **config):
    return partial(tiny_checkpoint, model_type=model_type, **SIZES["llama"] | {"rms_norm_eps": 0.01} | config)


def chatglm(variant, published, *, kv_heads=2, bias=True, **rope):
    def add_buffer(tensors):
        tensors["transformer.rotary_pos_emb.inv_freq"] = torch.ones(4)

    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5} | rope
    write = writer(
        "glm", head_dim=16, pad_token_id=None, num_key_value_heads=kv_heads, attention_bias=bias, rope_parameters=rope
    )
    respell = partial(
        publish, config=CHATGLM | published, names=CHATGLM_NAMES, by_head=kv_heads == HEADS, change=add_buffer
    )
    return Case("chatglm", variant, write=write, publish=respell)


def qwen(variant, published, base=10000.0):
    write = writer("qwen2", num_key_value_heads=HEADS, rope_parameters={"rope_type": "default", "rope_theta": base})
    return Case("qwen", variant, write=write, publish=partial(publish, config=QWEN | published, names=QWEN_NAMES))


def baichuan_oracle(folder, *, alibi, norm_head):
    llama = reference_model(folder)
    if norm_head:
        llama.lm_head.weight.data = torch.nn.functional.normalize(llama.lm_head.weight.data)
    if not alibi:
        return CausalOracle(llama)

    @torch.no_grad()
    def forward(ids, _):
        """At position 0 rope does nothing, and BLOOM's biases go in with the mask."""
        biases = build_alibi_tensor(torch.ones(1, len(ids)), llama.config.num_attention_heads, torch.float32)
        mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1) + biases
        positions = torch.zeros(1, len(ids), dtype=torch.long)
        return llama(torch.tensor([ids]), attention_mask=mask[None], position_ids=positions, use_cache=False).logits[0]

    return ForwardOracle(forward, VOCAB_SIZE)


def baichuan(variant, published, **sizes):
    """The 13B models have 40 heads, and ALiBi has a rule of its own for a count that is no power of two."""
    alibi, norm_head = "max_position_embeddings" not in published, "z_loss_weight" in published
    return Case(
        "baichuan",
        variant,
        write=writer("llama", **sizes, num_key_value_heads=sizes.get("num_attention_heads", HEADS)),
        oracle=partial(baichuan_oracle, alibi=alibi, norm_head=norm_head),
        publish=partial(publish, config=BAICHUAN | published | sizes, names={"self_attn.qkv": "self_attn.W_pack"}),
    )


CASES = [
    chatglm("", {}),
    chatglm("2-32k", {"rope_ratio": 16}, rope_type="linear", factor=16.0),
    chatglm("glm-4", {"rope_ratio": 500, "_name_or_path": "THUDM/glm-4-9b-chat"}, rope_theta=5e6),
    chatglm("ungrouped", {"multi_query_attention": False, "add_qkv_bias": False}, kv_heads=HEADS, bias=False),
    qwen("", {}),
    qwen("72b", {"rotary_emb_base": 1e6, "use_dynamic_ntk": False, "use_logn_attn": False, "seq_length": 8}, base=1e6),
    baichuan("1-7b", {"max_position_embeddings": 512}),
    baichuan("2-7b", {"max_position_embeddings": 512, "z_loss_weight": 0}),
    baichuan("1-13b", {"model_max_length": 512}, hidden_size=80, num_attention_heads=5),
    baichuan("2-13b", {"model_max_length": 512, "z_loss_weight": 0}),
]
