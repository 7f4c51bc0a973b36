"""The mapping side of `blocks`: a config's sizes, and the layers that many checkpoints name as Llama's does."""

from dataclasses import dataclass

from nspeed.convert.config import Config
from nspeed.convert.tensor_map import Layers, Source, TensorMap
from nspeed.convert.tensors import Arrangement, as_stored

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


def set_sizes(layout: TensorMap, sizes: Sizes) -> None:
    layout.set_keys(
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


def llama_layout(architecture: str, config: Config, sizes: Sizes) -> TensorMap:
    """A model with RMS norms and Llama's names, still without its rope and its blocks."""
    layout = TensorMap(architecture, base_prefix="model.", buffers=("rotary_emb.inv_freq",))
    set_sizes(layout, sizes)
    layout.set_keys(
        {
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
            "nspeed.activation": config.activation("hidden_act", "silu"),
        }
    )
    tied = config.flag("tie_word_embeddings", False)
    layout.vocabulary("embed_tokens", ("lm_head",), sizes.vocab, sizes.width, tied=tied)
    layout.norm("output_norm", "norm", sizes.width, bias=False)
    return layout


def gpt_layout(architecture: str, sizes: Sizes, *, base_prefix: str, eps: float, activation: str) -> TensorMap:
    """A model with layer norms, still without any tensor."""
    masks = (".attn.bias", ".attention.bias", ".masked_bias", ".causal_mask")
    layout = TensorMap(architecture, base_prefix=base_prefix, buffers=(*masks, "rotary_emb.inv_freq"))
    set_sizes(layout, sizes)
    layout.set_keys({"attention.layer_norm_epsilon": eps, "nspeed.activation": activation})
    return layout


def biased_vocabulary(layout: TensorMap, config: Config, sizes: Sizes, embedding: str, head: str) -> None:
    """The embedding, and an output head that has a bias."""
    layout.vocabulary(embedding, (head,), sizes.vocab, sizes.width, tied=config.flag("tie_word_embeddings", False))
    layout.tensors["output.bias"] = Source(f"{head}.bias", (sizes.vocab,))


def norm_layers(block: Layers, sizes: Sizes, *, bias: bool = False) -> None:
    block.norm("attn_norm", "input_layernorm", sizes.width, bias=bias)
    block.norm("ffn_norm", "post_attention_layernorm", sizes.width, bias=bias)


def qkv_layers(
    block: Layers, sizes: Sizes, *, bias: bool, source: str = "self_attn", arrange: Arrangement = as_stored
) -> None:
    """`arrange` orders the rows that rope turns."""
    block.linear("attn_q", f"{source}.q_proj", sizes.width, sizes.q_width, bias=bias, arrange=arrange)
    block.linear("attn_k", f"{source}.k_proj", sizes.width, sizes.kv_width, bias=bias, arrange=arrange)
    block.linear("attn_v", f"{source}.v_proj", sizes.width, sizes.kv_width, bias=bias)


def attention_layers(
    block: Layers, sizes: Sizes, *, qkv_bias: bool, output_bias: bool, arrange: Arrangement = as_stored
) -> None:
    qkv_layers(block, sizes, bias=qkv_bias, arrange=arrange)
    block.linear("attn_output", "self_attn.o_proj", sizes.q_width, sizes.width, bias=output_bias)


def head_norm_layers(block: Layers, sizes: Sizes) -> None:
    block.norm("attn_q_norm", "self_attn.q_norm", sizes.head_dim, bias=False)
    block.norm("attn_k_norm", "self_attn.k_norm", sizes.head_dim, bias=False)


def mlp_layers(block: Layers, sizes: Sizes, up: str, down: str, *, bias: bool) -> None:
    block.linear("ffn_up", up, sizes.width, sizes.inner, bias=bias)
    block.linear("ffn_down", down, sizes.inner, sizes.width, bias=bias)


def gated_mlp_layers(block: Layers, sizes: Sizes, *, bias: bool = False) -> None:
    block.linear("ffn_gate", "mlp.gate_proj", sizes.width, sizes.inner, bias=bias)
    mlp_layers(block, sizes, "mlp.up_proj", "mlp.down_proj", bias=bias)


def joint_gated_mlp_layers(block: Layers, sizes: Sizes) -> None:
    block.linear("ffn_up", "mlp.gate_up_proj", sizes.width, 2 * sizes.inner, bias=False)
    block.linear("ffn_down", "mlp.down_proj", sizes.inner, sizes.width, bias=False)
