"""Nomic BERT: BERT with RoPE in place of its table of positions, SwiGLU, and no biases in its projections."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, encoder, mlp, rope
from nspeed.convert.models import bert
from nspeed.convert.tensor_map import TensorMap
from nspeed.ir import Builder, Value

ARCHITECTURE = "nomic-bert"
# The publisher's own code has these settings, and its models that transformers runs have them off.
_VARIANTS = (
    *("causal", "prenorm", "parallel_block", "use_rms_norm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"),
    *("rotary_emb_interleaved", "rotary_emb_scale_base", "moe_every_n_layers"),
)

map_classifier = bert.map_classifier
build_score = bert.build_score


def mapping(config: Config) -> TensorMap:
    config.refuse_any(_VARIANTS, "nspeed has only the variant that transformers has")
    config.require("rotary_emb_fraction", 1.0)
    config.require("activation_function", "swiglu")
    names = {old: new for old, new in decoder.GPT_NAMES.items() if old != "n_positions"}
    config = config.with_old_names(**names, layer_norm_epsilon="layer_norm_eps", rotary_emb_base="rope_theta")
    config = config.with_old_names(max_trained_positions="max_position_embeddings")
    sizes = decoder.read_sizes(config.without("num_key_value_heads"), **encoder.BASE_SIZES, vocab=30528, length=2048)
    eps, activation = config.number("layer_norm_eps", 1e-12), config.activation("hidden_act", "silu")
    table = "embeddings.word_embeddings"
    tensor_map = encoder.encoder_map(ARCHITECTURE, sizes, "nomic_bert.", table, eps=eps, activation=activation)
    tensor_map.other_prefixes = ("bert.",)
    rope.map_rope(tensor_map, rope.whole_head_settings(config, base=1000.0), sizes.head_dim, sizes.length)
    encoder.map_token_types(tensor_map, config, sizes)
    tensor_map.norm("token_embd_norm", "emb_ln", sizes.width, bias=True)
    for block in tensor_map.blocks("encoder.layers", sizes.layers):
        attention.map_fused_qkv(block, sizes, "attn.Wqkv", bias=False)
        attention.map_output(block, sizes, "attn.out_proj", bias=False)
        block.norm("attn_output_norm", "norm1", sizes.width, bias=True)
        mlp.map_gated(block, sizes, sources=("mlp.fc12", "mlp.fc11", "mlp.fc2"))
        block.norm("layer_output_norm", "norm2", sizes.width, bias=True)
    return tensor_map


def build_states(g: Builder, hparams: HParams, weights: Weights) -> Value:
    angles = rope.rope_angles(g, hparams, weights)
    x = encoder.embed(g, hparams, weights, positions=False)
    for block in weights.blocks(hparams.block_count):
        qkv = rope.apply(g, attention.project_qkv(g, x, block, hparams), angles, hparams, interleaved=False)
        x = encoder.post_norm_block(g, x, encoder.attend(g, qkv, block, hparams), block, hparams, mlp.gated, "silu")
    return x
