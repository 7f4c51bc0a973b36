"""StarCoder (SantaCoder, WizardCoder): a GPT-2 whose heads share one key and value."""

from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.layers import attention, decoder, mlp
from nspeed.convert.models import gpt2
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import groups_to_qkv

ARCHITECTURE = "starcoder"


def mapping(config: Config) -> TensorMap:
    config = config.with_old_names(**decoder.GPT_NAMES)
    sizes = decoder.read_gpt_sizes(config, "n_inner", **gpt2.SIZES)
    sizes = replace(sizes, kv_heads=1 if config.flag("multi_query", True) else sizes.heads)
    tensor_map = gpt2.gpt2_map(ARCHITECTURE, config, sizes)
    order = groups_to_qkv(sizes.kv_heads, sizes.head_dim)
    for block in tensor_map.blocks("h", sizes.layers):
        block.norm("attn_norm", "ln_1", sizes.width, bias=True)
        attention.map_fused_qkv(block, sizes, "attn.c_attn", bias=True, arrange=order)
        attention.map_output(block, sizes, "attn.c_proj", bias=True)
        block.norm("ffn_norm", "ln_2", sizes.width, bias=True)
        mlp.map_plain(block, sizes, "mlp.c_fc", "mlp.c_proj", bias=True)
    return tensor_map


build = gpt2.build
