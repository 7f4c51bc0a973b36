"""Dense MLPs: plain, gated (SwiGLU, GeGLU), and gated with the gate and up projections in one matrix."""

from collections.abc import Callable
from typing import TypeAlias

from nspeed.convert.hparams import Weights
from nspeed.convert.layers.decoder import Sizes
from nspeed.convert.tensor_map import Layers
from nspeed.ir import Builder, Value

FeedForward: TypeAlias = Callable[[Builder, Value, Weights, str], Value]  # The last argument names the activation.

_LLAMA_NAMES = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


def map_plain(block: Layers, sizes: Sizes, up: str, down: str, *, bias: bool) -> None:
    block.linear("ffn_up", up, sizes.width, sizes.inner, bias=bias)
    block.linear("ffn_down", down, sizes.inner, sizes.width, bias=bias)


def map_gated(block: Layers, sizes: Sizes, *, bias: bool = False, sources: tuple[str, str, str] = _LLAMA_NAMES) -> None:
    """`sources` are the checkpoint's names for the gate, up and down projections."""
    gate, up, down = sources
    block.linear("ffn_gate", gate, sizes.width, sizes.inner, bias=bias)
    map_plain(block, sizes, up, down, bias=bias)


def map_fused_gated(block: Layers, sizes: Sizes) -> None:
    block.linear("ffn_up", "mlp.gate_up_proj", sizes.width, 2 * sizes.inner, bias=False)
    block.linear("ffn_down", "mlp.down_proj", sizes.inner, sizes.width, bias=False)


def plain(g: Builder, x: Value, block: Weights, activation: str) -> Value:
    return g.linear(g.activation(g.linear(x, *block["ffn_up"]), activation), *block["ffn_down"])


def gated(g: Builder, x: Value, block: Weights, activation: str, suffix: str = "") -> Value:
    gate, up = g.linear(x, *block[f"ffn_gate{suffix}"]), g.linear(x, *block[f"ffn_up{suffix}"])
    return g.linear(g.activation(gate, activation) * up, *block[f"ffn_down{suffix}"])


def fused_gated(g: Builder, x: Value, block: Weights, activation: str) -> Value:
    """The gate is the first half of `ffn_up`."""
    gate, up = g.split(g.linear(x, *block["ffn_up"]), [block.outputs("ffn_up") // 2] * 2)
    return g.linear(g.activation(gate, activation) * up, *block["ffn_down"])
