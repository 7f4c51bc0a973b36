"""The start of a decoder's mapping: its sizes from the config, and a tensor map that has no blocks yet."""

from dataclasses import dataclass

from nspeed.convert.config import Config
from nspeed.convert.tensor_map import TensorMap

_SIZE_KEYS = {
    "vocab": "vocab_size",
    "length": "max_position_embeddings",
    "width": "hidden_size",
    "inner": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}


GPT_NAMES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}


@dataclass(frozen=True)
class Sizes:
    """`_SIZE_KEYS` gives transformers' name for each."""

    vocab: int
    length: int
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.q_width + 2 * self.kv_width


def read_sizes(config: Config, **defaults: int) -> Sizes:
    """Read the keys by Llama's names. `defaults` are the family's, by their names in `Sizes`.

    Where neither gives a size, each head has its own keys and values, and the MLP is four times as wide as the model.
    """
    config = config.with_defaults(**{_SIZE_KEYS[name]: value for name, value in defaults.items()})
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    config.require_multiple("num_attention_heads", heads, of=kv_heads)
    if not config.has("head_dim"):
        config.require_multiple("hidden_size", width, of=heads)
    return Sizes(
        vocab=config.count("vocab_size"),
        length=config.count("max_position_embeddings"),
        width=width,
        inner=config.count("intermediate_size", 4 * width),
        layers=config.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.count("head_dim", width // heads),
    )


def read_gpt_sizes(config: Config, inner_key: str | None = None, **defaults: int) -> Sizes:
    """For a family whose code reads neither Llama's keys for the heads nor `intermediate_size`, but `inner_key`."""
    config = config.without("num_key_value_heads", "head_dim", "intermediate_size")
    return read_sizes(config.with_aliases(**{inner_key: "intermediate_size"} if inner_key else {}), **defaults)


def set_sizes(tensor_map: TensorMap, sizes: Sizes) -> None:
    tensor_map.set_keys(
        {
            "vocab_size": sizes.vocab,
            "context_length": sizes.length,
            "embedding_length": sizes.width,
            "feed_forward_length": sizes.inner,
            "attention.head_count": sizes.heads,
            "attention.head_count_kv": sizes.kv_heads,
            "attention.key_length": sizes.head_dim,
            "attention.value_length": sizes.head_dim,
        }
    )


def llama_map(architecture: str, config: Config, sizes: Sizes) -> TensorMap:
    """A model with RMS norms and Llama's names, still without its RoPE and its blocks."""
    tensor_map = TensorMap(architecture, base_prefix="model.", buffers=("rotary_emb.inv_freq",))
    set_sizes(tensor_map, sizes)
    tensor_map.set_keys(
        {
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
            "nspeed.activation": config.activation("hidden_act", "silu"),
        }
    )
    tied = config.flag("tie_word_embeddings", False)
    tensor_map.vocabulary("embed_tokens", ("lm_head",), sizes.vocab, sizes.width, tied=tied)
    tensor_map.norm("output_norm", "norm", sizes.width, bias=False)
    return tensor_map


def gpt_map(architecture: str, sizes: Sizes, *, base_prefix: str, eps: float, activation: str) -> TensorMap:
    """A model with layer norms, still without any tensor."""
    masks = (".attn.bias", ".attention.bias", ".masked_bias", ".causal_mask")
    tensor_map = TensorMap(architecture, base_prefix=base_prefix, buffers=(*masks, "rotary_emb.inv_freq"))
    set_sizes(tensor_map, sizes)
    tensor_map.set_keys({"attention.layer_norm_epsilon": eps, "nspeed.activation": activation})
    return tensor_map
