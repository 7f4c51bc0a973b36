"""Runs an ONNX export in ONNX Runtime, behind the same scheduler, cache pages and tokenizer as a model file."""
