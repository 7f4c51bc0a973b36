"""The ops that work on each token's row by itself. docs/file-format.md states their arithmetic."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nspeed.formats.source import Floats
from nspeed.tools.onnx.builder import FLOAT, Builder, Operand

ACTIVATIONS: Mapping[str, Callable[[Builder, str], str]] = {
    "gelu": lambda g, x: g("Gelu", x),
    "gelu_tanh": lambda g, x: g("Gelu", x, approximate="tanh"),
    "quick_gelu": lambda g, x: g("Mul", x, g("Sigmoid", g("Mul", x, 1.702))),
    "relu": lambda g, x: g("Relu", x),
    "relu2": lambda g, x: g("Mul", x, g("Relu", x)),
    "sigmoid": lambda g, x: g("Sigmoid", x),
    "silu": lambda g, x: g("Mul", x, g("Sigmoid", x)),
    "tanh": lambda g, x: g("Tanh", x),
}


def softcap(g: Builder, x: str, limit: float) -> str:
    return g("Mul", g("Tanh", g("Div", x, float(limit))), float(limit))


def norm(g: Builder, x: str, width: int, weight: Floats, bias: Floats | None, attrs: Mapping[str, Any]) -> str:
    size, eps = attrs.get("head_dim", width), float(attrs["eps"])
    if size == width and attrs["center"]:
        return g("LayerNormalization", x, weight, *([] if bias is None else [bias]), epsilon=eps)
    if size != width:
        x = g("Reshape", x, [-1, width // size, size])
        weight, bias = weight.reshape(-1, size), None if bias is None else bias.reshape(-1, size)
    if attrs["center"]:
        x = g("Sub", x, g("ReduceMean", x, [-1]))
    x = g("Mul", g("Div", x, g("Sqrt", g("Add", g("ReduceMean", g("Pow", x, 2.0), [-1]), eps))), weight)
    x = x if bias is None else g("Add", x, bias)
    return x if size == width else g("Reshape", x, [-1, width])


def rope_angles(g: Builder, positions: str, lengths: Callable[[], str], attrs: Mapping[str, Any]) -> str:
    usual = np.array(attrs["frequencies"], np.float32)
    frequencies: Operand = usual
    if limit := attrs.get("long_after"):
        long: Operand = np.array(attrs.get("long_frequencies", ()), np.float32)
        if not attrs.get("long_frequencies"):
            factor = float(attrs.get("dynamic_factor", 0))
            stretch = g("Sub", g("Mul", g("Max", lengths(), float(limit)), factor / limit), factor - 1)
            long = g("Mul", usual, g("Pow", stretch, -np.linspace(0, 1, len(usual), dtype=np.float32)))
        frequencies = g("Where", g("Greater", lengths(), float(limit)), long, usual)
    angles = g("Mul", g("Unsqueeze", g("Cast", positions, to=FLOAT), [1]), frequencies)
    return g("Mul", g("Concat", g("Cos", angles), g("Sin", angles), axis=1), float(attrs["magnitude"]))


def rope(g: Builder, x: str, angles: str, widths: list[int], attrs: Mapping[str, Any]) -> str:
    size, turned = attrs["head_dim"], widths[1]
    heads, pairs = g("Reshape", x, [-1, widths[0] // size, size]), turned // 2
    cosines, sines = g.several("Split", 2, g("Unsqueeze", angles, [1]), axis=2, num_outputs=2)
    runs = ((0, turned, 2), (1, turned, 2)) if attrs["interleaved"] else ((0, pairs), (pairs, turned))
    first, second = (g.columns(heads, *run) for run in runs)
    parts = [
        g("Sub", g("Mul", first, cosines), g("Mul", second, sines)),
        g("Add", g("Mul", second, cosines), g("Mul", first, sines)),
    ]
    if attrs["interleaved"]:
        parts = [g("Reshape", g("Concat", *(g("Unsqueeze", part, [3]) for part in parts), axis=3), [0, 0, turned])]
    if turned < size:
        parts.append(g.columns(heads, turned, size))
    return g("Reshape", g("Concat", *parts, axis=2), [-1, widths[0]])
