"""The mapping side of rope: a config, as transformers 4 or 5 spells it, to GGUF keys and tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.layout import Layout
from nspeed.convert.rope import DEFAULT_BASE, base_powers, yarn_magnitude
from nspeed.convert.tensors import constant
from nspeed.errors import CheckpointError

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_KNOWN_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL_LENGTH),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "attention_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}


@dataclass(frozen=True)
class _Rope:
    settings: Config
    base: float
    dims: int
    length: int

    @property
    def original_length(self) -> int:
        return self.settings.count(_ORIGINAL_LENGTH, self.length)

    @property
    def stretch(self) -> float:
        return self.settings.positive("factor", self.length / self.original_length)


def _linear(layout: Layout, rope: _Rope) -> None:
    layout.set_keys({"rope.scaling.type": "linear", "rope.scaling.factor": rope.settings.positive("factor")})


def _dynamic(layout: Layout, rope: _Rope) -> None:
    if rope.dims % 2 or rope.dims == 2:
        raise CheckpointError(f"Dynamic rope must turn an even number of values above 2, not {rope.dims}.")
    layout.set_keys({"nspeed.rope.dynamic_factor": rope.settings.positive("factor")})


def _llama3(layout: Layout, rope: _Rope) -> None:
    """Pairs that turn few times in the original length are slowed by the whole factor, and fast ones not at all."""
    factor, few, many = map(rope.settings.positive, ("factor", "low_freq_factor", "high_freq_factor"))
    if many < few:
        rope.settings.refuse("high_freq_factor", "it must not be below low_freq_factor")
    turns = rope.original_length / (2 * math.pi * base_powers(rope.base, rope.dims))
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else (turns > few).astype(np.float32)
    layout.tensors["rope_freqs.weight"] = constant(1 / ((1 - kept) / factor + kept))


def _yarn(layout: Layout, rope: _Rope) -> None:
    settings, usual = rope.settings, yarn_magnitude(rope.stretch)
    layout.set_keys(
        {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": rope.stretch,
            "rope.scaling.original_context_length": rope.original_length,
        }
    )
    for name in ("beta_fast", "beta_slow"):
        if turns := settings.number(name, 0):
            layout.set_keys({f"rope.scaling.yarn_{name}": turns})
    if settings.has("truncate"):
        layout.set_keys({"rope.scaling.yarn_truncate": settings.flag("truncate", True)})
    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    implied = yarn_magnitude(rope.stretch, above) / yarn_magnitude(rope.stretch, below) if above and below else usual
    magnitude = settings.positive("attention_factor", implied)
    if magnitude != usual:
        # llama.cpp's converter writes the first key, but its runtime heeds only the second.
        layout.set_keys({"rope.scaling.yarn_attn_factor": magnitude, "rope.scaling.attn_factor": magnitude / usual})


def _longrope(layout: Layout, rope: _Rope) -> None:
    implied = math.sqrt(1 + math.log(max(rope.stretch, 1), max(rope.original_length, 2)))
    layout.set_keys(
        {
            "rope.scaling.type": "longrope",
            "rope.scaling.original_context_length": rope.original_length,
            "rope.scaling.attn_factor": rope.settings.positive("attention_factor", implied),
        }
    )
    for name in ("long", "short"):
        factors = rope.settings.positives(f"{name}_factor", (rope.dims + 1) // 2)
        layout.tensors[f"rope_factors_{name}.weight"] = constant(factors)


_SCALINGS: dict[str, Callable[[Layout, _Rope], None]] = {
    "default": lambda _layout, _rope: None,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_settings(
    config: Config, *, base_key: str = "rope_theta", share_key: str = "partial_rotary_factor", share: float = 1.0
) -> Config:
    """Gather the settings in transformers 5's spelling. Version 4 kept the base and the share at the top level."""
    section = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    values = {
        **section.values,
        "rope_theta": section.positive("rope_theta", config.positive(base_key, DEFAULT_BASE)),
        "partial_rotary_factor": section.positive("partial_rotary_factor", config.positive(share_key, share)),
    }
    if config.has(_ORIGINAL_LENGTH):
        values[_ORIGINAL_LENGTH] = config.count(_ORIGINAL_LENGTH)
    return Config(values, section.origin if section.values else config.origin)


def whole_head_rope(config: Config) -> Config:
    """The settings, for a family whose code turns every value of a head."""
    settings = rope_settings(config)
    settings.require("partial_rotary_factor", 1.0)
    return settings


def fixed_rope(config: Config, dims: int, head_dim: int) -> Config:
    """The settings, for a family whose config gives only the number of values to turn."""
    # Half a value more, since the share is multiplied out again and rounded down.
    return Config({"rope_theta": DEFAULT_BASE, "partial_rotary_factor": (dims + 0.5) / head_dim}, config.origin)


def map_rope(layout: Layout, settings: Config, head_dim: int, length: int) -> None:
    """Write the context length and everything about rope. `settings` comes from `rope_settings`."""
    kind_key = "rope_type" if settings.has("rope_type") else "type"
    kind = settings.text(kind_key, "default")
    if kind not in _SCALINGS:
        settings.refuse(kind_key, f"nspeed has the rope types {', '.join(_SCALINGS)}")
    for key in settings.values:
        if key not in _KNOWN_KEYS and settings.has(key):
            settings.refuse(key, "nspeed does not know this rope setting")
    base, dims = settings.positive("rope_theta"), int(head_dim * settings.positive("partial_rotary_factor"))
    if base <= 1:
        settings.refuse("rope_theta", "it must be above 1")
    if not 0 < dims + dims % 2 <= head_dim:
        raise CheckpointError(f"{settings.origin} is not valid: rope cannot turn {dims} of a head's {head_dim} values.")
    layout.set_keys({"context_length": length, "rope.freq_base": base, "rope.dimension_count": dims})
    _SCALINGS[kind](layout, _Rope(settings, base, dims, length))
