"""StarCoder (SantaCoder, WizardCoder): a GPT-2 whose heads share one key and value."""

from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.layers.parts import GPT_NAMES, mlp_layers, read_gpt_sizes
from nspeed.convert.models import gpt2
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import groups_to_qkv

ARCHITECTURE = "starcoder"


def mapping(config: Config) -> TensorMap:
    config = config.with_old_names(**GPT_NAMES)
    sizes = read_gpt_sizes(config, "n_inner", **gpt2.SIZES)
    sizes = replace(sizes, kv_heads=1 if config.flag("multi_query", True) else sizes.heads)
    layout = gpt2.gpt2_layout(ARCHITECTURE, config, sizes)
    order = groups_to_qkv(sizes.kv_heads, sizes.head_dim)
    for block in layout.blocks("h", sizes.layers):
        block.norm("attn_norm", "ln_1", sizes.width, bias=True)
        block.linear("attn_qkv", "attn.c_attn", sizes.width, sizes.qkv_width, bias=True, arrange=order)
        block.linear("attn_output", "attn.c_proj", sizes.q_width, sizes.width, bias=True)
        block.norm("ffn_norm", "ln_2", sizes.width, bias=True)
        mlp_layers(block, sizes, "mlp.c_fc", "mlp.c_proj", bias=True)
    return layout


build = gpt2.build
