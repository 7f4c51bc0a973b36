"""Latent attention: all heads' keys and values are linear maps of one short vector, and only that is cached.

Rope turns a separate part of each query, which meets one turned key that all heads share.
"""

from dataclasses import dataclass

from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.blocks import Qkv, rotate
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import CheckpointTensor, rows_of_each, values_from
from nspeed.formats.source import Tensor
from nspeed.ir import Builder, Value

_EPS = 1e-6  # Of the two inner norms, whatever the config gives the others.


@dataclass(frozen=True)
class Latent:
    width: int
    heads: int
    q_rank: int  # 0 if the queries come from one matrix.
    kv_rank: int
    plain_dim: int  # The part of a query that rope does not turn.
    rope_dim: int
    value_dim: int


def map_latent(layout: TensorMap, sizes: Latent) -> None:
    layout.set_keys(
        {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": sizes.q_rank,
            "attention.kv_lora_rank": sizes.kv_rank,
            "attention.key_length": sizes.kv_rank + sizes.rope_dim,
            "attention.value_length": sizes.kv_rank,
            "attention.key_length_mla": sizes.plain_dim + sizes.rope_dim,
            "attention.value_length_mla": sizes.value_dim,
        }
    )


def latent_layers(block: Layers, sizes: Latent, *, bias: bool) -> None:
    heads, q_width = sizes.heads, sizes.heads * (sizes.plain_dim + sizes.rope_dim)
    if sizes.q_rank:
        block.linear("attn_q_a", "self_attn.q_a_proj", sizes.width, sizes.q_rank, bias=bias)
        block.norm("attn_q_a_norm", "self_attn.q_a_layernorm", sizes.q_rank, bias=False)
        block.linear("attn_q_b", "self_attn.q_b_proj", sizes.q_rank, q_width, bias=False)
    else:
        block.linear("attn_q", "self_attn.q_proj", sizes.width, q_width, bias=False)
    block.linear(
        "attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", sizes.width, sizes.kv_rank + sizes.rope_dim, bias=bias
    )
    block.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", sizes.kv_rank, bias=False)

    def transposed_keys(tensor: CheckpointTensor) -> Tensor:
        keys = rows_of_each(heads, 0, sizes.plain_dim)(tensor)
        shape = (heads, sizes.kv_rank, sizes.plain_dim)
        return values_from(Tensor(shape, lambda start, stop: keys.rows(start, stop).swapaxes(1, 2)), tensor)

    values, shape = (
        rows_of_each(heads, sizes.plain_dim, sizes.value_dim),
        (heads * (sizes.plain_dim + sizes.value_dim), sizes.kv_rank),
    )
    block.layer("attn_k_b", "self_attn.kv_b_proj", shape, arrange=transposed_keys)
    block.layer("attn_v_b", "self_attn.kv_b_proj", shape, arrange=values)
    block.linear("attn_output", "self_attn.o_proj", heads * sizes.value_dim, sizes.width, bias=bias)


def latent_attention(g: Builder, x: Value, angles: Value, block: Weights, shape: HParams, sharpness: float) -> Value:
    """Attention and its output projection. Scores are scaled by sharpness / sqrt(the size of a query)."""
    if "attn_q_a" in block:
        q = g.rms_norm(g.linear(x, *block["attn_q_a"]), block["attn_q_a_norm"].weight, eps=_EPS)
        q = g.linear(q, *block["attn_q_b"])
    else:
        q = g.linear(x, *block["attn_q"])
    widths = shape.count("attention.kv_lora_rank"), shape.count("rope.dimension_count")
    latent, shared_key = g.split(g.linear(x, *block["attn_kv_a_mqa"]), widths)
    latent = g.rms_norm(latent, block["attn_kv_a_norm"].weight, eps=_EPS)

    def attend(qkv: Qkv) -> Value:
        scale = sharpness / shape.count("attention.key_length_mla", shape.head_dim) ** 0.5
        return g.attention(
            *rotate(g, qkv, angles, shape, interleaved=True), heads=shape.heads, kv_heads=shape.kv_heads, scale=scale
        )

    if "attn_kv_b" in block:
        mixed = attend(_expanded(g, q, g.linear(latent, *block["attn_kv_b"]), shared_key, shape))
    else:
        # The keys' matrices move over to the queries, and the values' to the result, so all heads read the latent.
        qkv = Qkv(g.head_linear(q, block["attn_k_b"].weight), g.concat([shared_key, latent]), latent)
        mixed = g.head_linear(attend(qkv), block["attn_v_b"].weight)
    return g.linear(mixed, *block["attn_output"])


def _expanded(g: Builder, q: Value, kv: Value, shared_key: Value, shape: HParams) -> Qkv:
    """Keys and values for each head, for llama.cpp's older files, whose one matrix cannot be applied to queries."""
    rope_dim = shape.count("rope.dimension_count")
    plain_dim = shape.head_dim - rope_dim
    q_parts = g.split(q, [plain_dim, rope_dim] * shape.heads)
    kv_parts = g.split(kv, [plain_dim, shape.count("attention.value_length")] * shape.heads)
    queries = [part for plain, turned in zip(q_parts[::2], q_parts[1::2], strict=True) for part in (turned, plain)]
    keys = [part for plain in kv_parts[::2] for part in (shared_key, plain)]
    return Qkv(g.concat(queries), g.concat(keys), g.concat(kv_parts[1::2]))
