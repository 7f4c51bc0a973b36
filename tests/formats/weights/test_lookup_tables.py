"""A large table that is only looked up enters memory a few rows at a time."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import QuantizedTensor, save_model
from nspeed.formats.source import ModelSource
from nspeed.formats.weights import lookup_tables
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import Tiled
from nspeed.runtime.engine import Engine
from support.kernels import random_codes

Q8_0 = BLOCK_FORMATS["Q8_0"]


def table_file(path, form, rows, width, *, tied=False):
    """Its table repeats the returned rows, and its output is a token's row unless it is `tied`."""
    codes, g = random_codes(form, 48, width, np.random.default_rng(0)), ir.Builder()
    x = g.embed(g.tokens, "table")
    graph = g.decoder(g.linear(x, "table") if tied else x, 64)

    def part(start, stop):
        at = np.arange(start, stop) % 48
        return Codes(codes.codes[at], codes.scales[at])

    tensors = {"table": QuantizedTensor.of((rows, width), form, part)}
    save_model(path, ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, tensors), {})
    return path, decode(form, codes)


@pytest.mark.parametrize("numa", ["off", "interleave"])
def test_rows_are_right_whenever_they_are_first_needed(tmp_path, monkeypatch, numa):
    monkeypatch.setattr(lookup_tables, "LEAST_BYTES", 0)
    monkeypatch.setattr("nspeed.runtime.lowering._interleaved", np.copy)
    path, rows = table_file(tmp_path / "m.gguf", Q8_0, 100, 64)
    with ModelFile(path) as file:
        engine = Engine(file, threads=1, numa=numa)
        assert isinstance(file.weights["table"], lookup_tables.LazyTable)
    path.unlink()
    for tokens in ([17], [99, 18, 0], [50, 17, 96]):
        found = engine.extend(engine.new_sequence(), tokens, len(tokens))
        np.testing.assert_array_equal(found, rows[np.array(tokens) % 48])


def test_a_table_that_is_also_the_head_is_loaded_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(lookup_tables, "LEAST_BYTES", 0)
    path, rows = table_file(tmp_path / "m.gguf", Q8_0, 48, 64, tied=True)
    with ModelFile(path) as file:
        engine = Engine(file, threads=1)
    expected = rows @ rows[3]
    np.testing.assert_allclose(engine.extend(engine.new_sequence(), [3])[0], expected, atol=1e-3 * expected.max())


def _resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
@pytest.mark.parametrize("form", [Q8_0, Tiled("int8", 8, 32, bias=128)], ids=lambda form: form.name)
def test_tokens_from_all_over_a_table_bring_little_of_it_into_memory(tmp_path, form):
    path, _ = table_file(tmp_path / "m.gguf", form, 1 << 16, 1024)
    with path.open("rb") as written:  # Only what comes from the disk gets huge pages.
        os.fsync(written.fileno())
        os.posix_fadvise(written.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = _resident_bytes()
    with ModelFile(path) as file:
        engine = Engine(file, threads=1)
    engine.extend(engine.new_sequence(), list(range(0, 1 << 16, 1 << 11)))
    assert _resident_bytes() - before < path.stat().st_size / 4
