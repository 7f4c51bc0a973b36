"""GGUF files made without our writer: by the gguf package, or field by field so that they can be wrong."""

import struct

import gguf


def package_file(path, fill, architecture="test", **options):
    """A file that the gguf package writes after `fill(writer)`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def string(data):
    return struct.pack("<Q", len(data)) + data


def key(name, value_type, payload):
    return string(name) + struct.pack("<I", value_type) + payload


def tensor(name=b"w", dimensions=(8,), ggml_type=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, ggml_type, offset)


def packed_file(keys=(), tensors=(), version=3, counts=None, data_bytes=256):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data_bytes)
