"""What BERT and its relatives share: tables of positions and token types, and post-norm blocks that see both ways."""

import math
from typing import Any

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, embeddings, mlp, norms, pooling
from nspeed.convert.tensor_map import AnyOf, Layers, Source, TensorMap
from nspeed.convert.tensors import pick_rows
from nspeed.formats.gguf.tokenizer_keys import TYPE_COUNT
from nspeed.formats.retrieval import PADDING_TOKEN
from nspeed.ir import Builder, Value

BASE_SIZES = {"width": 768, "inner": 3072, "layers": 12, "heads": 12}
TOKEN_TYPES = "token_types"
# The pooler and the heads for masked tokens, which only read the last hidden states.
_HEADS = ("pooler.", "cls.", "lm_head.", "head.", "decoder.")


def read_sizes(config: Config, **defaults: int) -> decoder.Sizes:
    return decoder.read_sizes(config.without("num_key_value_heads", "head_dim"), **BASE_SIZES | defaults)


def encoder_map(
    architecture: str, sizes: decoder.Sizes, base_prefix: str, table: str, *, eps: float, activation: str
) -> TensorMap:
    """A model with only its token table, which the checkpoint names `table`."""
    tensor_map = decoder.gpt_map(architecture, sizes, base_prefix=base_prefix, eps=eps, activation=activation)
    tensor_map.set_keys({"attention.causal": False})
    tensor_map.vocabulary(table, (), sizes.vocab, sizes.width, tied=True)
    tensor_map.buffers += ("embeddings.token_type_ids",)
    tensor_map.left_out = (*_HEADS, f"{base_prefix}pooler.")
    return tensor_map


def map_norm(layers: Layers, name: str, source: str, width: int) -> None:
    """The first checkpoints have TensorFlow's names."""
    for part, old in (("weight", "gamma"), ("bias", "beta")):
        layers[f"{name}.{part}"] = AnyOf(tuple(layers.source(f"{source}.{one}", (width,)) for one in (part, old)))


def map_positions(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes, padding: int | None) -> None:
    """RoBERTa gives the token `padding` the position of that number, and counts the other tokens from there.

    As in llama.cpp's files, the table starts with the first that is counted. The padding's row comes last.
    """
    table = Source("embeddings.position_embeddings.weight", (sizes.length, sizes.width))
    if padding is None:
        tensor_map["position_embd.weight"] = table
        return
    if (counted := sizes.length - padding - 1) <= 0:
        config.refuse("max_position_embeddings", f"its positions start at {padding + 1}")
    moved = pick_rows(lambda rows: np.roll(rows[padding:], -1))
    tensor_map["position_embd.weight"] = Source(table.name, table.shape, moved)
    tensor_map.set_keys({"context_length": counted + 1, pooling.MAX_LENGTH_KEY: counted, PADDING_TOKEN: padding})


def map_token_types(tensor_map: TensorMap, config: Config, sizes: decoder.Sizes) -> None:
    count = tensor_map.metadata[TYPE_COUNT] = config.count("type_vocab_size", 2)
    tensor_map.layer(TOKEN_TYPES, "embeddings.token_type_embeddings", (count, sizes.width))


def map_classifier(tensor_map: TensorMap, dense: str, output: str) -> None:
    """A dense layer with tanh on the first token, and the score."""
    width = HParams(tensor_map.metadata).width
    tensor_map.left_out = tuple(
        start for start in tensor_map.left_out if "pooler" not in start or "pooler" not in dense
    )
    tensor_map.linear("cls", dense, width, width, bias=True)
    tensor_map.linear("cls.output", output, width, 1, bias=True)


def embed(g: Builder, hparams: HParams, weights: Weights, *, positions: bool) -> Value:
    x = embeddings.embed_tokens(g, weights)
    if TOKEN_TYPES in weights:
        x = x + g.embed(g.token_types(), weights[TOKEN_TYPES].weight)
    if positions:
        places = g.coordinates(0) if hparams.has(PADDING_TOKEN) else g.positions
        x = x + g.embed(places, weights["position_embd"].weight)
    return norms.layer_norm(g, x, weights["token_embd_norm"], hparams)


def attend(g: Builder, qkv: attention.Qkv, block: Weights, hparams: HParams, **options: Any) -> Value:
    """Bidirectional attention and its output projection."""
    scale = 1 / math.sqrt(hparams.head_dim)
    mixed = g.attention(*qkv, heads=hparams.heads, kv_heads=hparams.kv_heads, scale=scale, causal=False, **options)
    return g.linear(mixed, *block["attn_output"])


def post_norm_block(
    g: Builder, x: Value, attended: Value, block: Weights, hparams: HParams, feed_forward: mlp.FeedForward, usual: str
) -> Value:
    """The rest of a block, after its attention. `usual` is the activation of a file that names none."""
    x = norms.layer_norm(g, x + attended, block["attn_output_norm"], hparams)
    mixed = feed_forward(g, x, block, hparams.text("nspeed.activation", usual))
    return norms.layer_norm(g, x + mixed, block["layer_output_norm"], hparams)


def classify(g: Builder, states: Value, weights: Weights) -> Value:
    pooled = g.activation(g.linear(g.pool(states, "cls"), *weights["cls"]), "tanh")
    return g.linear(pooled, *weights["cls.output"])
