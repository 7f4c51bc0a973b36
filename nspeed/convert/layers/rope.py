"""RoPE: from a config, as transformers 4 or 5 spells it, to GGUF keys and tensors, and from those to the graph.

The arithmetic is float32, in transformers' order, since a frequency's rounding error grows with the position.
"""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import constant
from nspeed.errors import CheckpointError, ModelFileError
from nspeed.formats.source import Floats
from nspeed.ir import Builder, Value

DEFAULT_BASE = 10000.0
ORIGINAL_LENGTH_KEY = "rope.scaling.original_context_length"


def base_powers(base: float, dims: int) -> Floats:
    """base ** (2i / dims): the reciprocals of the unscaled frequencies."""
    exponents = np.arange(0, dims, 2, dtype=np.float32) / dims
    # NumPy's float32 power varies by instruction set. Rounding a float64 one gives every machine the same file.
    return np.power(float(np.float32(base)), exponents, dtype=np.float64).astype(np.float32)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1.0))


def _kind(shape: HParams) -> str:
    return shape.text("rope.scaling.type", "linear")


def scaling_factor(shape: HParams) -> float:
    if _kind(shape) == "none":
        return 1.0
    return shape.number("rope.scaling.factor", shape.number("rope.scale_linear", 1.0)) or 1.0


def _original_length(shape: HParams) -> int:
    return shape.count(ORIGINAL_LENGTH_KEY if shape.number(ORIGINAL_LENGTH_KEY, 0) else "context_length")


