"""Weight formats. A format is a description (`Tiled` in weight_format.py), and the kernels know none by name.

To add a weight format:

- One of ggml's block types: list its size in gguf/spec.py, and add a `BlockLayout` to ggml_blocks.py, which says where
  a block keeps its bits. quantize/ needs a rounding rule for it. A type that we only read goes in ggml_readers.py.
- One that `Tiled` can describe (2 to 8 bits, a table, groups, zero points): name it in quantize/weight_types.py.
- New arithmetic: add a field or a value to `Tiled`, accept it in format_metadata.py, and decode and pack it in
  codes.py, which is the kernels' reference. Then teach native/weight.h and native/kernels/ to read it.
"""
