"""What a large model needs of a calibrated run: progress, a word of warning, and memory for one layer only."""

import logging
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import nspeed
from nspeed import ir
from nspeed.cli.common import time_left
from nspeed.formats.source import ModelSource, Tensor
from nspeed.quantize.calibration import meter
from nspeed.quantize.calibration.graph import LayerwiseRunner
from nspeed.quantize.calibration.session import FloatModel
from nspeed.quantize.calibration.store import Store
from support.models.checkpoints import tiny_checkpoint

SHORT = {"calib_iters": 8, "calib_len": 32, "threads": 1}


@pytest.mark.parametrize("options", [{}, {"method": "best"}, {"method": "smoothquant", "alpha": "auto"}], ids=str)
def test_progress_starts_at_once_and_takes_small_steps(wide_f32, out, options):
    seen = []
    nspeed.quantize_model(wide_f32, out, progress=lambda done, total: seen.append(done / total), **options, **SHORT)
    assert (seen[0], seen[-1]) == (0, 1)
    assert seen[1] < 0.01
    assert 0 < np.diff(seen).min() < np.diff(seen).max() < 0.12


@pytest.mark.parametrize(("rate", "is_long"), [(1e5, True), (1e11, False)])
def test_a_long_run_says_so_before_any_work(wide_f32, out, caplog, monkeypatch, rate, is_long):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(meter, "_BRIEF_WORK", 0)
    monkeypatch.setattr(meter, "_rate", lambda: rate)
    with caplog.at_level(logging.INFO, "nspeed"), pytest.raises(KeyboardInterrupt):
        nspeed.quantize_model(wide_f32, out, progress=stop, **SHORT)
    assert ("hours. int8 needs none" in caplog.text) == is_long


def test_the_estimate_follows_the_work_and_threads():
    assert 0 < meter.expected_seconds(1e12, 4) < meter.expected_seconds(1e16, 1)
    assert [meter.duration_text(seconds) for seconds in (5, 150.1, 9000)] == ["1 minute", "3 minutes", "2.5 hours"]
    assert [time_left(600, done, 100) for done in (0, 10, 100)] == ["", "1:30:00 left", "0:00:00 left"]


def test_a_table_and_a_stack_of_experts_are_never_whole_in_floats(tmp_path):
    width, experts, g = 128, 64, ir.Builder()
    stacks = dict.fromkeys(("gate", "up", "down"), (experts, width, width))
    shapes = {"table": (1 << 16, width), "router": (experts, width), "head": (16, width), **stacks}
    routing = {"kind": "silu", "used": 2, "scoring": "softmax", "normalize": True}
    roles = {role: role for role in ("router", *stacks)}
    graph = g.decoder(g.linear(g.emit("experts", [g.embed(g.tokens, "table")], **routing, **roles), "head"), 64)

    def rows(start, stop):
        return np.random.default_rng(start).standard_normal((stop - start, width), np.float32)

    tensors = {name: Tensor.from_matrix(shape, rows) for name, shape in shapes.items()}
    model = FloatModel(ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, tensors))
    with Store(tensors, tmp_path) as store:
        tracemalloc.start()
        try:
            logits = LayerwiseRunner(model.calibration_graph, [range(0, 1 << 16, 1 << 10)], store.weights, 1).logits()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert logits.any()
    assert peak < 4 * np.prod(stacks["up"]) / 3


PEAK = """
import re, sys, nspeed, nspeed.quantize.calibration.graph as graph
graph._SUBGRAPH_WEIGHTS = 1 << 19  # As if its layers were a real model's.
nspeed.quantize_model(*sys.argv[1:], calib_iters=1, calib_len=32, weight_dtype="int6", method="auto", threads=1)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("from_file", [True, False])
def test_resident_memory_does_not_grow_with_depth(tmp_path, out, from_file):
    peaks = []
    for layers in (4, 32):
        model = tiny_checkpoint(
            tmp_path / str(layers), hidden_size=256, intermediate_size=1024, num_hidden_layers=layers
        )
        model = nspeed.convert_model(model, model / "f32.gguf") if from_file else model
        peaks.append(1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, model, out])))
    assert peaks[1] - peaks[0] < out.stat().st_size / 2
