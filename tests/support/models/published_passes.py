"""Random checkpoints of Yuan 2 and ChatGLM 1, and their forward passes, written in float64 from their arithmetic."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from support.models.checkpoints import VOCAB_SIZE, save_tokenizer
from support.models.oracles import ForwardOracle

WIDTH, INNER, BLOCKS = 64, 96, 2


def _write(folder, config, shapes):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        is_matrix, is_bias = len(shape) > 1, name.endswith("bias")
        tensors[name] = (
            noise * 1.5 / noise[0].numel() ** 0.5 if is_matrix else noise * 0.2 if is_bias else 1 + noise * 0.3
        )
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    common = {"vocab_size": VOCAB_SIZE, "eos_token_id": 0, "num_attention_heads": 4, "hidden_size": WIDTH}
    (folder / "config.json").write_text(json.dumps(common | config))
    return save_tokenizer(folder)


def _oracle(folder, forward):
    config = json.loads((folder / "config.json").read_text())
    weights = {name: tensor.double() for name, tensor in load_file(folder / "model.safetensors").items()}
    return ForwardOracle(lambda ids, _: forward(config, weights, ids), VOCAB_SIZE)


def _turn(x, positions, frequencies):
    """Rope on [heads, tokens, size], with partners half a head apart."""
    angles = positions[:, None].double() * frequencies.double()
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def _frequencies(size):
    return 1 / 10000 ** (torch.arange(0, size, 2) / size)


def _attend(q, k, v, visible):
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=visible).transpose(0, 1).flatten(1)


def write_yuan(folder, **config):
    config = {
        "model_type": "yuan",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": BLOCKS,
        "max_position_embeddings": 512,
        "rms_norm_eps": 0.01,
        "reset_attention_mask": True,
        "reset_position_ids": True,
        "eod_token": 0,
    } | config
    width = config["hidden_size"]
    block = {
        **{f"self_attn.{part}_proj.weight": (width, width) for part in "qkvo"},
        "self_attn.lf_gate.conv1.weight": (width // 2, width, 2, 1),
        "self_attn.lf_gate.conv1.bias": (width // 2,),
        "self_attn.lf_gate.conv2.weight": (width, width // 2, 2, 1),
        "self_attn.lf_gate.conv2.bias": (width,),
        "self_attn.lf_gate.output_layernorm.weight": (width,),
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (INNER, width),
        "mlp.up_proj.weight": (INNER, width),
        "mlp.down_proj.weight": (width, INNER),
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(BLOCKS) for name, shape in block.items()}
    ends = {"model.embed_tokens.weight": (VOCAB_SIZE, width), "model.norm.weight": (width,)}
    return _write(folder, config, shapes | ends)


def _yuan(config, weights, ids):
    def norm(x, name, eps=config["rms_norm_eps"]):
        return functional.rms_norm(x, x.shape[1:], weights[f"{name}.weight"], eps)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def convolve(x, name):
        kernel = weights[f"{name}.weight"][..., 0]
        return functional.conv1d(functional.pad(x.T, (1, 0)), kernel, weights[f"{name}.bias"]).T

    def heads(x):
        return x.unflatten(1, (config["num_attention_heads"], -1)).transpose(0, 1)

    ids, positions = torch.tensor(ids), torch.arange(len(ids))
    ends = (ids == config["eod_token"]).long() * config["reset_attention_mask"]
    documents = ends.cumsum(0) - ends
    visible = (positions[:, None] >= positions) & (documents[:, None] == documents)
    x = weights["model.embed_tokens.weight"][ids]
    for block in (f"model.layers.{index}" for index in range(BLOCKS)):
        normed, gate = norm(x, f"{block}.input_layernorm"), f"{block}.self_attn.lf_gate"
        filtered = convolve(convolve(normed, f"{gate}.conv1"), f"{gate}.conv2")
        filtered = norm(normed + filtered, f"{gate}.output_layernorm", 1e-6)
        both = heads(torch.cat([linear(filtered, f"{block}.self_attn.{part}_proj") for part in "qk"], 1))
        q, k = (_turn(part, positions, _frequencies(part.shape[-1])) for part in both.chunk(2, -1))
        mixed = _attend(q, k, heads(linear(normed, f"{block}.self_attn.v_proj")), visible)
        x = x + linear(mixed, f"{block}.self_attn.o_proj")
        normed = norm(x, f"{block}.post_attention_layernorm")
        inner = functional.silu(linear(normed, f"{block}.mlp.up_proj")) * linear(normed, f"{block}.mlp.gate_proj")
        x = x + linear(inner, f"{block}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens")


def yuan_oracle(folder):
    return _oracle(folder, _yuan)


def write_chatglm1(folder, *, mask, gmask, bos):
    config = {
        "model_type": "chatglm",
        "inner_hidden_size": INNER,
        "num_layers": BLOCKS,
        "max_sequence_length": 512,
        "layernorm_epsilon": 0.01,
        "position_encoding_2d": True,
        "mask_token_id": mask,
        "gmask_token_id": gmask,
        "bos_token_id": bos,
    }
    block = {
        "input_layernorm": (WIDTH,),
        "attention.query_key_value": (3 * WIDTH, WIDTH),
        "attention.dense": (WIDTH, WIDTH),
        "post_attention_layernorm": (WIDTH,),
        "mlp.dense_h_to_4h": (INNER, WIDTH),
        "mlp.dense_4h_to_h": (WIDTH, INNER),
    }
    layers = {f"layers.{index}.{name}": shape for index in range(BLOCKS) for name, shape in block.items()}
    shapes = {"transformer.word_embeddings.weight": (VOCAB_SIZE, WIDTH), "lm_head.weight": (VOCAB_SIZE, WIDTH)}
    for name, shape in (layers | {"final_layernorm": (WIDTH,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[:1]}
    shapes["transformer.layers.0.attention.rotary_emb.inv_freq"] = (4,)
    return _write(folder, config | {"tie_word_embeddings": False}, shapes)


def _chatglm1(config, weights, ids):
    def affine(name):
        return weights[f"transformer.{name}.weight"], weights[f"transformer.{name}.bias"]

    def norm(x, name):
        return functional.layer_norm(x, (WIDTH,), *affine(name), config["layernorm_epsilon"])

    prefix, count = ids.index(config["bos_token_id"]), torch.arange(len(ids))
    blank = ids.index(config["gmask_token_id" if config["gmask_token_id"] in ids[:prefix] else "mask_token_id"])
    positions = torch.where(count < prefix, count, blank), (count - prefix + 1).clamp(min=0)
    visible = (count[:, None] >= count) | (count < prefix)

    def turn(x):
        halves = zip(x.chunk(2, -1), positions, strict=True)
        return torch.cat([_turn(half, at, _frequencies(half.shape[-1]).half()) for half, at in halves], -1)

    x, boost = weights["transformer.word_embeddings.weight"][ids], (2 * BLOCKS) ** 0.5
    for block in (f"layers.{index}" for index in range(BLOCKS)):
        x = norm(x, f"{block}.input_layernorm")
        qkv = functional.linear(x, *affine(f"{block}.attention.query_key_value"))
        q, k, v = qkv.unflatten(1, (config["num_attention_heads"], -1)).transpose(0, 1).chunk(3, -1)
        mixed = functional.linear(_attend(turn(q), turn(k), v, visible), *affine(f"{block}.attention.dense"))
        x = norm(boost * x + mixed, f"{block}.post_attention_layernorm")
        inner = functional.gelu(functional.linear(x, *affine(f"{block}.mlp.dense_h_to_4h")), approximate="tanh")
        x = boost * x + functional.linear(inner, *affine(f"{block}.mlp.dense_4h_to_h"))
    return norm(x, "final_layernorm") @ weights["lm_head.weight"].T


def chatglm1_oracle(folder):
    return _oracle(folder, _chatglm1)
