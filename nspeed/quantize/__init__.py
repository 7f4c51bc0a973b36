"""Stores a model's matrices in fewer bits. It reads the graph, so it serves every architecture."""

from typing import TYPE_CHECKING

from nspeed.quantize.config import Settings
from nspeed.quantize.weight_types import PRECISIONS

__all__ = ["PRECISIONS", "Settings", "quantize"]

if TYPE_CHECKING:
    from nspeed.quantize.pipeline import quantize
else:
    # Loading a model needs the settings, and should not pay for importing calibration.
    def __getattr__(name):
        if name == "quantize":
            from nspeed.quantize.pipeline import quantize

            return quantize
        raise AttributeError(f"module 'nspeed.quantize' has no attribute {name!r}")
