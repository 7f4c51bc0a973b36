"""Checkpoints whose matrices are 8-bit floats, with a scale for each block of rows and columns."""

from collections.abc import Mapping

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.tensors import FLOAT_TYPES, FP8, CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats, Tensor
from nspeed.formats.weights.codes import ceil_div

_SCALES_SUFFIX = "_scale_inv"  # The inverse of what the publisher multiplied by, so the values are multiplied by it.


def is_block_fp8(config: Config) -> bool:
    return config.section("quantization_config").values.get("quant_method") == "fp8"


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

    return CheckpointTensor(codes.shape, Tensor.from_matrix(codes.shape, rows).rows, columns, "F32", matrix_rows=rows)
