"""Multi-head latent attention (MLA): all heads' keys and values are linear maps of one cached latent vector.

RoPE is decoupled from the latent: it rotates a separate part of each query, and one key that all heads share.
"""

from dataclasses import dataclass

from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, rope
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import CheckpointTensor, rows_of_each
from nspeed.formats.source import Tensor
from nspeed.ir import Builder, Value

_EPS = 1e-6  # The two inner norms have this epsilon, whatever the config says.


@dataclass(frozen=True)
class MlaSizes:
    width: int
    heads: int
    q_rank: int  # 0 if the queries come from one matrix.
    kv_rank: int
    nope_dim: int  # The part of a query that RoPE does not rotate.
    rope_dim: int
    value_dim: int


def set_keys(tensor_map: TensorMap, sizes: MlaSizes) -> None:
    tensor_map.set_keys(
        {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": sizes.q_rank,
            "attention.kv_lora_rank": sizes.kv_rank,
            "attention.key_length": sizes.kv_rank + sizes.rope_dim,
            "attention.value_length": sizes.kv_rank,
            "attention.key_length_mla": sizes.nope_dim + sizes.rope_dim,
            "attention.value_length_mla": sizes.value_dim,
        }
    )


def map_projections(block: Layers, sizes: MlaSizes, *, bias: bool) -> None:
    heads, q_width = sizes.heads, sizes.heads * (sizes.nope_dim + sizes.rope_dim)
    cached = sizes.kv_rank + sizes.rope_dim
    if sizes.q_rank:
        block.linear("attn_q_a", "self_attn.q_a_proj", sizes.width, sizes.q_rank, bias=bias)
        block.norm("attn_q_a_norm", "self_attn.q_a_layernorm", sizes.q_rank, bias=False)
        block.linear("attn_q_b", "self_attn.q_b_proj", sizes.q_rank, q_width, bias=False)
    else:
        block.linear("attn_q", "self_attn.q_proj", sizes.width, q_width, bias=False)
    block.linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", sizes.width, cached, bias=bias)
    block.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", sizes.kv_rank, bias=False)

    def transposed_keys(tensor: CheckpointTensor) -> Tensor:
        keys = rows_of_each(heads, 0, sizes.nope_dim)(tensor)
        shape = (heads, sizes.kv_rank, sizes.nope_dim)
        return Tensor(shape, lambda start, stop: keys.rows(start, stop).swapaxes(1, 2))

    values = rows_of_each(heads, sizes.nope_dim, sizes.value_dim)
    shape = (heads * (sizes.nope_dim + sizes.value_dim), sizes.kv_rank)
    block.layer("attn_k_b", "self_attn.kv_b_proj", shape, arrange=transposed_keys)
    block.layer("attn_v_b", "self_attn.kv_b_proj", shape, arrange=values)
    block.linear("attn_output", "self_attn.o_proj", heads * sizes.value_dim, sizes.width, bias=bias)


def attend(g: Builder, x: Value, angles: Value, block: Weights, hparams: HParams, mscale: float) -> Value:
    """Attention and its output projection. Scores are scaled by mscale / sqrt(the size of a query)."""
    hparams.skip("attention.q_lora_rank", "attention.value_length_mla")
    if "attn_q_a" in block:
        q = g.rms_norm(g.linear(x, *block["attn_q_a"]), block["attn_q_a_norm"].weight, eps=_EPS)
        q = g.linear(q, *block["attn_q_b"])
    else:
        q = g.linear(x, *block["attn_q"])
    widths = hparams.count("attention.kv_lora_rank"), hparams.count("rope.dimension_count")
    latent, shared_key = g.split(g.linear(x, *block["attn_kv_a_mqa"]), widths)
    latent = g.rms_norm(latent, block["attn_kv_a_norm"].weight, eps=_EPS)

    def attend_to(qkv: attention.Qkv) -> Value:
        scale = mscale / hparams.count("attention.key_length_mla", hparams.head_dim) ** 0.5
        qkv = rope.apply(g, qkv, angles, hparams, interleaved=True)
        return g.attention(*qkv, heads=hparams.heads, kv_heads=hparams.kv_heads, scale=scale)

    if "attn_kv_b" in block:
        mixed = attend_to(_expanded(g, q, g.linear(latent, *block["attn_kv_b"]), shared_key, hparams))
    else:
        # Weight absorption: K's up-projection applies to the queries and V's to the result, so heads share the latent.
        qkv = attention.Qkv(g.head_linear(q, block["attn_k_b"].weight), g.concat([shared_key, latent]), latent)
        mixed = g.head_linear(attend_to(qkv), block["attn_v_b"].weight)
    return g.linear(mixed, *block["attn_output"])


def _expanded(g: Builder, q: Value, kv: Value, shared_key: Value, hparams: HParams) -> attention.Qkv:
    """Keys and values for each head, for llama.cpp's older files, whose one matrix cannot be applied to queries."""
    rope_dim = hparams.count("rope.dimension_count")
    nope_dim = hparams.head_dim - rope_dim
    q_parts = g.split(q, [nope_dim, rope_dim] * hparams.heads)
    kv_parts = g.split(kv, [nope_dim, hparams.count("attention.value_length")] * hparams.heads)
    queries = [part for plain, rotated in zip(q_parts[::2], q_parts[1::2], strict=True) for part in (rotated, plain)]
    keys = [part for plain in kv_parts[::2] for part in (shared_key, plain)]
    return attention.Qkv(g.concat(queries), g.concat(keys), g.concat(kv_parts[1::2]))
