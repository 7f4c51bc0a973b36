"""Mistral (Nemo, Ministral 8B): a Llama that may attend within a sliding window."""

from nspeed.convert.config import Config
from nspeed.convert.layers.parts import read_sizes
from nspeed.convert.layers.sliding_window import map_windows
from nspeed.convert.models import llama
from nspeed.convert.tensor_map import TensorMap

ARCHITECTURE = llama.ARCHITECTURE
ALIASES = ("ministral",)


def mapping(config: Config) -> TensorMap:
    sizes = read_sizes(config, vocab=32000, length=131072, width=4096, inner=14336, layers=32, heads=32, kv_heads=8)
    layout = llama.dense_layout(ARCHITECTURE, config, sizes)
    map_windows(layout, config.with_defaults(sliding_window=4096))
    return layout
