"""A checkpoint's tensors, with each quantized layer as one weight."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from nspeed.convert.config import Config
from nspeed.convert.quantized.fp8 import with_scales_applied
from nspeed.convert.quantized.gptq import over_base, read_state_dict
from nspeed.convert.quantized.methods import Method, quantization_method
from nspeed.convert.quantized.packed import Packed, Tensors
from nspeed.convert.readers.shards import read_weights
from nspeed.convert.readers.tensor_names import plain_tensors
from nspeed.errors import CheckpointError


@dataclass(frozen=True)
class CheckpointWeights:
    _folder: Path
    _config: Config
    _own: Method | None
    _state_dict: Path | None

    @staticmethod
    def of(folder: Path, config: Config, state_dict: str | PathLike[str] | None) -> "CheckpointWeights":
        own = quantization_method(config, folder)
        if state_dict is not None and own:
            raise CheckpointError(f"{folder} is quantized itself. With a state dict, name the model that it came from.")
        if state_dict is not None and Path(state_dict).is_dir():
            raise CheckpointError(f"{state_dict} is a folder. Name a state dict's file, or give the folder as MODEL.")
        return CheckpointWeights(folder, config, own, None if state_dict is None else Path(state_dict))

    @property
    def method(self) -> str | None:
        """What quantized them, if anything."""
        return self._own.name if self._own else "gptq" if self._state_dict else None

    def read(self, base_prefix: str) -> Tensors:
        tensors = with_scales_applied(self._config, read_weights(self._folder, self._config))
        if self._state_dict:
            return over_base(plain_tensors(read_state_dict(self._state_dict), self._config), tensors, base_prefix)
        if self._own:
            self._own.unpack(tensors)
            if not any(isinstance(tensor, Packed) for tensor in tensors.values()):
                raise CheckpointError(
                    f"The settings of {self._folder} say that {self._own.name} quantized it, but no layer is stored in "
                    "that way. If the weights are floats, remove those settings."
                )
        return tensors
