"""Gated DeltaNet: linear attention whose state is a matrix for each value head.

Transformers has the value heads of one key head side by side. llama.cpp's files of Qwen3.5 are *tiled* instead: the
first value head of every key head, then the second of every one, and so on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.tensor_map import Layers, TensorMap
from nspeed.convert.tensors import Arrangement, CheckpointTensor, Indices, as_stored, permuted_columns, pick_rows
from nspeed.formats.source import Floats, Tensor
from nspeed.ir import Builder, Value

_LENGTH_EPS = 1e-6  # For the L2 norm of Q and K, whatever the config's epsilon is.


@dataclass(frozen=True)
class DeltaSizes:
    width: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def qkv(self) -> int:
        return 2 * self.keys + self.values

    def tiled(self, rows: Indices) -> Indices:
        """Rows that belong to the value heads in turn, in the tiled order."""
        return rows.reshape(self.key_heads, self.heads // self.key_heads, -1).swapaxes(0, 1).ravel()

    def tiled_qkv(self, rows: Indices) -> Indices:
        return np.concatenate([rows[: 2 * self.keys], self.tiled(rows[2 * self.keys :])])


def set_keys(tensor_map: TensorMap, config: Config, width: int) -> DeltaSizes:
    key_heads, heads = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    config.require_multiple("linear_num_value_heads", heads, of=key_heads)
    dims = config.count("linear_key_head_dim", 128), config.count("linear_value_head_dim", 128)
    sizes = DeltaSizes(width, key_heads, heads, *dims, config.count("linear_conv_kernel_dim", 4))
    tensor_map.set_keys(
        {
            "ssm.conv_kernel": sizes.taps,
            "ssm.state_size": sizes.key_dim,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": heads,
            "ssm.inner_size": sizes.values,
        }
    )
    return sizes


def _whole(change: Callable[[Floats], Floats], shape: tuple[int, ...]) -> Arrangement:
    """For a tensor that is small enough to read at once."""

    def arrange(tensor: CheckpointTensor) -> Tensor:
        return Tensor(shape, lambda start, stop: change(tensor.read()).reshape(shape)[start:stop])

    return arrange


def _map_recurrence(block: Layers, sizes: DeltaSizes, *, tiled: bool) -> None:
    """All that follows the input projections."""

    def order(count: int, tile: Callable[[Indices], Indices] = sizes.tiled) -> Indices:
        return tile(np.arange(count)) if tiled else np.arange(count)

    heads, kernel = (
        (sizes.heads,),
        _whole(lambda taps: taps[order(len(taps), sizes.tiled_qkv)], (sizes.qkv, sizes.taps)),
    )
    block.layer("ssm_conv1d", "linear_attn.conv1d", (sizes.qkv, 1, sizes.taps), arrange=kernel)
    block["ssm_a"] = block.source("linear_attn.A_log", heads, _whole(lambda logs: -np.exp(logs[order(*heads)]), heads))
    block["ssm_dt.bias"] = block.source("linear_attn.dt_bias", heads, _whole(lambda bias: bias[order(*heads)], heads))
    block.norm("ssm_norm", "linear_attn.norm", sizes.value_dim, bias=False)
    columns = permuted_columns(order(sizes.values)) if tiled else as_stored
    block.linear("ssm_out", "linear_attn.out_proj", sizes.values, sizes.width, bias=False, arrange=columns)


def map_separate(block: Layers, sizes: DeltaSizes) -> None:
    """Qwen3.5's four input projections, tiled."""
    for name, source, rows, choose in (
        ("attn_qkv", "qkv", sizes.qkv, sizes.tiled_qkv),
        ("attn_gate", "z", sizes.values, sizes.tiled),
        ("ssm_beta", "b", sizes.heads, sizes.tiled),
        ("ssm_alpha", "a", sizes.heads, sizes.tiled),
    ):
        block.linear(name, f"linear_attn.in_proj_{source}", sizes.width, rows, bias=False, arrange=pick_rows(choose))
    # Where the two orders are the same, a quantized checkpoint's output projection needs no input transform.
    _map_recurrence(block, sizes, tiled=1 < sizes.key_heads < sizes.heads)


def map_fused(block: Layers, sizes: DeltaSizes) -> None:
    """Qwen3-Next's two input projections, whose rows go by key head."""

    def parts(rows: Indices) -> list[Indices]:
        widths = [sizes.key_dim, sizes.key_dim, sizes.values // sizes.key_heads]
        return np.split(rows.reshape(sizes.key_heads, -1), np.cumsum(widths), axis=1)

    qkv, gate = (
        pick_rows(lambda rows: np.concatenate(parts(rows)[:3], None)),
        pick_rows(lambda rows: parts(rows)[3].ravel()),
    )
    for name, arrange in (("attn_qkv", qkv), ("attn_gate", gate)):
        block.linear(
            name, "linear_attn.in_proj_qkvz", sizes.width, sizes.qkv + sizes.values, bias=False, arrange=arrange
        )
    block.linear("ssm_ba", "linear_attn.in_proj_ba", sizes.width, 2 * sizes.heads, bias=False)
    _map_recurrence(block, sizes, tiled=False)


def split_groups(g: Builder, x: Value, groups: int, widths: Sequence[int]) -> list[Value]:
    """Each of x's groups of columns has parts of these widths. Gather each part from all groups."""
    size = sum(widths)
    return [
        g.concat([g.emit("slice", [x], start=at + start, stop=at + stop) for at in range(0, groups * size, size)])
        for start, stop in pairwise(accumulate(widths, initial=0))
    ]


def _project(g: Builder, x: Value, block: Weights, joint: str, parts: dict[str, int]) -> list[Value]:
    """llama.cpp's converter joins some matrices that have the same input."""
    if joint in block:
        return g.split(g.linear(x, *block[joint]), list(parts.values()))
    return [g.linear(x, *block[name]) for name in parts]


def mix(g: Builder, x: Value, block: Weights, hparams: HParams, activation: str, *, tiled: bool) -> Value:
    key_heads, heads, values = (hparams.count(f"ssm.{key}") for key in ("group_count", "time_step_rank", "inner_size"))
    keys = key_heads * hparams.count("ssm.state_size")
    qkv, gate = _project(g, x, block, "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values})
    if "ssm_ba" in block:
        beta, delta = split_groups(g, g.linear(x, *block["ssm_ba"]), key_heads, [heads // key_heads] * 2)
    else:
        beta, delta = _project(g, x, block, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    q, k, v = g.split(g.activation(g.conv(qkv, *block["ssm_conv1d"]), activation), [keys, keys, values])
    decay = {"rates": f"{block.prefix}ssm_a", "bias": f"{block.prefix}ssm_dt.bias"}
    y = g.delta_rule(q, k, v, delta, beta, **decay, key_heads=key_heads, tiled=tiled, eps=_LENGTH_EPS)
    eps = hparams.number("attention.layer_norm_rms_epsilon")
    y = g.rms_norm(y, block["ssm_norm"].weight, eps=eps, head_dim=values // heads)
    return g.linear(y * g.activation(gate, "silu"), *block["ssm_out"])
