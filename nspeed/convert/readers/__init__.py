"""Reads a checkpoint's weights from safetensors and PyTorch files, whole or in shards."""
