"""Runs a graph: planning, the KV cache, tokenizing and generation."""
