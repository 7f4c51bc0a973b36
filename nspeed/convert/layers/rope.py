"""RoPE: from a config, as transformers 4 or 5 spells it, to GGUF keys and tensors, and from those to the graph.

The arithmetic is float32, in transformers' order, since a frequency's rounding error grows with the position.
"""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers.attention import Qkv
from nspeed.convert.tensor_map import TensorMap
from nspeed.convert.tensors import constant
from nspeed.errors import CheckpointError, ModelFileError
from nspeed.formats.source import Floats
from nspeed.ir import Builder, Value
from nspeed.utils.typed_values import INTEGER, ValueType

log = logging.getLogger("nspeed")

DEFAULT_BASE = 10000.0
ORIGINAL_LENGTH_KEY = "rope.scaling.original_context_length"
_SLIDING_BASE = "rope.freq_base_swa"
_SECTIONS = ("rope_parameters", "rope_scaling")
_MROPE_KEY = "rope.dimension_sections"
_MROPE_SETTING = INTEGER.where(lambda pairs: 0 <= pairs < 2**31).list_of(3, "whole numbers")
_MROPE_STORED: ValueType[NDArray[np.integer]] = ValueType(
    "a list of 4 whole numbers",
    lambda value: isinstance(value, np.ndarray) and value.shape == (4,) and value.dtype.kind in "iu",
    np.asarray,
)
_PARTIAL = "partial_rotary_factor"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_KNOWN_KEYS = {
    *("rope_type", "rope_theta", _PARTIAL, "factor", _ORIGINAL_LENGTH),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "attention_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}


def base_powers(base: float, dims: int) -> Floats:
    """base ** (2i / dims): the reciprocals of the unscaled frequencies."""
    exponents = np.arange(0, dims, 2, dtype=np.float32) / dims
    # NumPy's float32 power varies by instruction set. Rounding a float64 one gives every machine the same file.
    return np.power(float(np.float32(base)), exponents, dtype=np.float64).astype(np.float32)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1.0))


@dataclass(frozen=True)
class _RopeConfig:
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


def _linear(tensor_map: TensorMap, rope: _RopeConfig) -> None:
    tensor_map.set_keys({"rope.scaling.type": "linear", "rope.scaling.factor": rope.settings.positive("factor")})
    tensor_map.set_keys({ORIGINAL_LENGTH_KEY: rope.length})


def _dynamic(tensor_map: TensorMap, rope: _RopeConfig) -> None:
    if rope.dims % 2 or rope.dims == 2:
        rope.settings.refuse("rope_type", f"that must turn an even number of values above 2, not {rope.dims}")
    tensor_map.set_keys({"nspeed.rope.dynamic_factor": rope.settings.positive("factor")})


