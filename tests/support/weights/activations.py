"""The rounding of activations to int8, simulated in NumPy.

docs/quantization.md says which inputs share a scale in each mode, and docs/file-format.md gives the arithmetic.
"""

import numpy as np

MODES = [
    f"{scope}{suffix}"
    for scope in ("per_tensor", "per_ic_block", "per_batch", "per_batch_ic_block", "static")
    for suffix in ("", "_sym")
]


def rounded(x, mode, block, input_range=None):
    """What the kernels multiply in place of x, which holds the tokens of one sequence."""
    x = x.astype(np.float32)
    if "ic_block" in mode and x.shape[1] > block:
        return np.hstack([rounded(part, mode, block) for part in np.hsplit(x, range(block, x.shape[1], block))])
    axis = 1 if "batch" in mode else None
    covered = np.float32([input_range]) if "static" in mode else x
    low, high = covered.min(axis, keepdims=True, initial=0), covered.max(axis, keepdims=True, initial=0)
    scale = np.maximum(high, -low) / 127 if mode.endswith("_sym") else (high - low) / 254
    inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
    zero = 0 if mode.endswith("_sym") else np.rint(-low * inverse) - 127
    return (np.clip(np.rint(x * inverse) + zero, -127, 127) - zero).astype(np.float64) * scale
