"""Lowers a decoder's graph and weights to ONNX."""
