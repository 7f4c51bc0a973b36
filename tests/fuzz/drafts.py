"""A model file as plain data that can be changed at will, and then packed without any check."""

import json
import math
import struct
from dataclasses import dataclass, field, replace

import numpy as np

from nspeed.formats.gguf.spec import ARRAY, GGML_TYPES, NUMBER_TYPES, STRING
from support.weights.gguf_files import key, string, tensor

_TYPE_IDS = {dtype: number for number, dtype in NUMBER_TYPES.items()}
# Without the top bit of an exponent, these are finite in every float type.
_NOISE = (
    np.random.default_rng(0)
    .integers(0, 256, 1 << 16, np.uint8)
    .tobytes()
    .translate(bytes(b & 0xBF for b in range(256)))
)
_WORDS = {"type": "WordLevel", "vocab": {word: number for number, word in enumerate("abcdefgh")}, "unk_token": "a"}
TOKENIZER = {"tokenizer.huggingface.json": json.dumps({"version": "1.0", "model": _WORDS})}


@dataclass(frozen=True)
class Stored:
    shape: tuple
    kind: int
    data: bytes
    shift: int = 0  # Added to its true offset.

    @staticmethod
    def noise(shape, kind=0, start=0):
        size = GGML_TYPES[kind].nbytes(shape)
        return Stored(tuple(shape), kind, (_NOISE[start:] * (size // (len(_NOISE) - start) + 1))[:size])

    @staticmethod
    def of(values):
        return Stored(values.shape, {"f4": 0, "f2": 1, "i2": 25, "i4": 26}[values.dtype.str[1:]], values.tobytes())


@dataclass
class Draft:
    metadata: dict = field(default_factory=lambda: dict(TOKENIZER))
    tensors: dict = field(default_factory=dict)

    def copy(self):
        return replace(self, metadata=dict(self.metadata), tensors=dict(self.tensors))

    def pack(self):
        """The header, and the tensors' bytes."""
        parts = [b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(self.metadata))]
        parts += [key(name.encode(), *_value(value)) for name, value in self.metadata.items()]
        data = bytearray()
        for name, one in self.tensors.items():
            parts.append(tensor(name.encode(), one.shape[::-1], one.kind, (len(data) + one.shift) % 2**64))
            data += one.data + bytes(-len(one.data) % 32)
        header = b"".join(parts)
        return header + bytes(-len(header) % 32), data

    def write(self, path):
        path.write_bytes(b"".join(self.pack()))
        return path

    def parts(self, count):
        """As llama-gguf-split cuts it."""
        each, tensors = math.ceil(len(self.tensors) / count), list(self.tensors.items())
        totals = {"split.count": np.uint16(count), "split.tensors.count": np.int32(len(tensors))}
        return [
            Draft(
                ({} if at else self.metadata) | totals | {"split.no": np.uint16(at)}, dict(tensors[at * each :][:each])
            )
            for at in range(count)
        ]


def _value(value):
    if isinstance(value, str):
        return STRING, string(value.encode())
    if isinstance(value, list):
        return ARRAY, struct.pack("<IQ", STRING, len(value)) + b"".join(string(text.encode()) for text in value)
    numbers = np.asarray(value, {int: np.uint32, float: np.float32}.get(type(value)))
    if numbers.ndim:
        return ARRAY, struct.pack("<IQ", _TYPE_IDS[numbers.dtype], numbers.size) + numbers.tobytes()
    return _TYPE_IDS[numbers.dtype], numbers.tobytes()
