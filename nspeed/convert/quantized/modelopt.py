"""NVIDIA's Model Optimizer: fp8, NVFP4, or one of them for each layer."""

from collections.abc import Callable

import numpy as np

from nspeed.convert.config import Config
from nspeed.convert.quantized.float_codes import read_fp8, read_nvfp4
from nspeed.convert.quantized.packed import Tensors, layers_with, spare_activation_scales

_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4")


def reader(settings: Config) -> Callable[[Tensors], None]:
    if not settings.has("quant_algo"):
        settings = settings.section("quantization")  # As hf_quant_config.json has them.
    layers = settings.section("quantized_layers")
    is_mixed = settings.text("quant_algo").lower() == "mixed_precision"
    for one in map(layers.section, layers.values) if is_mixed else [settings]:
        one.one_of("quant_algo", _ALGORITHMS)
    return _read_layers


def _read_layers(tensors: Tensors) -> None:
    for layer in layers_with(tensors, "weight_scale"):
        if layer.has("weight_scale_2"):
            read_nvfp4(layer, "weight", "weight_scale_2", np.multiply)
        else:
            read_fp8(layer, "weight_scale")
    spare_activation_scales(tensors)
