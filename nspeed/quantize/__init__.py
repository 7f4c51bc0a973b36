"""Stores a model's matrices in fewer bits. It reads the graph, so it serves every architecture."""

from nspeed.quantize.pipeline import quantize
from nspeed.quantize.precisions import PRECISIONS
from nspeed.quantize.settings import Settings

__all__ = ["PRECISIONS", "Settings", "quantize"]
