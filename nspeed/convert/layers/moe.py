"""Mixtures of experts: their GGUF keys, the ways in which checkpoints store them, and their part of the graph."""

from dataclasses import dataclass

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.tensor_map import AnyOf, Layers, Source, Stack, TensorMap
from nspeed.convert.tensors import rows_of_each
from nspeed.errors import CheckpointError
from nspeed.ir import Builder, Value

_ROLES = ("gate", "up", "down")
_MAX_EXPERTS = 4096  # Far beyond any model, and it keeps a mistyped count from filling memory.


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    inner: int


def map_experts(layout: TensorMap, config: Config, count: int, used: int, width: int, inner: int) -> Experts:
    if count > _MAX_EXPERTS:
        raise CheckpointError(f"The config asks for {count} experts, and the limit is {_MAX_EXPERTS}.")
    if used > count:
        config.refuse("num_experts_per_tok", f"the model has only {count} experts")
    layout.set_keys({"expert_count": count, "expert_used_count": used})
    return Experts(count, width, inner)


def router_layer(block: Layers, experts: Experts, *sources: str) -> None:
    """The router, which may go by any name in `sources`."""
    options = (Source(f"{block.source_prefix}{name}.weight", (experts.count, experts.width)) for name in sources)
    block.tensors[f"{block.gguf_prefix}ffn_gate_inp.weight"] = AnyOf(tuple(options))


def expert_layers(
    block: Layers,
    experts: Experts,
    *,
    separate: tuple[str, str, str] | None = (
        "mlp.experts.{}.gate_proj",
        "mlp.experts.{}.up_proj",
        "mlp.experts.{}.down_proj",
    ),
    joint: tuple[tuple[str, str], ...] = (("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),),
) -> None:
    """The gate, up and down matrices of all experts.

    Publishers mostly save them as `separate` layers, with the expert's number for {}. transformers 5 keeps two `joint`
    tensors, the first of which has each expert's gate rows and then its up rows.
    """
    count, width, inner, prefix = experts.count, experts.width, experts.inner, block.source_prefix
    for index, role in enumerate(_ROLES):
        options: list[Source | Stack] = []
        if separate:
            shape = (width, inner) if role == "down" else (inner, width)
            options.append(
                Stack(tuple(Source(f"{prefix}{separate[index].format(n)}.weight", shape) for n in range(count)))
            )
        for gate_up, down in joint:
            if role == "down":
                options.append(Source(prefix + down, (count, width, inner)))
            else:
                options.append(
                    Source(prefix + gate_up, (count, 2 * inner, width), rows_of_each(count, index * inner, inner))
                )
        block.tensors[f"{block.gguf_prefix}ffn_{role}_exps.weight"] = AnyOf(tuple(options))


def shared_expert_layers(block: Layers, source: str, width: int, inner: int, *, bias: bool = False) -> None:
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


def routed_mlp(g: Builder, x: Value, block: Weights, shape: HParams, *, normalize: bool) -> Value:
    """The experts that a softmax scores best. With `normalize`, their scores are made to add up to 1."""
    activation = shape.text("nspeed.activation", "silu")
    return g.experts(
        x, expert_weights(block), activation=activation, used=shape.count("expert_used_count"), normalize=normalize
    )
