"""Trellis-coded quantization (Marcellin and Fischer, 1990) on Ungerboeck's trellis of four states.

For each input, the 16 rows of a panel form a ring. A code's top bit is its path bit, and the path bits of the two rows
before it, b1 and b2, are its state: b2 flips the path bit, and b1 mirrors the table. In `Codes`, a byte holds both
above its code, as `code | b1 << bits | b2 << (bits + 1)`, so that it has a value by itself.
"""

from dataclasses import dataclass, replace

import numpy as np

from nspeed.formats.source import Bytes, Floats
from nspeed.formats.weights.weight_format import Tiled

TRELLIS_BITS = range(2, 6)
# The rows in the ring's order. With 8 rows in a register, the row before is in the other one, at most a lane away.
RING = tuple(row + half for row in range(8) for half in (0, 8))
# The ring closes with a twist: it starts in the state that it ends in, with b1 and b2 swapped. That costs no precision,
# and makes the second row before each row simply the one above it.
_FIRST_BEFORE, _SECOND_BEFORE = np.r_[7:15, 0:8], np.r_[15, 0:15]


def path_bit(form: Tiled) -> int:
    """Which bit of a code chooses the path."""
    return form.bits - 1


def value_bits(form: Tiled) -> int:
    """The width of the signed integers that the codes stand for."""
    return max(6, form.bits + 2)


def trellis_values(form: Tiled) -> Floats:
    """The value of each code in each state."""
    table = np.array(form.table, np.float32)
    flipped = table[np.arange(len(table)) ^ 1 << path_bit(form)]
    return np.concatenate([table, -1 - table, flipped, -1 - flipped])


def _in_panels(codes: Bytes) -> Bytes:
    return codes.reshape(-1, len(RING), codes.shape[1])


def with_states(form: Tiled, codes: Bytes) -> Bytes:
    """Adds the states to the codes of whole panels."""
    path = _in_panels(codes) >> path_bit(form) << form.bits
    states = path[:, _FIRST_BEFORE] | path[:, _SECOND_BEFORE] << 1
    return codes | states.astype(np.uint8, copy=False).reshape(codes.shape)


def _chained_bits(form: Tiled) -> np.uint8:
    """The bits that are stored XORed with those of all rows above: the ones that share a plane with the path bit.

    The kernels then XOR whole bytes to flip the path bits.
    """
    return np.uint8(0 if form.bits % 2 else (1 << path_bit(form)) - 1)


def to_stored(form: Tiled, codes: Bytes) -> Bytes:
    """What the bit planes hold, in whole panels. A short last panel gets rows of code 0."""
    bare = np.pad(codes & np.uint8((1 << form.bits) - 1), ((0, -len(codes) % len(RING)), (0, 0)))
    if not np.array_equal(with_states(form, bare)[: len(codes)], codes):
        raise ValueError(f"these {form.name} codes are not a path through the trellis of each panel")
    panels = _in_panels(bare)
    for row in range(1, len(RING)):
        panels[:, row] ^= panels[:, row - 1] & _chained_bits(form)
    return panels.reshape(bare.shape)


def from_stored(form: Tiled, stored: Bytes) -> Bytes:
    panels = _in_panels(stored).copy()
    panels[:, 1:] ^= panels[:, :-1] & _chained_bits(form)
    return with_states(form, panels.reshape(stored.shape))


@dataclass(frozen=True)
class TrellisIntegers(Tiled):
    """A trellis's values as linear codes, whose rows can be parted. No file holds these.

    Their activations are rounded as the trellis's are, so they give the same bits.
    """


def as_integers(form: Tiled) -> tuple[TrellisIntegers, Bytes]:
    """The format that holds the same values, and its code for each of the trellis's."""
    bits = value_bits(form)
    linear = replace(form, bits=bits, map="linear", bias=1 << (bits - 1), table=())
    return TrellisIntegers(**vars(linear)), (trellis_values(form) + linear.bias).astype(np.uint8)
