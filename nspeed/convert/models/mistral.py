"""Mistral (Nemo, Ministral 8B): a Llama that may attend within a sliding window."""

from nspeed.convert.config import Config
from nspeed.convert.layers import decoder, sliding_window
from nspeed.convert.models import llama
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = llama.ARCHITECTURE
ALIASES = ("ministral",)
SIZES = {"vocab": 32000, "length": 131072, "width": 4096, "inner": 14336, "layers": 32, "heads": 32, "kv_heads": 8}


def mapping(config: Config) -> TensorMap:
    sizes = decoder.read_sizes(config, **SIZES)
    tensor_map = llama.dense_map(ARCHITECTURE, config, sizes)
    sliding_window.set_keys(tensor_map, config.with_defaults(sliding_window=4096))
    return tensor_map
