"""Qwen3-VL with Qwen3 MoE's experts."""

from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import decoder
from nspeed.convert.models import qwen3_moe, qwen3_vl
from nspeed.convert.tensor_map import AnyOf, Layers, TensorMap
from nspeed.convert.tensors import columns_of_each
from nspeed.ir import Builder, Value

ARCHITECTURE = "qwen3vlmoe"


def _also_transposed(block: Layers, count: int, width: int, inner: int) -> None:
    """The published experts are [inputs, outputs], under the names that transformers gives to [outputs, inputs]."""
    for role, name, shape, first, outputs in (
        ("gate", "gate_up_proj", (count, width, 2 * inner), 0, inner),
        ("up", "gate_up_proj", (count, width, 2 * inner), inner, inner),
        ("down", "down_proj", (count, inner, width), 0, width),
    ):
        usual = block.tensors[f"{block.gguf_prefix}ffn_{role}_exps.weight"]
        assert isinstance(usual, AnyOf)
        turned = block.source(f"mlp.experts.{name}", shape, columns_of_each(slice(first, first + outputs)))
        block[f"ffn_{role}_exps.weight"] = AnyOf((*usual.options, turned))


def mapping(config: Config) -> TensorMap:
    text = qwen3_vl.text_config(config).with_aliases(num_local_experts="num_experts")
    text = text.with_defaults(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    sizes = decoder.read_sizes(text, **qwen3_vl.SIZES, width=2048, inner=5632, layers=24, heads=16, kv_heads=16)
    tensor_map, settings = qwen3_vl.stem_map(ARCHITECTURE, config, sizes)
    # Its router always normalises, whatever the config says.
    text = text.without("rope_scaling", "rope_theta")
    text = replace(text, values={**text.values, "norm_topk_prob": True, "rope_parameters": dict(settings.values)})
    for block in qwen3_moe.map_blocks(tensor_map, text, sizes):
        _also_transposed(block, text.count("num_experts"), sizes.width, text.count("moe_intermediate_size"))
    return tensor_map


def build(g: Builder, hparams: HParams, weights: Weights) -> Value:
    return qwen3_vl.build(g, hparams, weights, qwen3_moe.experts_or_mlp(hparams))
