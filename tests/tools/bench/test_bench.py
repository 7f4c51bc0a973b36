"""The engine is real, but the clock is not: it moves 1 ms per step and 1 ms per token, so every figure is known."""

import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import nspeed
from nspeed.formats.model_file import ModelFile
from nspeed.runtime.cache.kv_cache import PAGE_TOKENS
from nspeed.runtime.engine import Engine
from nspeed.tools.bench import run, timing
from nspeed.tools.bench.run import Sweep, benchmark
from nspeed.utils.platform.memory import peak_rss_mb
from support.models.checkpoints import SIZES, tiny_checkpoint
from support.models.hybrids import write_jamba


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("bench"), tie_word_embeddings=False)
    return str(nspeed.convert_model(folder, folder / "tiny.gguf"))


@pytest.fixture
def steps(monkeypatch):
    """Each step as its inputs' (tokens already cached, new tokens), and the tokens that its logits favour."""
    seen, real_step = [], Engine.step

    def step(engine, inputs, *out, **hidden):
        fed = [(one.sequence.length, list(one.token_ids)) for one in inputs]
        logits = real_step(engine, inputs, *out, **hidden)
        seen.append(SimpleNamespace(fed=fed, best=logits.argmax(axis=1).tolist()))
        return logits

    def clock():
        return sum(1 + sum(len(tokens) for _, tokens in step.fed) for step in seen) / 1000

    monkeypatch.setattr(Engine, "step", step)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(run, "measure_limits", lambda threads: {"read_gb_s": 30.0, "int8_gops": 900.0})
    return seen


def test_rates_are_totals_over_the_batch_and_leave_out_the_depth(model, steps):
    sweep = Sweep(prompt_tokens=[9], new_tokens=[4], depths=[20], batch_sizes=[3], threads=[1])
    (row,) = benchmark([model], sweep)["results"]
    assert row["first_token_ms"] == pytest.approx(30)
    assert row["prefill_tokens_s"] == pytest.approx(27 / 0.030)
    assert row["decode_tokens_s"] == pytest.approx(3 / 0.004)
    assert [row["p50_ms"], row["p90_ms"], row["p99_ms"]] == pytest.approx([4, 4, 4])
    assert [row["prefill_spread"], row["decode_spread"]] == pytest.approx([0, 0], abs=1e-9)

    weights = sum(tensor.n_bytes for tensor in gguf.GGUFReader(model).tensors if tensor.name != "token_embd.weight")
    cache = 3 * np.mean([21, 22, 23, 24]) * 2 * 2 * 32 * 4  # sequences, tokens, layers, K and V, width, bytes
    assert row["decode_gb_s"] == pytest.approx((weights + cache) / 0.004 / 1e9)


def test_a_layer_with_a_window_reads_no_more_than_its_window(tmp_path, steps):
    layers = SIZES["llama"] | {
        "sliding_window": 22,
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 16,
    }
    path = nspeed.convert_model(tiny_checkpoint(tmp_path / "windows", "gemma2", **layers), tmp_path / "windows.gguf")
    sweep = Sweep(prompt_tokens=[0], new_tokens=[4], depths=[20, 100], threads=[1])
    weights = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    seen = np.array([np.mean([21, 22, 22, 22]) + 22.5, 22 + 102.5])
    rates = [row["decode_gb_s"] for row in benchmark([str(path)], sweep)["results"]]
    assert rates == pytest.approx((weights + seen * 2 * 32 * 4) / 0.002 / 1e9)


@pytest.mark.parametrize("memory_dtype", ["f32", "bf16", "int8", "int8_rotated"])
def test_a_token_is_charged_for_what_the_pages_hold_of_it(model, memory_dtype):
    for path in (Path(model), Path(__file__).parents[2] / "released" / "v1" / "deepseek_v3.gguf"):
        with ModelFile(path) as file:
            held = Engine(file, memory_dtype=memory_dtype, threads=1).pages.page_bytes / PAGE_TOKENS
            charged = run.traffic(file, memory_dtype).cache_bytes(0, 1)
        assert charged == held


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """An attention layer, and then a recurrent one."""
    folder = tmp_path_factory.mktemp("hybrid")
    write_jamba(folder, num_hidden_layers=2, attn_layer_offset=0, num_experts=1)
    return str(nspeed.convert_model(folder, folder / "hybrid.gguf"))


