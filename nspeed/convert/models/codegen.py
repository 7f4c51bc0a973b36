"""CodeGen: a GPT-J whose Q, V and K, in that order, are one matrix, cut in four for the devices it was trained on."""

from nspeed.convert.config import Config
from nspeed.convert.layers import attention, decoder
from nspeed.convert.models import gptj
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import pick_rows

ARCHITECTURE = gptj.ARCHITECTURE
_SHARDS = 4


def mapping(config: Config) -> TensorMap:
    if config.has("auto_map"):
        config.refuse("auto_map", "such a CodeGen's own code may cut its attention in eight, which no key tells")

    def declare_qkv(block: Layers, sizes: decoder.Sizes) -> None:
        if sizes.heads % _SHARDS:
            config.refuse("n_head", f"it must be a multiple of {_SHARDS}")
        order = pick_rows(lambda rows: rows.reshape(_SHARDS, 3, -1).swapaxes(0, 1)[[0, 2, 1]].ravel())
        attention.map_fused_qkv(block, sizes, "attn.qkv_proj", bias=False, arrange=order)

    return gptj.gptj_map(config, declare_qkv)
