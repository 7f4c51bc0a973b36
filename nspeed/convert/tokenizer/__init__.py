"""Tokenizers, from a checkpoint into GGUF keys and from llama.cpp's keys back."""
