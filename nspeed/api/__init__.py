"""The functions of the Python API: `load`, `convert_model` and `quantize_model`."""
