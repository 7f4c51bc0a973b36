"""Reads a Hugging Face checkpoint as GGUF metadata, a graph and lazily read tensors."""

from nspeed.convert.checkpoint import open_checkpoint
from nspeed.convert.families import build_graph, model_types

__all__ = ["build_graph", "model_types", "open_checkpoint"]
