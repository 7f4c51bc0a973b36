"""Random blocks of any ggml type, and their values according to the gguf package."""

import gguf
import numpy as np


def dequantized(name, data):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name])


def random_blocks(name, rows, columns, seed=0, largest=1e30):
    """[rows, bytes per row] of random bytes, in blocks whose largest value is from 1e-30 to `largest`."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    rng = np.random.default_rng(seed)
    blocks = np.empty((rows * columns // values, size), np.uint8)
    pending = np.arange(len(blocks))
    while len(pending):
        blocks[pending] = rng.integers(0, 256, (len(pending), size), np.uint8)
        peaks = np.abs(dequantized(name, blocks[pending])).max(axis=1)
        pending = pending[~((peaks > 1e-30) & (peaks <= largest))]
    return blocks.reshape(rows, -1)
