"""MPNet: RoBERTa without token types, and with T5's bias by relative position, which all blocks share."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, encoder, mlp
from nspeed.convert.models import bert, roberta, t5
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "mpnet"  # llama.cpp has no name for it.
# transformers has these whatever the config says.
_BUCKETS, _REACH, _PADDING = 32, 128, 1

map_classifier = roberta.map_classifier
build_score = bert.build_score


def mapping(config: Config) -> TensorMap:
    sizes = encoder.read_sizes(config, vocab=30527, length=512)
    tensor_map = bert.map_embeddings(ARCHITECTURE, config, sizes, "mpnet.", _PADDING)
    rows = config.count("relative_attention_num_buckets", _BUCKETS)
    tensor_map.layer("attn_rel_b", "encoder.relative_attention_bias", (rows, sizes.heads))
    for block in tensor_map.blocks("encoder.layer", sizes.layers):
        for name in "qkv":
            block.linear(f"attn_{name}", f"attention.attn.{name}", sizes.width, sizes.width, bias=True)
        attention.map_output(block, sizes, "attention.attn.o", bias=True)
        encoder.map_norm(block, "attn_output_norm", "attention.LayerNorm", sizes.width)
        bert.map_mlp(block, sizes)
    return tensor_map


def build_states(g: Builder, hparams: HParams, weights: Weights) -> Value:
    relative = {"bias": weights["attn_rel_b"].weight, "buckets": t5.relative_buckets(_BUCKETS, _REACH, causal=False)}
    x = encoder.embed(g, hparams, weights, positions=True)
    for block in weights.blocks(hparams.block_count):
        attended = encoder.attend(g, attention.project_qkv(g, x, block, hparams), block, hparams, **relative)
        x = encoder.post_norm_block(g, x, attended, block, hparams, mlp.plain, "gelu")
    return x
