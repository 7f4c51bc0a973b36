"""RMSNorm and LayerNorm over the whole hidden state, with the epsilon that the file states."""

from nspeed.convert.hparams import HParams, LayerWeights
from nspeed.convert.layers.decoder import Sizes
from nspeed.convert.tensor_map import Layers
from nspeed.ir import Builder, Value


def map_block_norms(block: Layers, sizes: Sizes, *, bias: bool = False) -> None:
    block.norm("attn_norm", "input_layernorm", sizes.width, bias=bias)
    block.norm("ffn_norm", "post_attention_layernorm", sizes.width, bias=bias)


def rms_norm(g: Builder, x: Value, layer: LayerWeights, hparams: HParams) -> Value:
    return g.rms_norm(x, layer.weight, eps=hparams.number("attention.layer_norm_rms_epsilon"))


def layer_norm(g: Builder, x: Value, layer: LayerWeights, hparams: HParams) -> Value:
    return g.layer_norm(x, *layer, eps=hparams.number("attention.layer_norm_epsilon"))
