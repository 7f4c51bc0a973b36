"""Tensors of random bytes, in a random one of all the formats that a file can describe."""

from dataclasses import replace
from typing import get_args

import numpy as np
from fuzz.drafts import Draft, Stored

from nspeed.formats.gguf.spec import GGML_TYPES
from nspeed.formats.weights import format_metadata
from nspeed.formats.weights.format_metadata import Description, StoredTransform
from nspeed.formats.weights.ggml_readers import block_reader
from nspeed.formats.weights.stored import stored_as
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Activations, Number, Plain, Tiled

_FLOATS = ("f32", "f16", "bf16")
_BLOCKS = [kind for kind in GGML_TYPES.values() if kind.block_values > 1 and block_reader(kind.name)]


def random_format(rng, *, alone):
    """The tokens of a matrix that is `alone`, and so no router and no stack, may share their scales."""
    if rng.random() < 0.2:
        return Plain(rng.choice(_FLOATS), rng.choice(_FLOATS))
    code_map = rng.choice(["linear"] * 5 + ["table", "table", "e4m3", "e5m2", "trellis", "trellis"])
    bits = {"linear": rng.randint(2, 8), "table": 4, "trellis": rng.randint(2, 5)}.get(code_map, 8)
    sub_bits = rng.choice([0, 0, 0, rng.randint(4, 8)])
    compute = rng.choice(_FLOATS) if code_map.startswith("e") or rng.random() < 0.3 else "int8"
    modes = [mode for mode in get_args(Activations) if alone or not mode.startswith(("per_tensor", "per_ic"))]
    form = Tiled(
        "some",
        bits,
        rng.choice([16, 32] if sub_bits else [0, 16, 32, 64, 128, 512]),
        code_map,
        rng.randrange(1 << bits) if code_map == "linear" else 0,
        tuple(float(rng.randint(-127, 127)) for _ in range(16 * (code_map == "table"))),
        rng.choice(get_args(Number)),
        rng.choice(["none", "float", "zero_point" if code_map == "linear" and not sub_bits else "none"]),
        sub_bits,
        rng.randrange(1 << sub_bits),
        compute,
        rng.choice(modes) if compute == "int8" and rng.random() < 0.4 else DEFAULT_ACTIVATIONS,
    )
    if code_map == "trellis":
        table = tuple(float(rng.randint(-32, 31)) for _ in range(1 << bits))
        return replace(form, table=table, offset="none", sub_bits=0, sub_bias=0)
    return form


class Weights:
    """Each method adds a tensor, and gives its name."""

    def __init__(self, rng, takes_blocks):
        self.rng, self.draft, self._described = rng, Draft(), {}
        self._takes_blocks, self._format = takes_blocks, None

    def add(self, stored):
        name = f"t{len(self.draft.tensors)}"
        self.draft.tensors[name] = stored
        return name

    def noise(self, shape, kind):
        return self.add(Stored.noise(shape, kind, self.rng.randrange(1 << 15)))

    def vector(self, *shape):
        return self.noise(shape, self.rng.choice([0, 0, 0, 1, 30]))

    def matrix(self, *shape, alone=True):
        rng = self.rng
        transform = self._transform(shape[-1]) if rng.random() < 0.15 else None
        blocks = [kind.id for kind in _BLOCKS if shape[-1] % kind.block_values == 0]
        if self._takes_blocks and blocks:
            name = self.noise(shape, rng.choice(blocks))
            if transform:
                self._described[name] = Description(None, shape, transform)
            return name
        # Only matrices of one format are fused.
        if not alone or not self._format or rng.random() < 0.4:
            self._format = random_format(rng, alone=alone)
        kind, stored_shape = stored_as(self._format, shape)
        name = self.noise(stored_shape, kind)
        is_static = isinstance(self._format, Tiled) and self._format.is_static
        self._described[name] = Description(self._format, shape, transform, (-3.0, 4.0) if is_static else None)
        return name

    def _transform(self, width):
        rng = self.rng
        order = np.array(rng.sample(range(width), width), rng.choice([np.int16, np.int32]))
        scales = np.linspace(0.5, 2, width).astype(rng.choice([np.float16, np.float32]))
        names = [self.add(Stored.of(part)) if rng.random() < 0.7 else None for part in (order, scales)]
        return StoredTransform(*names, rng.choice([0, *(size for size in (16, 32, 64, 256) if width % size == 0)]))

    def finished(self):
        self.draft.metadata[format_metadata.WEIGHTS_KEY] = format_metadata.to_json(self._described)
        return self.draft
