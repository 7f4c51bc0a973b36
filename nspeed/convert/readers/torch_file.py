"""Reads a state dict that torch saved, without running any code that its pickle names."""

import importlib
import io
import pickle
import warnings
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nspeed.convert.files import open_file
from nspeed.convert.tensors import CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats
from nspeed.formats.weights.weight_format import numpy_type

_ZIP_MAGIC = b"PK\x03\x04"
_DTYPES = {"torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16", "torch.float64": "F64"}
_DTYPES |= {"torch.uint8": "U8", "torch.int8": "I8", "torch.int32": "I32", "torch.int64": "I64"}


def import_torch(purpose: str) -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise CheckpointError(f"{purpose} needs PyTorch. Install it with `pip install torch`.") from None


def _lazy(tensor: Any) -> CheckpointTensor:
    def floats(part: Any) -> Floats:
        values: Floats = part.detach().float().numpy().copy()
        return values

    def stored() -> NDArray[Any]:
        is_bf16 = str(tensor.dtype) == "torch.bfloat16"  # NumPy has no such type to take it as.
        values: NDArray[Any] = floats(tensor).astype(numpy_type("bf16")) if is_bf16 else tensor.detach().numpy()
        return values.copy(order="C")

    return CheckpointTensor(
        tuple(tensor.shape),
        lambda start, stop: floats(tensor[start:stop]),
        lambda start, stop: floats(tensor[:, start:stop].T),
        _DTYPES.get(str(tensor.dtype), str(tensor.dtype)),
        matrix_rows=lambda start, stop: floats(tensor.flatten(0, -2)[start:stop]),
        read_stored=stored,
    )


def read_torch_file(path: Path) -> dict[str, CheckpointTensor]:
    with open_file(path) as file:
        can_map = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC  # The format from before torch 1.6 must be read whole.
    torch = import_torch(f"Reading {path.name}")
    try:
        # Transformer Engine keeps its `_extra_state` in a BytesIO.
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([io.BytesIO]):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} is damaged, or holds objects that only running its code could load, which nspeed never does. "
            "Download it again, or use a safetensors copy."
        ) from None
    except Exception as error:  # torch passes on whatever its zip and pickle readers raise.
        raise CheckpointError(f"{path} is cut short or damaged: torch cannot read it. Download it again.") from error
    if isinstance(state, dict):  # A module may keep any object there, and none is a weight.
        state = {name: value for name, value in state.items() if not str(name).endswith("_extra_state")}
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise CheckpointError(f"{path} is not a plain dict of tensors. Save the model with `save_pretrained`.")
    return {str(name): _lazy(tensor) for name, tensor in state.items()}
