"""The token embedding, learned position embeddings and the LM head."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import Weights
from nspeed.convert.layers.decoder import Sizes
from nspeed.convert.tensor_map import Source, TensorMap
from nspeed.ir import Builder, Value


def map_embedding(tensor_map: TensorMap, config: Config, sizes: Sizes, source: str, *heads: str, tied: bool) -> None:
    """The token embedding and the LM head, which is `lm_head` or any of `heads`. `tied` is the family's default."""
    tied = config.flag("tie_word_embeddings", tied)
    tensor_map.vocabulary(source, heads or ("lm_head",), sizes.vocab, sizes.width, tied=tied)


def map_biased_head(tensor_map: TensorMap, config: Config, sizes: Sizes, embedding: str, head: str) -> None:
    """The token embedding, and an LM head that has a bias."""
    map_embedding(tensor_map, config, sizes, embedding, head, tied=False)
    tensor_map["output.bias"] = Source(f"{head}.bias", (sizes.vocab,))


def embed_tokens(g: Builder, weights: Weights) -> Value:
    return g.embed(g.tokens, weights["token_embd"].weight)


def embed_positions(g: Builder, weights: Weights) -> Value:
    return g.embed(g.positions, weights["position_embd"].weight)


def lm_head(g: Builder, x: Value, weights: Weights) -> Value:
    """The logits. A model without a head of its own is tied to its embedding."""
    matrix = weights["output" if "output" in weights else "token_embd"].weight
    return g.linear(x, matrix, "output.bias" if "output.bias" in weights.tensors else None)
