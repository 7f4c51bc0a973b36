"""transformers' fp8 and fbgemm's: 8-bit floats with a scale for each block, for each row, or for the whole matrix."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.quantized.float_codes import read_fp8
from nspeed.convert.quantized.packed import Tensors, layers_with, spare_activation_scales
from nspeed.convert.tensors import FLOAT_TYPES, FP8, CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights.codes import ceil_div

_SCALES_SUFFIX = "_scale_inv"  # The inverse of what the publisher multiplied by, so the values are multiplied by it.


def is_block_fp8(config: Config) -> bool:
    """A block size of null stands for one scale a tensor, and none at all for the usual blocks."""
    settings = config.section("quantization_config").values
    return settings.get("quant_method") == "fp8" and settings.get("weight_block_size", True) is not None


def per_tensor_reader(settings: Config) -> Callable[[Tensors], None]:
    return partial(_read_layers, scale_part=f"weight{_SCALES_SUFFIX}")


def fbgemm_reader(settings: Config) -> Callable[[Tensors], None]:
    return partial(_read_layers, scale_part="weight_scale")


def _read_layers(tensors: Tensors, scale_part: str) -> None:
    for layer in layers_with(tensors, scale_part):
        read_fp8(layer, scale_part)
    # Experts that are stored as one tensor have a scale each, and are decoded.
    for name, codes in list(tensors.items()):
        scales = tensors.get(name + _SCALES_SUFFIX)
        if codes.dtype == FP8 and scales and scales.dtype in FLOAT_TYPES and scales.shape == (*codes.shape[:-2], 1, 1):
            tensors[name] = _scaled(codes, tensors.pop(name + _SCALES_SUFFIX), *codes.shape[-2:])
    spare_activation_scales(tensors)


def with_scales_applied(config: Config, stored: Mapping[str, CheckpointTensor]) -> dict[str, CheckpointTensor]:
    """The tensors as floats, without those that hold the scales."""
    tensors = dict(stored)
    settings = config.section("quantization_config").with_defaults(weight_block_size=[128, 128])
    height, width = (int(size) for size in settings.positives("weight_block_size", 2))
    if min(height, width) < 1:
        settings.refuse("weight_block_size", "it must be two whole numbers")
    for name, codes in stored.items():
        if codes.dtype != FP8:
            continue
        scales = tensors.pop(name + _SCALES_SUFFIX, None)
        blocks = (*codes.shape[:-2], *map(ceil_div, codes.shape[-2:], (height, width)))
        if scales is None or scales.dtype not in FLOAT_TYPES or scales.shape != blocks or len(blocks) < 2:
            raise CheckpointError(
                f"The fp8 tensor {name} needs {name}{_SCALES_SUFFIX}, of floats with shape {list(blocks)}. "
                "Check that the config belongs to these weights."
            )
        tensors[name] = _scaled(codes, scales, height, width)
    return tensors


def _scaled(codes: CheckpointTensor, scales: Tensor, height: int, width: int) -> CheckpointTensor:
    *_, outputs, inputs = codes.shape
    blocks_each = scales.shape[-2]

    def rows(start: int, stop: int) -> Floats:
        matrices, within = np.divmod(np.arange(start, stop), outputs)
        blocks = matrices * blocks_each + within // height
        factors = scales.matrix().rows(int(blocks[0]), int(blocks[-1]) + 1)[blocks - blocks[0]]
        values: Floats = codes.matrix().rows(start, stop) * factors[:, np.arange(inputs) // width]
        return values

    def columns(start: int, stop: int) -> Floats:
        factors = scales.read().T[np.arange(start, stop) // width]
        values: Floats = codes.columns(start, stop) * factors[:, np.arange(outputs) // height]
        return values

    scaled = CheckpointTensor(codes.shape, Tensor.from_matrix(codes.shape, rows).rows, columns, "F32", matrix_rows=rows)
    return scaled.made_of(codes)
