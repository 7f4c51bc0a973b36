"""BERT: an encoder with learned positions and token types, and a LayerNorm after each residual sum."""

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import attention, decoder, encoder, mlp
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.errors import ModelFileError
from nspeed.ir import Builder, Value

ARCHITECTURE = "bert"


def mapping(config: Config) -> TensorMap:
    return map_model(config, encoder.read_sizes(config, vocab=30522, length=512), "bert.", padding=None)


def map_model(config: Config, sizes: decoder.Sizes, base_prefix: str, padding: int | None) -> TensorMap:
    config.require("position_embedding_type", "absolute")
    config.refuse_any(("is_decoder", "add_cross_attention"), "nspeed runs this model only as an encoder")
    tensor_map = map_embeddings(ARCHITECTURE, config, sizes, base_prefix, padding)
    encoder.map_token_types(tensor_map, config, sizes)
    for block in tensor_map.blocks("encoder.layer", sizes.layers):
        for name, source in {"q": "query", "k": "key", "v": "value"}.items():
            block.linear(f"attn_{name}", f"attention.self.{source}", sizes.width, sizes.width, bias=True)
        attention.map_output(block, sizes, "attention.output.dense", bias=True)
        encoder.map_norm(block, "attn_output_norm", "attention.output.LayerNorm", sizes.width)
        map_mlp(block, sizes)
    return tensor_map


def map_embeddings(
    architecture: str, config: Config, sizes: decoder.Sizes, prefix: str, padding: int | None
) -> TensorMap:
    eps, activation = config.number("layer_norm_eps", 1e-12), config.activation("hidden_act", "gelu")
    table = "embeddings.word_embeddings"
    tensor_map = encoder.encoder_map(architecture, sizes, prefix, table, eps=eps, activation=activation)
    encoder.map_positions(tensor_map, config, sizes, padding)
    encoder.map_norm(tensor_map, "token_embd_norm", "embeddings.LayerNorm", sizes.width)
    return tensor_map


def map_mlp(block: Layers, sizes: decoder.Sizes) -> None:
    mlp.map_plain(block, sizes, "intermediate.dense", "output.dense", bias=True)
    encoder.map_norm(block, "layer_output_norm", "output.LayerNorm", sizes.width)


def map_classifier(tensor_map: TensorMap, config: Config) -> None:
    encoder.map_classifier(tensor_map, "pooler.dense", "classifier")


def build_states(g: Builder, hparams: HParams, weights: Weights) -> Value:
    x = encoder.embed(g, hparams, weights, positions=True)
    for block in weights.blocks(hparams.block_count):
        attended = encoder.attend(g, attention.project_qkv(g, x, block, hparams), block, hparams)
        x = encoder.post_norm_block(g, x, attended, block, hparams, mlp.plain, "gelu")
    return x


def build_score(g: Builder, states: Value, hparams: HParams, weights: Weights) -> Value:
    if ("cls" in weights) != ("cls.output" in weights):
        raise ModelFileError(
            "The reranker's file lacks its pooler, which llama.cpp's converter drops, so its scores would be wrong. "
            "Convert the checkpoint with ns-convert."
        )
    return encoder.classify(g, states, weights)
