"""Quantized checkpoints, packed with Python's integers from the formats' descriptions, and what their weights are."""

import numpy as np
import torch

from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights.weight_format import Tiled
from support.conversion import edit_config, edited_tensors


def words(codes, bits):
    """Each row as one long number, low bits first, cut into 32-bit words."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = (sum(code << bits * at for at, code in enumerate(row)).to_bytes(size, "little") for row in codes.tolist())
    return np.stack([np.frombuffer(row, np.int32) for row in rows])


def gptq_layer(shape, rng, *, bits=4, group=16, version=2, act_order=False, symmetric=False):
    """A random layer's tensors and its weights. An asymmetric one has the smallest and the largest zero point."""
    outputs, inputs = shape
    g_idx = (rng.permutation(inputs) if act_order else np.arange(inputs)) // group
    scales = (rng.uniform(1, 2, (outputs, g_idx.max() + 1)) * 0.3 / (1 << bits)).astype(np.float16)
    zeros, codes = np.full(scales.shape, 1 << (bits - 1)), rng.integers(1 << bits, size=shape)
    if not symmetric:
        zeros += rng.integers(-1, 2, zeros.shape)
        zeros[0, 0], zeros[-1, -1] = 0, (1 << bits) - 1
    stored = zeros if version == 2 else (zeros - 1) % (1 << bits)
    parts = {"qweight": words(codes, bits).T, "qzeros": words(stored.T, bits), "scales": scales.T}
    weights = (codes - zeros[:, g_idx]).astype(np.float32) * scales[:, g_idx]
    return as_torch({**parts, "g_idx": g_idx.astype(np.int32)}), weights


def awq_layer(shape, rng, group=16):
    outputs, inputs = shape
    scales = rng.uniform(0.02, 0.04, (inputs // group, outputs)).astype(np.float16)
    zeros, codes = rng.integers(7, 10, scales.shape), rng.integers(16, size=(inputs, outputs))
    order = np.arange(outputs).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
    parts = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4), "scales": scales}
    return as_torch(parts), ((codes - zeros.repeat(group, 0)).astype(np.float32) * scales.repeat(group, 0)).T


def as_torch(parts):
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in parts.items()}


def replace_layers(folder, layers, settings=None):
    """`layers` gives each layer's new tensors, which take the place of its weight."""
    with edited_tensors(folder) as tensors:
        for layer, parts in layers.items():
            del tensors[f"{layer}.weight"]
            tensors |= {f"{layer}.{part}": tensor.clone() for part, tensor in parts.items()}
    return edit_config(folder, quantization_config=settings) if settings else folder


def gptq_settings(bits=4, group=16, version=2, **others):
    checkpoint_format = "gptq_v2" if version == 2 else "gptq"
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": checkpoint_format, **others}


def file_weights(path):
    """Each tensor's values, and the formats of those that are quantized."""
    with ModelFile(path) as file:
        formats = {name: weight.format for name, weight in file.weights.items() if isinstance(weight.format, Tiled)}
        return {name: weight.read() for name, weight in file.weights.items()}, formats
