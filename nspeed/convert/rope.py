"""The build side of rope: GGUF keys and tensors to the graph's frequencies.

The arithmetic is float32, in transformers' order, since a frequency's rounding error grows with the position.
"""

import math

import numpy as np

from nspeed.convert.shape import Shape, Weights
from nspeed.errors import ModelFileError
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


def _kind(shape: Shape) -> str:
    return shape.text("rope.scaling.type", "linear")


def scaling_factor(shape: Shape) -> float:
    if _kind(shape) == "none":
        return 1.0
    return shape.number("rope.scaling.factor", shape.number("rope.scale_linear", 1.0)) or 1.0


def _original_length(shape: Shape) -> int:
    return shape.count(ORIGINAL_LENGTH_KEY if shape.number(ORIGINAL_LENGTH_KEY, 0) else "context_length")


def _yarn_frequencies(shape: Shape, base: float, dims: int) -> Floats:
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


def rotary_dims(shape: Shape) -> int:
    dims = shape.count("rope.dimension_count", shape.head_dim)
    if dims > shape.head_dim:
        raise ModelFileError(f"The model's rope.dimension_count is {dims}, and its heads are {shape.head_dim} wide.")
    return dims


def rope_magnitude(shape: Shape) -> float:
    """What multiplies the cosines and sines. As in llama.cpp, `attn_factor` comes on top of YaRN's own."""
    usual = yarn_magnitude(scaling_factor(shape)) if _kind(shape) == "yarn" else 1.0
    return shape.number("rope.scaling.attn_factor", 1.0) * usual


def rope_angles(
    g: Builder, shape: Shape, weights: Weights, *, base: float | None = None, magnitude: float | None = None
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


def context_length(shape: Shape) -> int:
    """The longest sequence: the stated one, or more if the file says which length its RoPE stretches."""
    stretch = shape.number(
        "nspeed.rope.dynamic_factor", scaling_factor(shape) if shape.number(ORIGINAL_LENGTH_KEY, 0) else 1
    )
    return min(max(shape.count("context_length"), round(_original_length(shape) * stretch)), 2**31 - 1)
