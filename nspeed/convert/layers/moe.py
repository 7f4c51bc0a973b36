"""Mixture of experts (MoE): its GGUF keys, the ways in which checkpoints store it, and its part of the graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.mlp import FeedForward, gated
from nspeed.convert.tensor_map import AnyOf, Layers, Source, Stack, TensorMap
from nspeed.convert.tensors import rows_of_each
from nspeed.errors import CheckpointError, ModelFileError
from nspeed.ir import Builder, Value

SOFTMAX, SIGMOID = 1, 2  # llama.cpp's values of expert_gating_func.
ROUTER_BIAS = "exp_probs_b.bias"  # It changes which experts are chosen, and not their weights.
_ROLES = ("gate", "up", "down")
_SEPARATE = tuple(f"mlp.experts.{{}}.{role}_proj" for role in _ROLES)
_FUSED = (("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),)
_MAX_EXPERTS = 4096  # Far beyond any model, and it keeps a mistyped count from filling memory.


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    inner: int


def set_keys(tensor_map: TensorMap, config: Config, count: int, used: int, width: int, inner: int) -> Experts:
    if count > _MAX_EXPERTS:
        raise CheckpointError(f"The config asks for {count} experts, and the limit is {_MAX_EXPERTS}.")
    if used > count:
        config.refuse("num_experts_per_tok", f"the model has only {count} experts")
    tensor_map.set_keys({"expert_count": count, "expert_used_count": used})
    return Experts(count, width, inner)


def map_router(block: Layers, experts: Experts, *sources: str) -> None:
    """The router, which may go by any name in `sources`."""
    options = (block.source(f"{name}.weight", (experts.count, experts.width)) for name in sources)
    block["ffn_gate_inp.weight"] = AnyOf(tuple(options))


def map_experts(
    block: Layers, experts: Experts, *, separate: Sequence[str] = _SEPARATE, fused: Sequence[tuple[str, str]] = _FUSED
) -> None:
    """The gate, up and down matrices of all experts.

    Publishers mostly save them as `separate` layers, with the expert's number for {}. transformers 5 keeps two `fused`
    tensors, the first of which has each expert's gate rows and then its up rows.
    """
    count, width, inner = experts.count, experts.width, experts.inner
    for index, role in enumerate(_ROLES):
        shape = (width, inner) if role == "down" else (inner, width)
        options: list[Source | Stack] = []
        if separate:
            options.append(block.stack((separate[index].format(number) for number in range(count)), shape))
        for gate_up, down in fused:
            if role == "down":
                options.append(block.source(down, (count, *shape)))
            else:
                half = rows_of_each(count, index * inner, inner)
                options.append(block.source(gate_up, (count, 2 * inner, width), half))
        block[f"ffn_{role}_exps.weight"] = AnyOf(tuple(options))


def map_shared_expert(block: Layers, source: str, width: int, inner: int, *, bias: bool = False) -> None:
    """An MLP that every token goes through, beside its chosen experts."""
    block.linear("ffn_gate_shexp", f"{source}.gate_proj", width, inner, bias=bias)
    block.linear("ffn_up_shexp", f"{source}.up_proj", width, inner, bias=bias)
    block.linear("ffn_down_shexp", f"{source}.down_proj", inner, width, bias=bias)


def expert_weights(block: Weights, kind: str = "exps", router: str = "ffn_gate_inp") -> dict[str, str]:
    """Tensor names by their roles in `Builder.experts`."""
    names = {role: f"ffn_{role}_{kind}" for role in _ROLES}
    if f"ffn_gate_up_{kind}" in block:
        names = {"gate": f"ffn_gate_up_{kind}", "down": names["down"]}
    return {role: block[name].weight for role, name in {"router": router, **names}.items()}


def routed(hparams: HParams, *, normalize: bool) -> FeedForward:
    """Top-k routing over softmax scores. With `normalize`, the chosen experts' scores add up to 1."""
    return lambda g, x, block, activation: g.experts(
        x, expert_weights(block), activation=activation, used=hparams.count("expert_used_count"), normalize=normalize
    )


def routed_by_keys(hparams: HParams, *, normalize: bool) -> FeedForward:
    """Routing with the file's scoring, groups, scale and router bias. `normalize` is for a file that does not say."""

    def feed_forward(g: Builder, x: Value, block: Weights, activation: str) -> Value:
        names, bias = expert_weights(block), block.prefix + ROUTER_BIAS
        if bias in block.tensors:
            names["bias"] = bias
        gating = hparams.number("expert_gating_func", 0) or (SIGMOID if "bias" in names else SOFTMAX)
        if gating not in (SOFTMAX, SIGMOID):
            raise ModelFileError(f"The model's expert_gating_func is {gating:g}. This variant is not supported.")
        groups, kept = (int(hparams.number(f"expert_group_{key}", 0)) for key in ("count", "used_count"))
        mixed = g.experts(
            x,
            names,
            activation=activation,
            used=hparams.count("expert_used_count"),
            scoring="sigmoid" if gating == SIGMOID else "softmax",
            normalize=hparams.flag("expert_weights_norm", normalize),
            # DeepSeek V2 judges a group by its best expert, and V3 by its best two.
            groups=(groups, kept, 2 if gating == SIGMOID else 1) if groups > 1 else None,
        )
        return g.scale(mixed, hparams.number("expert_weights_scale", 0) or 1.0)

    return feed_forward


def or_dense(experts: FeedForward) -> FeedForward:
    """A block without a router has a gated MLP in their place."""
    return lambda g, x, block, activation: (experts if "ffn_gate_inp" in block else gated)(g, x, block, activation)


def add_with_gated_shared(
    g: Builder, x: Value, normed: Value, block: Weights, activation: str, experts: FeedForward
) -> Value:
    """Add Qwen's shared and routed experts to the residual stream, or a dense block's MLP."""
    if "ffn_gate_inp" not in block:
        return x + gated(g, normed, block, activation)
    # The shared expert is behind a sigmoid gate, so it is a mixture of one, whose score is that gate.
    shared = expert_weights(block, "shexp", router="ffn_gate_inp_shexp")
    x = x + g.experts(normed, shared, activation=activation, used=1, scoring="sigmoid", normalize=False)
    return x + experts(g, normed, block, activation)
