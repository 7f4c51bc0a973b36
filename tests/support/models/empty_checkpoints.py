"""Checkpoints with shapes but no values, which is enough for the graph of a model of any size."""

import numpy as np

from nspeed.convert.tensors import CheckpointTensor


def _one(start, stop):
    return np.ones(1, np.float32)


def _scalar():
    return np.ones((), np.float32)


def empty_checkpoint(tensor_map):
    """The tensors that the tensor map asks for. Only single numbers can be read."""
    return {
        name: CheckpointTensor(
            shape, _one if shape == (1,) else None, None, "F32", read_stored=None if shape else _scalar
        )
        for name, shape in tensor_map.published_shapes().items()
    }
