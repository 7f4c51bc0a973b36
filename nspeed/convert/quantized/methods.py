"""Tells from a checkpoint's settings which tool quantized it, and reads each quantized layer as one weight."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nspeed.convert.config import Config
from nspeed.convert.files import read_json
from nspeed.convert.quantized import awq, bitsandbytes, compressed_tensors, fp8, gptq, modelopt, mxfp4
from nspeed.convert.quantized.fp8 import is_block_fp8, with_scales_applied
from nspeed.convert.quantized.packed import Packed, Tensors, layer_overrides, read_choices
from nspeed.convert.readers.shards import SETTINGS_FILES, read_weights
from nspeed.convert.readers.tensor_names import plain_tensors
from nspeed.errors import CheckpointError

log = logging.getLogger("nspeed")

_OLD_NAMES = {"intel/auto-round": "auto-round", "auto_round": "auto-round"}
# AutoRound's values of `packing_format`.
_GPTQ_PACKINGS = {
    "auto_round:auto_gptq": gptq.Zeros.BORROWED,
    "auto_round:gptq": gptq.Zeros.BORROWED,
    "auto": gptq.Zeros.BORROWED,
    "auto_round": gptq.Zeros.PLAIN,
    "auto_round:gptqmodel": gptq.Zeros.PLAIN,
}
_AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")


@dataclass(frozen=True)
class Method:
    name: str
    unpack: Callable[[Tensors], None]  # Puts a weight in the place of each quantized layer's tensors.

    @property
    def is_release_format(self) -> bool:
        """Publishers release models only in these, so they may be quantized further, as fp8 in blocks may."""
        return self.name in ("fp8", "fbgemm_fp8", "mxfp4")


def _auto_round_reader(settings: Config) -> Callable[[Tensors], None]:
    """AutoRound has no layout of its own. It packs as GPTQ or AWQ does."""
    for one in (settings, *layer_overrides(settings)):
        one.one_of("data_type", ("int", "int_sym", "int_asym"))
    settings.refuse_any(("rotation_config", "spinquant_config"), "nspeed does not apply these rotations")
    if settings.count("act_bits", 16) < 16:
        log.info("Activations are rounded in nspeed's way, not to the checkpoint's act_bits.")
    # Older releases name the packing in `backend`, followed by a GPU kernel.
    settings = settings.with_old_names(backend="packing_format")
    packing = settings.text("packing_format", "auto").replace("gptq:exllamav2", "gptq").replace("gptq:tritonv2", "gptq")
    if packing in _AWQ_PACKINGS:
        return partial(awq.read_layers, choices=read_choices(settings, awq.BITS))
    if packing not in _GPTQ_PACKINGS:
        settings.refuse("packing_format", f"nspeed reads only {', '.join((*_GPTQ_PACKINGS, *_AWQ_PACKINGS))}")
    return partial(gptq.read_layers, choices=read_choices(settings, gptq.BITS), zeros=_GPTQ_PACKINGS[packing])


# By `quant_method`. Each checks the settings, and returns a `Method.unpack`.
_READERS = {
    "gptq": gptq.reader,
    "awq": awq.reader,
    "auto-round": _auto_round_reader,
    "compressed-tensors": compressed_tensors.reader,
    "bitsandbytes": bitsandbytes.reader,
    "fp8": fp8.per_tensor_reader,
    "fbgemm_fp8": fp8.fbgemm_reader,
    "modelopt": modelopt.reader,
    "mxfp4": mxfp4.reader,
}


def quantization_method(config: Config, folder: Path | None = None) -> Method | None:
    """None for floats, which include fp8 in blocks. A variant that cannot be read is refused."""
    if is_block_fp8(config):
        return None
    settings = config.section("quantization_config") if config.values.get("quantization_config") else None
    paths = [folder / name for name in SETTINGS_FILES if folder and (folder / name).exists()]
    if paths:
        beside, method = read_json(paths[0]), SETTINGS_FILES[paths[0].name]
        settings = (settings or Config({}, str(paths[0]))).with_defaults(**{"quant_method": method, **beside})
    if settings is None:
        return None
    name = settings.text("quant_method", "bitsandbytes" if settings.has("load_in_4bit") else None).lower()
    name = _OLD_NAMES.get(name, name)
    if name not in _READERS:
        settings.refuse("quant_method", f"nspeed reads only {', '.join(_READERS)}")
    return Method(name, _READERS[name](settings))


def unpacked_weights(folder: Path, config: Config, method: Method | None) -> Tensors:
    """The checkpoint's tensors, with a `Packed` weight in the place of each layer that `method` quantized."""
    tensors = read_weights(folder, config)
    if is_block_fp8(config):
        tensors = with_scales_applied(config, tensors)
    if method:
        method.unpack(tensors)
        if not any(isinstance(tensor, Packed) for tensor in tensors.values()):
            raise CheckpointError(
                f"The settings of {folder} say that {method.name} quantized it, but no layer is stored in "
                "that way. If the weights are floats, remove those settings."
            )
    return tensors


def state_dict_method(path: Path, config: Config, base_prefix: str) -> Method:
    """Lays a GPTQ state dict over a float model's tensors. Either may leave out the base model's prefix."""
    if path.is_dir():
        raise CheckpointError(f"{path} is a folder. Name a state dict's file, or give the folder as MODEL.")

    def unpack(tensors: Tensors) -> None:
        state = plain_tensors(gptq.read_state_dict(path), config)
        given = {name.removeprefix(base_prefix) for name in state}
        for name in [name for name in tensors if name.removeprefix(base_prefix) in given]:
            del tensors[name]
        tensors.update(state)

    return Method("gptq", unpack)