def test_every_run_of_a_recurrent_model_starts_at_the_depth(hybrid, steps):
    benchmark([hybrid], Sweep(prompt_tokens=[6], new_tokens=[3], depths=[20], threads=[1], iterations=2))
    assert [step.fed[0][0] for step in steps[1:]] == [20] * 3 + [20, 21, 22] * 3


def test_gops_count_what_feeds_a_recurrent_layer_after_the_last_attention(hybrid, steps):
    (row,) = benchmark([hybrid], Sweep(prompt_tokens=[9], new_tokens=[0], threads=[1]))["results"]
    needed = ("blk.0.", "blk.1.ssm_in.", "blk.1.ssm_x.", "blk.1.ssm_dt.")
    matrices = [one for one in gguf.GGUFReader(hybrid).tensors if one.name.startswith(needed) and len(one.shape) == 2]
    assert row["prefill_gops"] == pytest.approx(9 * 2 * sum(one.n_elements for one in matrices) / 0.010 / 1e9)


def test_gops_count_the_matmuls_that_every_prompt_token_needs(model, steps):
    (row,) = benchmark([model], Sweep(prompt_tokens=[9], new_tokens=[0]))["results"]
    needed = ("blk.0.", "blk.1.attn_q.", "blk.1.attn_k.", "blk.1.attn_v.")
    matrices = [one for one in gguf.GGUFReader(model).tensors if one.name.startswith(needed) and len(one.shape) == 2]
    assert row["prefill_gops"] == pytest.approx(9 * 2 * sum(one.n_elements for one in matrices) / 0.010 / 1e9)


def test_a_step_of_beam_search_runs_every_beam_and_counts_one_token(model, steps):
    sweep = Sweep(prompt_tokens=[0], new_tokens=[5], depths=[20], batch_sizes=[2], beams=[1, 3])
    greedy, beams = benchmark([model], sweep)["results"]
    assert (greedy["num_beams"], greedy["decode_tokens_s"]) == (1, pytest.approx(2 / 0.003))
    assert (beams["num_beams"], beams["decode_tokens_s"]) == (3, pytest.approx(2 / 0.007))


def test_each_prefill_is_fresh_and_starts_at_the_depth(model, steps):
    (row,) = benchmark([model], Sweep(prompt_tokens=[16], new_tokens=[0], depths=[5], warmups=2))["results"]
    runs = [step.fed[0] for step in steps[1:]]
    assert [(cached, len(tokens)) for cached, tokens in runs] == [(5, 16)] * 5
    assert len({tuple(tokens) for _, tokens in runs}) == 5
    assert row["decode_tokens_s"] is row["p50_ms"] is None


def test_decode_feeds_back_the_token_that_it_picks(model, steps):
    (row,) = benchmark([model], Sweep(prompt_tokens=[0], new_tokens=[3], iterations=2, warmups=0))["results"]
    assert [step.fed[0][0] for step in steps] == [0, 1, 2, 0, 1, 2]
    assert [step.fed[0][1] for step in steps[1:3]] == [step.best for step in steps[:2]]
    assert row["prefill_tokens_s"] is row["first_token_ms"] is None


def test_progress_counts_every_run(model, steps):
    calls = []
    sweep = Sweep(prompt_tokens=[0, 4], new_tokens=[2, 3], depths=[0, 1], iterations=1)
    benchmark([model], sweep, lambda done, total: calls.append((done, total)))
    assert calls == [(done, 12) for done in range(1, 13)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_peak_memory_leaves_out_earlier_peaks_and_the_limits_buffer(model):
    np.ones(600_000_000, np.uint8)
    earlier_peak = peak_rss_mb()
    report = benchmark([model], Sweep(prompt_tokens=[4], new_tokens=[2]))
    assert 10 < report["results"][0]["peak_rss_mb"] < earlier_peak - 400
    assert min(report["limits"].values()) > 0
