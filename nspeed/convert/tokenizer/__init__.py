"""Converts tokenizers, in both directions.

to_gguf.py turns a checkpoint's tokenizer into GGUF keys. It loads it with hf_tokenizer.py, or with remote_code/ if the
publisher defines it only in Python. from_gguf.py rebuilds a tokenizer.json from llama.cpp's keys.
"""
