"""Puts chosen matrices through the quantizer, and reads back what it stored."""

import gguf
import numpy as np

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import ModelSource, Tensor
from nspeed.quantize.config import Settings
from nspeed.quantize.options import RTN
from nspeed.quantize.pipeline import quantize
from support.weights.ggml_data import dequantized

GGML_TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "q4_k", "q5_k", "q6_k"]


def flags(weight_dtype, group_size=-1, compute_dtype="fp32", scale_dtype="fp16", alg="sym"):
    """Every option that describes one of our formats."""
    return {
        "weight_dtype": weight_dtype,
        "group_size": group_size,
        "compute_dtype": compute_dtype,
        "scale_dtype": scale_dtype,
        "alg": alg,
    }


def label(options):
    return "-".join(map(str, options.values()))


def quantize_matrix(path, matrix, **options):
    """Write a model whose only inner matrix, "inner.weight", is this one."""
    rows, columns = matrix.shape
    arrays = {"embedding": np.ones((2, columns)), "inner.weight": matrix, "head": np.ones((2, rows))}
    g = ir.Builder()
    graph = g.decoder(g.linear(g.linear(g.embed(g.tokens, "embedding"), "inner.weight"), "head"), 8)
    tensors = {name: _tensor(array.astype(np.float32)) for name, array in arrays.items()}
    quantize(ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, tensors), path, Settings(**options), options=RTN, threads=1)
    return path


def _tensor(array):
    return Tensor(array.shape, lambda start, stop: array[start:stop].copy())


def stored_tensors(path):
    """The file's tensors as the gguf package sees them."""
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def stored_types(path):
    return {name: tensor.tensor_type.name for name, tensor in stored_tensors(path).items()}


def decoded(path, name="inner.weight"):
    """A matrix's values: by the gguf package for its own types, and by our decoder for ours."""
    tensor = stored_tensors(path)[name]
    if tensor.tensor_type.name != "I8":
        return dequantized(tensor.tensor_type.name, tensor.data)
    with ModelFile(path) as file:
        return file.weights[name].read()


def formats_of(path):
    with ModelFile(path) as file:
        return {name.removesuffix(".weight"): weight.format for name, weight in file.weights.items()}


def relative_error(found, expected):
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))
