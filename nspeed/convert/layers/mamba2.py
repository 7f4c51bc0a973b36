"""Mamba-2: a state space layer with a matrix of state for each head, and a gated RMS norm for each group."""

import math
from dataclasses import dataclass

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.tensor_map import Computed, Layers, TensorMap
from nspeed.convert.tensors import kernel_as_matrix
from nspeed.ir import Builder, Value

_NO_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}])  # The second is transformers 5's spelling.


@dataclass(frozen=True)
class Mamba2Sizes:
    width: int
    inner: int
    heads: int
    groups: int
    state: int
    taps: int
    bias: bool
    conv_bias: bool


def set_keys(tensor_map: TensorMap, config: Config, sizes: Mamba2Sizes) -> None:
    # transformers applies the limit to a prompt and not to generated tokens, so there is no one model to follow.
    if config.has("time_step_limit") and config.values["time_step_limit"] not in _NO_LIMITS:
        config.refuse("time_step_limit", "nspeed supports only 0 to infinity")
    tensor_map.set_keys(
        {
            "ssm.conv_kernel": sizes.taps,
            "ssm.state_size": sizes.state,
            "ssm.group_count": sizes.groups,
            "ssm.time_step_rank": sizes.heads,
            "ssm.inner_size": sizes.inner,
        }
    )


def map_layer(block: Layers, source: str, sizes: Mamba2Sizes) -> None:
    """The vectors get llama.cpp's shapes."""
    heads, inner, convolved = sizes.heads, sizes.inner, sizes.inner + 2 * sizes.groups * sizes.state
    block.linear("ssm_in", f"{source}.in_proj", sizes.width, inner + convolved + heads, bias=sizes.bias)
    conv_bias = convolved if sizes.conv_bias else None
    block.layer("ssm_conv1d", f"{source}.conv1d", (convolved, 1, sizes.taps), conv_bias, kernel_as_matrix)
    block["ssm_dt.bias"] = block.source(f"{source}.dt_bias", (heads,))
    logs, skip = (block.source(f"{source}.{name}", (heads,)) for name in ("A_log", "D"))
    block["ssm_a"] = Computed((logs,), (heads, 1), lambda values: -np.exp(values[:, None]))
    block["ssm_d"] = Computed((skip,), (heads, 1), lambda values: values[:, None])
    norm, by_group = block.source(f"{source}.norm.weight", (inner,)), (sizes.groups, inner // sizes.groups)
    block["ssm_norm.weight"] = Computed((norm,), by_group, lambda values: values.reshape(by_group))
    block.linear("ssm_out", f"{source}.out_proj", inner, sizes.width, bias=sizes.bias)


def mix(g: Builder, x: Value, block: Weights, hparams: HParams, activation: str, eps: float) -> Value:
    hparams.skip("ssm.conv_kernel")
    inner, heads, groups = (hparams.count(f"ssm.{key}") for key in ("inner_size", "time_step_rank", "group_count"))
    keys = groups * hparams.count("ssm.state_size")
    gate, x, delta = g.split(g.linear(x, *block["ssm_in"]), [inner, inner + 2 * keys, heads])
    x, b, c = g.split(g.activation(g.conv(x, *block["ssm_conv1d"]), activation), [inner, keys, keys])
    rates, bias, skip = (block.prefix + name for name in ("ssm_a", "ssm_dt.bias", "ssm_d"))
    y = g.ssd(x, delta, b, c, rates=rates, bias=bias, skip=skip, groups=groups)
    y = g.rms_norm(y * g.activation(gate, "silu"), block["ssm_norm"].weight, eps=eps, head_dim=inner // groups)
    return g.linear(y, *block["ssm_out"])