def _yarn_frequencies(shape: HParams, base: float, dims: int) -> Floats:
    """Fast pairs keep their frequency, slow ones are stretched, and those between get a blend."""

    def pair_that_turns(times: float) -> float:
        return dims * math.log(_original_length(shape) / (times * 2 * math.pi)) / (2 * math.log(base))

    first = pair_that_turns(shape.positive("rope.scaling.yarn_beta_fast", 32.0))
    last = pair_that_turns(shape.positive("rope.scaling.yarn_beta_slow", 1.0))
    if shape.flag("rope.scaling.yarn_truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    powers = base_powers(base, dims)
    kept = 1 - np.clip((np.arange(len(powers), dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    blend: Floats = 1 / (scaling_factor(shape) * powers) * (1 - kept) + 1 / powers * kept
    return blend


def _divisors(weights: Weights, name: str, powers: Floats) -> Floats:
    values = weights.fold(name, len(powers))
    if not (values > 0).all():
        raise ModelFileError(f"The tensor {name}.weight holds {values.min():g}, and rope's factors must be positive.")
    return values


def rotary_dims(shape: HParams) -> int:
    dims = shape.count("rope.dimension_count", shape.head_dim)
    if dims > shape.head_dim:
        raise ModelFileError(f"The model's rope.dimension_count is {dims}, and its heads are {shape.head_dim} wide.")
    return dims


def rope_magnitude(shape: HParams) -> float:
    """What multiplies the cosines and sines. As in llama.cpp, `attn_factor` comes on top of YaRN's own."""
    usual = yarn_magnitude(scaling_factor(shape)) if _kind(shape) == "yarn" else 1.0
    return shape.number("rope.scaling.attn_factor", 1.0) * usual


def rope_angles(
    g: Builder, shape: HParams, weights: Weights, *, base: float | None = None, magnitude: float | None = None
) -> Value:
    """`base` and `magnitude` stand in for those of the file's keys."""
    kind, dims = _kind(shape), rotary_dims(shape)
    base = shape.positive("rope.freq_base", DEFAULT_BASE) if base is None else base
    magnitude = rope_magnitude(shape) if magnitude is None else magnitude
    powers = base_powers(base, dims)
    if kind == "longrope" or "rope_factors_long" in weights:
        short, long = (
            1 / (_divisors(weights, f"rope_factors_{name}", powers) * powers) / scaling_factor(shape)
            for name in ("short", "long")
        )
        return g.rope_angles(
            short.tolist(), magnitude=magnitude, long_after=_original_length(shape), long_frequencies=long.tolist()
        )
    if kind == "yarn":
        frequencies = _yarn_frequencies(shape, base, dims)
    elif kind in ("none", "linear"):
        frequencies = np.divide(1 / powers, scaling_factor(shape), dtype=np.float32)
    else:
        raise ModelFileError(f"The model's rope scaling, {kind!r}, is not supported.")
    if "rope_freqs" in weights:
        frequencies = frequencies / _divisors(weights, "rope_freqs", powers)
    if shape.has("nspeed.rope.dynamic_factor"):
        factor, length = shape.number("nspeed.rope.dynamic_factor"), shape.count("context_length")
        return g.rope_angles(frequencies.tolist(), magnitude=magnitude, long_after=length, dynamic_factor=factor)
    return g.rope_angles(frequencies.tolist(), magnitude=magnitude)


def context_length(shape: HParams) -> int:
    """The longest sequence: the stated one, or more if the file says which length its RoPE stretches."""
    stretch = shape.number(
        "nspeed.rope.dynamic_factor", scaling_factor(shape) if shape.number(ORIGINAL_LENGTH_KEY, 0) else 1
    )
    return min(max(shape.count("context_length"), round(_original_length(shape) * stretch)), 2**31 - 1)


logger = logging.getLogger("nspeed")

_SECTIONS = ("rope_parameters", "rope_scaling")
_SHARE = "partial_rotary_factor"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_KNOWN_KEYS = {
    *("rope_type", "rope_theta", _SHARE, "factor", _ORIGINAL_LENGTH),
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


def _linear(layout: TensorMap, rope: _Rope) -> None:
    layout.set_keys({"rope.scaling.type": "linear", "rope.scaling.factor": rope.settings.positive("factor")})
    layout.set_keys({ORIGINAL_LENGTH_KEY: rope.length})


def _dynamic(layout: TensorMap, rope: _Rope) -> None:
    if rope.dims % 2 or rope.dims == 2:
        rope.settings.refuse("rope_type", f"that must turn an even number of values above 2, not {rope.dims}")
    layout.set_keys({"nspeed.rope.dynamic_factor": rope.settings.positive("factor")})


def _llama3(layout: TensorMap, rope: _Rope) -> None:
    """Pairs that turn few times in the original length are slowed by the whole factor, and fast ones not at all."""
    factor, few, many = map(rope.settings.positive, ("factor", "low_freq_factor", "high_freq_factor"))
    if many < few:
        rope.settings.refuse("high_freq_factor", "it must not be below low_freq_factor")
    turns = rope.original_length / (2 * math.pi * base_powers(rope.base, rope.dims))
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else (turns > few).astype(np.float32)
    layout.tensors["rope_freqs.weight"] = constant(1 / ((1 - kept) / factor + kept))


def _yarn(layout: TensorMap, rope: _Rope) -> None:
    settings, usual = rope.settings, yarn_magnitude(rope.stretch)
    layout.set_keys(
        {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": rope.stretch,
            ORIGINAL_LENGTH_KEY: rope.original_length,
        }
    )
    for name in ("beta_fast", "beta_slow"):
        if turns := settings.number(name, 0):
            layout.set_keys({f"rope.scaling.yarn_{name}": turns})
    if "truncate" in settings.values:
        layout.set_keys({"rope.scaling.yarn_truncate": settings.flag("truncate", True)})
    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    implied = yarn_magnitude(rope.stretch, above) / yarn_magnitude(rope.stretch, below) if above and below else usual
    magnitude = settings.positive("attention_factor", implied)
    if magnitude != usual:
        layout.set_keys({"rope.scaling.attn_factor": magnitude / usual})


def _longrope(layout: TensorMap, rope: _Rope) -> None:
    implied = math.sqrt(1 + math.log(max(rope.stretch, 1), max(rope.original_length, 2)))
    layout.set_keys(
        {
            "rope.scaling.type": "longrope",
            ORIGINAL_LENGTH_KEY: rope.original_length,
            "rope.scaling.attn_factor": rope.settings.positive("attention_factor", implied),
        }
    )
    for name in ("long", "short"):
        factors = rope.settings.positives(f"{name}_factor", (rope.dims + 1) // 2)
        layout.tensors[f"rope_factors_{name}.weight"] = constant(factors)


_SCALINGS: dict[str, Callable[[TensorMap, _Rope], None]] = {
    "default": lambda _layout, _rope: None,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _section(config: Config, key: str, layer_type: str | None, synonyms: Mapping[str, str]) -> Config:
    """A section with its type under `rope_type` alone. Beside that, a `type` that names no scaling is left over."""
    section = config.section(key) if config.values.get(key) else config.only()
    nested = [kind for kind in ("full_attention", "sliding_attention") if section.has(kind)]
    if nested and not layer_type:
        section.refuse(nested[0], "this model has one RoPE for all layers")
    # A flat `rope_scaling` is for the layers that see everything. transformers ignores flat `rope_parameters` here.
    if layer_type and (nested or (key, layer_type) != ("rope_scaling", "full_attention")):
        section = section.section(layer_type)
    names = {name: section.text(name) for name in ("rope_type", "type") if section.has(name)}
    section = replace(section, values={**section.values, **{k: synonyms.get(v, v) for k, v in names.items()}})
    if section.has("rope_type") and section.values.get("type") not in _SCALINGS:
        return section.without("type")
    return section.merged(section.only("type").with_aliases(type="rope_type")).without("type")


def _merged(parameters: Config, scaling: Config, outside: Config, defaults: Mapping[str, float]) -> Config:
    """Join transformers 5's section, version 4's, and the settings that version 4 kept outside of it."""
    if scaling.has("rope_type") and parameters.values.get("rope_type") == "default":
        parameters = parameters.without("rope_type")  # transformers 5 writes it wherever there is no scaling.
    first, *others = [section for section in (scaling, parameters) if section.values] or [outside.only()]
    settings = functools.reduce(Config.merged, others, first)
    # Tools write a default outside the section without looking into it, so that is no second opinion.
    stale = [key for key, value in defaults.items() if settings.has(key) and outside.values.get(key) == value]
    if settings.values.get("rope_type") not in ("llama3", "yarn", "longrope"):
        stale.append(_ORIGINAL_LENGTH)
    settings = settings.merged(outside.only(*defaults, _ORIGINAL_LENGTH).without(*stale))
    return (settings if settings.has("rope_theta") else settings.without("rope_theta")).with_defaults(**defaults)


def rope_settings(
    config: Config,
    *,
    base_key: str = "rope_theta",
    share_key: str = _SHARE,
    base: float = DEFAULT_BASE,
    share: float = 1.0,
    layer_type: str | None = None,
    synonyms: Mapping[str, str] | None = None,
) -> Config:
    """Gather the settings in transformers 5's spelling. `base` and `share` are the family's defaults.

    `layer_type` picks one of a family's two RoPEs, and `synonyms` are its other names for RoPE types.
    """
    parameters, scaling = (_section(config, key, layer_type, synonyms or {}) for key in _SECTIONS)
    outside = config.only(base_key, share_key, _ORIGINAL_LENGTH)
    if base_key != "rope_theta":
        outside = outside.with_aliases(**{base_key: "rope_theta", share_key: _SHARE})
    return _merged(parameters, scaling, outside, {"rope_theta": base, _SHARE: share})


def whole_head_rope(config: Config, *, base: float = DEFAULT_BASE, layer_type: str | None = None) -> Config:
    """The settings, for a family whose code turns every value of a head."""
    settings = rope_settings(config, base=base, layer_type=layer_type)
    # Without scaling, transformers ignores the share. With it, it fails, and a checkpoint's own code may heed it.
    if settings.text("rope_type", "default") != "default" or config.has("auto_map"):
        settings.require(_SHARE, 1.0)
    return settings.without(_SHARE)


def fixed_rope(config: Config, dims: int, head_dim: int) -> Config:
    """The settings, for a family whose config gives only the number of values to turn."""
    # Half a value more, since the share is multiplied out again and rounded down.
    return Config({"rope_theta": DEFAULT_BASE, _SHARE: (dims + 0.5) / head_dim}, config.origin)


def map_rope(layout: TensorMap, settings: Config, head_dim: int, length: int) -> None:
    """Write the context length and everything about rope. `settings` comes from `rope_settings`."""
    kind = settings.text("rope_type", "default")
    if kind not in _SCALINGS:
        settings.refuse("rope_type", f"nspeed has the rope types {', '.join(_SCALINGS)}")
    if unknown := [key for key in settings.values if key not in _KNOWN_KEYS and settings.has(key)]:
        logger.warning("transformers ignores the RoPE settings %.200s, and so does nspeed.", unknown)
    base, dims = settings.positive("rope_theta"), int(head_dim * settings.positive(_SHARE, 1.0))
    if base <= 1:
        settings.refuse("rope_theta", "it must be above 1")
    if not 0 < dims + dims % 2 <= head_dim:
        raise CheckpointError(f"{settings.origin} is not valid: rope cannot turn {dims} of a head's {head_dim} values.")
    layout.set_keys({"context_length": length, "rope.freq_base": base, "rope.dimension_count": dims})
    _SCALINGS[kind](layout, _Rope(settings, base, dims, length))