def _llama3(tensor_map: TensorMap, rope: _RopeConfig) -> None:
    """Llama 3 divides the low frequencies by the whole factor, keeps the high ones, and blends those between."""
    factor, low, high = map(rope.settings.positive, ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        rope.settings.refuse("high_freq_factor", "it must not be below low_freq_factor")
    rotations = rope.original_length / (2 * math.pi * base_powers(rope.base, rope.dims))
    kept = np.clip((rotations - low) / (high - low), 0, 1) if high > low else (rotations > low).astype(np.float32)
    tensor_map["rope_freqs.weight"] = constant(1 / ((1 - kept) / factor + kept))


def _yarn(tensor_map: TensorMap, rope: _RopeConfig) -> None:
    settings, usual = rope.settings, yarn_magnitude(rope.stretch)
    tensor_map.set_keys(
        {"rope.scaling.type": "yarn", "rope.scaling.factor": rope.stretch, ORIGINAL_LENGTH_KEY: rope.original_length}
    )
    for name in ("beta_fast", "beta_slow"):
        if turns := settings.number(name, 0):
            tensor_map.set_keys({f"rope.scaling.yarn_{name}": turns})
    if "truncate" in settings.values:
        tensor_map.set_keys({"rope.scaling.yarn_truncate": settings.flag("truncate", True)})
    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    implied = yarn_magnitude(rope.stretch, above) / yarn_magnitude(rope.stretch, below) if above and below else usual
    magnitude = settings.positive("attention_factor", implied)
    if magnitude != usual:
        tensor_map.set_keys({"rope.scaling.attn_factor": magnitude / usual})


def _longrope(tensor_map: TensorMap, rope: _RopeConfig) -> None:
    implied = math.sqrt(1 + math.log(max(rope.stretch, 1), max(rope.original_length, 2)))
    tensor_map.set_keys(
        {
            "rope.scaling.type": "longrope",
            ORIGINAL_LENGTH_KEY: rope.original_length,
            "rope.scaling.attn_factor": rope.settings.positive("attention_factor", implied),
        }
    )
    for name in ("long", "short"):
        factors = rope.settings.positives(f"{name}_factor", (rope.dims + 1) // 2)
        tensor_map[f"rope_factors_{name}.weight"] = constant(factors)


_SCALINGS: dict[str, Callable[[TensorMap, _RopeConfig], None]] = {
    "default": lambda _tensor_map, _rope: None,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _section(config: Config, key: str, layer_type: str | None) -> Config:
    """One of `_SECTIONS`, with its type under `rope_type`. A `type` beside that is dropped if it names no scaling."""
    section = config.section(key) if config.values.get(key) else config.only()
    nested = [kind for kind in ("full_attention", "sliding_attention") if section.has(kind)]
    if nested and not layer_type:
        section.refuse(nested[0], "this model has one RoPE for all layers")
    # A flat `rope_scaling` is for the layers that see everything. transformers ignores flat `rope_parameters` here.
    if layer_type and (nested or (key, layer_type) != ("rope_scaling", "full_attention")):
        section = section.section(layer_type)
    names = {name: section.text(name) for name in ("rope_type", "type") if section.has(name)}
    if "rope_type" in names and names.get("type") not in _SCALINGS:
        return section.without("type")
    return section.merged(section.only("type").with_aliases(type="rope_type")).without("type")


def _merged(parameters: Config, scaling: Config, outside: Config, defaults: Mapping[str, float]) -> Config:
    """Join transformers 5's section, version 4's, and the settings that version 4 kept outside of it."""
    if scaling.has("rope_type") and parameters.values.get("rope_type") == "default":
        parameters = parameters.without("rope_type")  # transformers 5 writes it wherever there is no scaling.
    first, *others = [section for section in (scaling, parameters) if section.values] or [outside.only()]
    settings = functools.reduce(Config.merged, others, first)
    # Tools write the default outside the section whatever is inside it, so that does not count as a conflict.
    stale = [key for key, value in defaults.items() if settings.has(key) and outside.values.get(key) == value]
    if settings.values.get("rope_type") not in ("llama3", "yarn", "longrope"):
        stale.append(_ORIGINAL_LENGTH)
    settings = settings.merged(outside.only(*defaults, _ORIGINAL_LENGTH).without(*stale))
    return (settings if settings.has("rope_theta") else settings.without("rope_theta")).with_defaults(**defaults)


def read_settings(
    config: Config,
    *,
    base_key: str = "rope_theta",
    partial_key: str = _PARTIAL,
    base: float = DEFAULT_BASE,
    partial: float = 1.0,
    layer_type: str | None = None,
) -> Config:
    """Gather the settings in transformers 5's spelling. `base` and `partial` are the family's defaults.

    `layer_type` picks one of two RoPEs, in a family that has another for its sliding-window layers.
    """
    parameters, scaling = (_section(config, key, layer_type) for key in _SECTIONS)
    outside = config.only(base_key, partial_key, _ORIGINAL_LENGTH)
    if base_key != "rope_theta":
        outside = outside.with_aliases(**{base_key: "rope_theta", partial_key: _PARTIAL})
    return _merged(parameters, scaling, outside, {"rope_theta": base, _PARTIAL: partial})


def whole_head_settings(config: Config, *, base: float = DEFAULT_BASE, layer_type: str | None = None) -> Config:
    """The settings, for a family whose code rotates every dimension of a head."""
    settings = read_settings(config, base=base, layer_type=layer_type)
    # Without scaling, transformers ignores partial_rotary_factor. With scaling it fails, and remote code may use it.
    if settings.text("rope_type", "default") != "default" or config.has("auto_map"):
        settings.require(_PARTIAL, 1.0)
    return settings.without(_PARTIAL)


def fixed_settings(config: Config, dims: int, head_dim: int) -> Config:
    """The settings, for a family whose config gives only the number of rotary dimensions."""
    # Half a dimension more, since the factor is multiplied out again and rounded down.
    return Config({"rope_theta": DEFAULT_BASE, _PARTIAL: (dims + 0.5) / head_dim}, config.origin)


def map_rope(tensor_map: TensorMap, settings: Config, head_dim: int, length: int) -> None:
    """Write the context length and everything about RoPE. `settings` comes from `read_settings`."""
    kind = settings.text("rope_type", "default")
    if kind not in _SCALINGS:
        settings.refuse("rope_type", f"nspeed has the RoPE types {', '.join(_SCALINGS)}")
    if unknown := [key for key in settings.values if key not in _KNOWN_KEYS and settings.has(key)]:
        log.warning("transformers ignores the RoPE settings %.200s, and so does nspeed.", unknown)
    base, dims = settings.positive("rope_theta"), int(head_dim * settings.positive(_PARTIAL, 1.0))
    if base <= 1:
        settings.refuse("rope_theta", "it must be above 1")
    if not 0 < dims + dims % 2 <= head_dim:
        raise CheckpointError(f"{settings.origin} is not valid: RoPE cannot turn {dims} of a head's {head_dim} values.")
    tensor_map.set_keys({"context_length": length, "rope.freq_base": base, "rope.dimension_count": dims})
    _SCALINGS[kind](tensor_map, _RopeConfig(settings, base, dims, length))


def map_sections(tensor_map: TensorMap, settings: Config, usual: Sequence[int]) -> Config:
    """M-RoPE: how many pairs turn with a token's time, row and column. Returns the other settings, for `map_rope`."""
    sections = settings.get("mrope_section", _MROPE_SETTING, list(usual))
    tensor_map.set_keys({_MROPE_KEY: np.array([*sections, 0], np.int32)})
    return settings.without("mrope_section", "mrope_interleaved")


def map_sliding_rope(tensor_map: TensorMap, settings: Config) -> None:
    """The RoPE of the sliding-window layers, where they have their own. GGUF has a key only for its base."""
    settings.require("rope_type", "default")
    tensor_map.set_keys({_SLIDING_BASE: settings.positive("rope_theta")})


def map_proportional_rope(tensor_map: TensorMap, settings: Config, head_dim: int, length: int) -> None:
    """p-RoPE has the frequencies of a whole head, of which all but the highest are zero."""
    pairs, turning = head_dim // 2, int(settings.positive(_PARTIAL, 1.0) * head_dim // 2)
    if turning > pairs:
        settings.refuse(_PARTIAL, "it must not be above 1")
    map_rope(tensor_map, settings.without("rope_type", _PARTIAL), head_dim, length)
    # GGUF holds divisors, so one that leaves nothing of a frequency stands for zero.
    divisors = [settings.positive("factor", 1.0)] * turning + [1e30] * (pairs - turning)
    tensor_map["rope_freqs.weight"] = constant(divisors)


def _kind(hparams: HParams) -> str:
    return hparams.text("rope.scaling.type", "linear")


def scaling_factor(hparams: HParams) -> float:
    if _kind(hparams) == "none":
        return 1.0
    return hparams.number("rope.scaling.factor", hparams.number("rope.scale_linear", 1.0)) or 1.0


def original_length(hparams: HParams) -> int:
    return hparams.count(ORIGINAL_LENGTH_KEY if hparams.number(ORIGINAL_LENGTH_KEY, 0) else "context_length")


def _yarn_frequencies(hparams: HParams, base: float, dims: int) -> Floats:
    """YaRN keeps the high frequencies, interpolates the low ones, and blends those between."""

    def correction_dim(rotations: float) -> float:
        return dims * math.log(original_length(hparams) / (rotations * 2 * math.pi)) / (2 * math.log(base))

    first = correction_dim(hparams.positive("rope.scaling.yarn_beta_fast", 32.0))
    last = correction_dim(hparams.positive("rope.scaling.yarn_beta_slow", 1.0))
    if hparams.flag("rope.scaling.yarn_truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    powers = base_powers(base, dims)
    kept = 1 - np.clip((np.arange(len(powers), dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    blend: Floats = 1 / (scaling_factor(hparams) * powers) * (1 - kept) + 1 / powers * kept
    return blend


def _divisors(weights: Weights, name: str, powers: Floats) -> Floats:
    values = weights.fold(name, len(powers))
    if not (values > 0).all():
        raise ModelFileError(f"The tensor {name}.weight holds {values.min():g}, and RoPE's factors must be positive.")
    return values


def rotary_dims(hparams: HParams) -> int:
    dims = hparams.count("rope.dimension_count", hparams.head_dim)
    if dims > hparams.head_dim:
        raise ModelFileError(f"The model's rope.dimension_count is {dims}, and its heads are {hparams.head_dim} wide.")
    return dims


def rope_magnitude(hparams: HParams) -> float:
    """What multiplies the cosines and sines. As in llama.cpp, `attn_factor` comes on top of YaRN's own."""
    usual = yarn_magnitude(scaling_factor(hparams)) if _kind(hparams) == "yarn" else 1.0
    return hparams.number("rope.scaling.attn_factor", 1.0) * usual


def interleaved_axes(hparams: HParams, usual: Sequence[int]) -> list[int]:
    """For M-RoPE, the coordinate of each pair. They take turns, and time gets those that rows and columns leave."""
    sections = hparams.get(_MROPE_KEY, _MROPE_STORED) if hparams.has(_MROPE_KEY) else usual
    return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range((rotary_dims(hparams) + 1) // 2)]


def rope_angles(
    g: Builder,
    hparams: HParams,
    weights: Weights,
    *,
    base: float | None = None,
    magnitude: float | None = None,
    axes: Sequence[int] | None = None,
) -> Value:
    """`base` and `magnitude` stand in for those of the file's keys. `axes` are M-RoPE's."""
    kind, dims = _kind(hparams), rotary_dims(hparams)
    base = hparams.positive("rope.freq_base", DEFAULT_BASE) if base is None else base
    magnitude = rope_magnitude(hparams) if magnitude is None else magnitude
    powers, angles = base_powers(base, dims), functools.partial(g.rope_angles, magnitude=magnitude, axes=axes)
    if kind == "longrope" or "rope_factors_long" in weights:
        short, long = (
            1 / (_divisors(weights, f"rope_factors_{name}", powers) * powers) / scaling_factor(hparams)
            for name in ("short", "long")
        )
        return angles(short.tolist(), long_after=original_length(hparams), long_frequencies=long.tolist())
    if kind == "yarn":
        frequencies = _yarn_frequencies(hparams, base, dims)
    elif kind in ("none", "linear"):
        frequencies = np.divide(1 / powers, scaling_factor(hparams), dtype=np.float32)
    else:
        raise ModelFileError(f"The model's RoPE scaling, {kind!r}, is not supported.")
    if "rope_freqs" in weights:
        frequencies = frequencies / _divisors(weights, "rope_freqs", powers)
    if hparams.has("nspeed.rope.dynamic_factor"):
        factor, length = hparams.number("nspeed.rope.dynamic_factor"), hparams.count("context_length")
        return angles(frequencies.tolist(), long_after=length, dynamic_factor=factor)
    return angles(frequencies.tolist())


def sliding_angles(g: Builder, hparams: HParams, base: float) -> Value:
    """The unscaled RoPE of the sliding-window layers. `base` is for a file that gives them none."""
    return g.rope_angles((1 / base_powers(hparams.positive(_SLIDING_BASE, base), rotary_dims(hparams))).tolist())


def apply(g: Builder, qkv: Qkv, angles: Value, hparams: HParams, *, interleaved: bool) -> Qkv:
    """Rotate Q and K, in neighbouring pairs if `interleaved` (GPT-J's style), or else in halves (NeoX's)."""
    q, k = (g.rope(x, angles, head_dim=hparams.head_dim, interleaved=interleaved) for x in (qkv.q, qkv.k))
    return Qkv(q, k, qkv.v)


def context_length(hparams: HParams) -> int:
    """The longest sequence: the stated one, or more if the file says which length its RoPE stretches."""
    factor = scaling_factor(hparams) if hparams.number(ORIGINAL_LENGTH_KEY, 0) else 1
    stretch = hparams.number("nspeed.rope.dynamic_factor", factor)
    return min(max(hparams.count("context_length"), round(original_length(hparams) * stretch)), 2**31 - 1)
