"""Checkpoints that another tool has quantized. Their codes reach the model file as they are."""
