import itertools

import pytest

from support.commands import assert_refused, ns_json, ns_ok

QUICK = ["-p", 8, "-n", 3, "--num_iter", 2, "--num-warmup", 0]
MEASURES = ["prefill_tokens_s", "decode_tokens_s", "first_token_ms", "p50_ms", "p90_ms", "p99_ms", "peak_rss_mb"]


@pytest.fixture(autouse=True)
def quick_limits(monkeypatch):
    monkeypatch.setattr(
        "nspeed.tools.bench.run.measure_limits", lambda threads: {"read_gb_s": 30.0, "int8_gops": 900.0}
    )


def test_json_has_a_result_for_every_combination(f32_file, int4_file):
    report = ns_json("bench", "-m", f32_file, int4_file, "-t", "1,2", "--depth", "0,5", "--batch-size", "1,3", *QUICK)
    found = [(row["model"], row["threads"], row["depth"], row["batch_size"]) for row in report["results"]]
    assert found == list(itertools.product([str(f32_file), str(int4_file)], [1, 2], [0, 5], [1, 3]))
    assert all(row[field] > 0 for row in report["results"] for field in MEASURES)
    assert report["limits"] == {"read_gb_s": 30.0, "int8_gops": 900.0, "threads": 2}
    assert report["isa"]


def test_the_tables_show_each_measurement_once_in_80_columns(checkpoint):
    output = ns_ok("bench", "-m", checkpoint, *QUICK, "-p", "0,4", "--profile").stdout
    rows = [line for line in output.splitlines() if line.strip()[:1].isdigit()]
    assert [row.split()[0] for row in rows] == ["8", "4", "3"]
    assert max(map(len, rows)) <= 80
    assert all(word in output for word in [f"Decode: {checkpoint}", "30.0 GB/s", "attention"])


@pytest.mark.parametrize(
    ("flags", "exit_code", "word"),
    [
        (["-p", "8,x"], 2, "'x'"),
        (["-n", "-1"], 2, "-n"),
        (["-t", "1,0"], 2, "-t"),
        (["--num_iter", 0], 2, "--num_iter"),
        (["-p", 0, "-n", 0], 2, "nothing to measure"),
        (["-p", 500, "--depth", 13], 1, "513"),
        (["-m", "absent.gguf"], 1, "absent.gguf"),
    ],
)
def test_bad_requests_measure_nothing(f32_file, flags, exit_code, word):
    assert_refused(["bench", "-m", f32_file, *flags], exit_code, word)


def test_a_model_is_required():
    assert_refused(["bench"], 2, "-m")
