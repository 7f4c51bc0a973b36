"""Random blocks of any ggml type, and their values according to the gguf package.

That lacks the newest types. Their decoders here are held against libggml's in tests/llama_cpp.
"""

from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np

from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.spec import GGML_TYPES
from nspeed.formats.gguf.writer import StoredTensor, write_gguf
from nspeed.formats.weights.ggml_blocks import BLOCK_LAYOUTS

KINDS = {kind.name: kind for kind in GGML_TYPES.values()}
LOW_BIT = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]
NEWEST = ["NVFP4", "Q1_0", "Q2_0", "F8_E4M3"]


def to_codes(name, data, columns):
    """Takes apart whole rows of blocks of the ggml type `name`."""
    kind = KINDS[name]
    return BLOCK_LAYOUTS[name].read(data.reshape(-1, columns // kind.block_values, kind.block_bytes))


def dequantized(name, data):
    with np.errstate(all="ignore"):
        if name == "F8_E4M3":
            return data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        if name not in ("Q1_0", "Q2_0"):
            return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name])
        blocks = data.reshape(-1, 18)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        steps = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return (steps * blocks[:, :2].view(np.float16)).reshape(*data.shape[:-1], -1)


def random_blocks(name, rows, columns, seed=0, largest=1e30):
    """[rows, bytes per row] of random bytes, in blocks whose largest value is from 1e-30 to `largest`."""
    values, size = KINDS[name].block_values, KINDS[name].block_bytes
    rng = np.random.default_rng(seed)
    blocks = np.empty((rows * columns // values, size), np.uint8)
    pending = np.arange(len(blocks))
    while len(pending):
        blocks[pending] = rng.integers(0, 256, (len(pending), size), np.uint8)
        peaks = np.abs(dequantized(name, blocks[pending])).max(axis=1)
        pending = pending[~((peaks > 1e-30) & (peaks <= largest))]
    return blocks.reshape(rows, -1)


def stored_blocks(tensor_name, name, data):
    kind = KINDS[name]
    shape = (*data.shape[:-1], data.shape[-1] // kind.block_bytes * kind.block_values)
    return StoredTensor(tensor_name, shape, kind.id, lambda: [data])


def stored_floats(name, values):
    return replace(stored_blocks(name, "F32", values.view(np.uint8)), shape=values.shape)


def with_random_blocks(path, out, names):
    """Writes an f32 model with random matrices of these types in turn. Returns each tensor's values."""
    file, tensors, values, rng = GgufFile(path), [], {}, np.random.default_rng(0)
    for tensor, info in file.tensors.items():
        if len(info.shape) == 1 or "gate_inp" in tensor:
            values[tensor] = file.read(tensor, 0, info.nbytes).view(np.float32).reshape(info.shape)
            tensors.append(stored_floats(tensor, values[tensor]))
            continue
        name, names = names[0], [*names[1:], names[0]]
        has_scale = name in ("NVFP4", "F8_E4M3")
        pool = random_blocks(name, 64, 256, largest=3000 if has_scale else 0.3)
        data = pool[rng.integers(64, size=np.prod(info.shape) // 256)].reshape(*info.shape[:-1], -1)
        values[tensor] = dequantized(name, data)
        tensors.append(stored_blocks(tensor, name, data))
        if has_scale:
            scales = rng.uniform(1e-4, 3e-4, info.shape[:-2] or 1).astype(np.float32)
            values[tensor] = values[tensor] * scales.reshape(*info.shape[:-2], 1, 1)
            tensors += [stored_floats(tensor.replace("weight", part), scales) for part in ("scale", "input_scale")]
    write_gguf(out, file.metadata, tensors)
    file.close()
    return values
