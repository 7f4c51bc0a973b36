"""Stores a model's matrices in fewer bits. It reads the graph, so it serves every architecture.

`pipeline.quantize` is the entry point. To add
- an option, declare it in options.py;
- a weight type, add it to `weight_types.WEIGHT_TYPES`. Unless its codes are linear, a table or fp8, it also needs a
  decoder in formats/weights/, a kernel, and a way to pick codes in rtn.py;
- a method, name it in `options.METHODS`, state what it accepts in config.py, and give it a case in pipeline.py.
"""
