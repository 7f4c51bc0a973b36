"""benchmarks/compare.py and chart.py, against stand-ins for the two llama-bench programs and for OpenVINO."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nspeed
from support.models.checkpoints import TRAINING_TEXT, tiny_checkpoint

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
OPENVINO = f"{sys.executable} {BENCHMARKS / 'openvino_bench.py'} -m exported"

# Prefill is best with -fa 1 and decode with -fa 0. The file "slow" halves both, and depth takes off its own count.
FAKE_BENCH = """
import argparse, json, pathlib

parser = argparse.ArgumentParser()
for flag in "-m", "-p", "-n", "-t", "-r", "-o", "-fa":
    parser.add_argument(flag, required=True)
has_depth = "ik" not in pathlib.Path(__file__).name
parser.add_argument(*["-d", "--n-depth"] if has_depth else ["-gp"], dest="deep", action="append", default=[])
args = parser.parse_args()
with open("calls.log", "a") as log:
    print(args.t, args.m, args.fa, args.p, args.n, file=log)

def test(prompt, new, depth, **fields):
    rate = {"0": 300, "1": 200}[args.fa] if new else {"0": 1000, "1": 4000}[args.fa]
    rate = rate / (2 if args.m == "slow" else 1) - depth
    return {"n_prompt": prompt, "n_gen": new, "samples_ts": [rate - 9, rate, rate + 50], **fields}

def numbers(text):
    return [int(item) for item in text.split(",")]

tests = []
for depth in numbers(args.deep[0]) if has_depth else [0]:
    fields = {"n_depth": depth} if has_depth else {}
    tests += [test(count, 0, depth, **fields) for count in numbers(args.p) if count]
    tests += [test(0, count, depth, **fields) for count in numbers(args.n) if count]
for depth, new in [] if has_depth else map(numbers, args.deep):
    tests.append(test(depth, new, depth))
print(json.dumps(tests))
"""

FAKE_BATCHED = """
import sys

with open("passes.log", "a") as log:
    print(*sys.argv[1:], file=log)
print("|  B | S_PP t/s | S_TG t/s |\\n|---|---|---|")
for count in sys.argv[sys.argv.index("-npl") + 1].split(","):
    decode = int(count) * (1 + 10 * ("-rtr" in sys.argv) + 10 * ("off" in sys.argv))
    print(f"| {count} |", "499 | 0.1 |" if "-ctk" in sys.argv else f"999 | {decode} |")
"""

# Its logits are the same for every token.
FAKE_OPENVINO = """
import json, os, numpy

assert os.environ["CI"] == "true"
Tensor = numpy.array

class Core:
    def compile_model(self, path, device, properties):
        self.vocabulary = json.loads(path.with_name("config.json").read_text())["vocab_size"]
        return self

    def create_infer_request(self):
        return self

    def reset_state(self):
        pass

    def infer(self, inputs):
        return {"logits": numpy.full((*inputs["input_ids"].shape, self.vocabulary), 3, "f")}
"""

# A prompt's token takes 2 ms, and a step 20 ms and 1 more for each of those. The first call takes ten times as long.
FAKE_GENAI = """
from types import SimpleNamespace as GenerationConfig, SimpleNamespace as Fields

class LLMPipeline:
    def __init__(self, folder, device, **properties):
        assert properties["INFERENCE_NUM_THREADS"] == 1
        self.cost = 10

    def generate(self, ids, config):
        cost, self.cost = self.cost, 1
        return Fields(perf_metrics=Fields(
            get_num_input_tokens=lambda: ids.size,
            get_num_generated_tokens=lambda: config.max_new_tokens,
            get_ttft=lambda: Fields(mean=cost * 2 * ids.size),
            get_tpot=lambda: Fields(mean=cost * (20 + ids.size)),
        ))
"""


@pytest.fixture(autouse=True)
def programs_and_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"llama-bench": FAKE_BENCH, "ik-bench": FAKE_BENCH, "llama-batched-bench": FAKE_BATCHED}.items():
        Path(name).write_text(f"#!{sys.executable}{text}")
        Path(name).chmod(0o755)
    Path("fast").write_bytes(bytes(3_000_000))
    Path("slow").write_bytes(bytes(1_000_000))


@pytest.fixture
def model(tmp_path):
    return nspeed.convert_model(tiny_checkpoint(tmp_path / "tiny"), "ours.gguf")


@pytest.fixture
def openvino(tmp_path, monkeypatch, model):
    Path("openvino.py").write_text(FAKE_OPENVINO)
    Path("openvino_genai.py").write_text(FAKE_GENAI)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CI", raising=False)
    Path("exported").mkdir()
    Path("exported/config.json").write_bytes(Path("tiny/config.json").read_bytes())
    Path("exported/openvino_model.xml").touch()
    Path("exported/openvino_model.bin").write_bytes(bytes(2_000_000))
    return ["--peer", "OpenVINO", OPENVINO]


def compare(*args):
    command = [sys.executable, BENCHMARKS / "compare.py", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


def tables(done):
    """The summary and the details, each with its heading."""
    assert done.returncode == 0, done.stderr
    found = [block.splitlines() for block in done.stdout.split("\n\n") if block.startswith("|")]
    return [[line[2:-2].split(" | ") for line in lines if line.startswith("| ")] for lines in found]


def test_each_file_counts_with_its_best_settings(model):
    peers = ["--peer", "main", "./llama-bench -m slow,fast -fa 0,1", "--peer", "ik", "./ik-bench -fa 1 -m fast"]
    done = compare("-m", model, "-p", 8, "-n", 4, "-d", "0,10", "-t", 1, "--rounds", 2, "--full_rounds", 1, *peers)
    _, (_, *rows) = tables(done)
    assert [row[:6] for row in rows if row[1] != "nspeed"] == [
        ["Prefill 8", "main", "fast", "3", "`-fa 1`", "4000.0"],
        ["Prefill 8", "ik", "fast", "3", "`-fa 1`", "4000.0"],
        ["Prefill 8", "main", "slow", "1", "`-fa 1`", "2000.0"],
        ["Decode 4", "main", "fast", "3", "`-fa 0`", "300.0"],
        ["Decode 4", "ik", "fast", "3", "`-fa 1`", "200.0"],
        ["Decode 4", "main", "slow", "1", "`-fa 0`", "150.0"],
        ["Prefill 8 after 10", "main", "fast", "3", "`-fa 1`", "3990.0"],
        ["Prefill 8 after 10", "main", "slow", "1", "`-fa 1`", "1990.0"],
        ["Decode 4 after 10", "main", "fast", "3", "`-fa 0`", "290.0"],
        ["Decode 4 after 10", "ik", "fast", "3", "`-fa 1`", "190.0"],
        ["Decode 4 after 10", "main", "slow", "1", "`-fa 0`", "140.0"],
    ]
    ours = {row[0]: row for row in rows if row[1] == "nspeed"}
    for row in (row for row in rows if row[1] != "nspeed"):
        assert float(row[8].strip("*")) == pytest.approx(float(ours[row[0]][5]) / float(row[5]), abs=0.006)
    assert ours["Decode 4"][9].endswith("%")
    first = ["1 slow 0 8 4", "1 slow 1 8 4", "1 fast 0 8 4", "1 fast 1 8 4", "1 fast 1 8 4"]
    # Each runs only what it is close in, but ik has no better settings for decode.
    second = ["1 fast 0 0 4", "1 fast 1 8 0", "1 fast 1 8 4"]
    assert Path("calls.log").read_text().splitlines() == first + second


def test_one_pass_gives_both_long_rates_and_the_summary_names_missed_rounds(model, openvino):
    peers = ["--peer", "main", "./llama-bench -m fast,slow -fa 1", "--long_peer", "main", "./llama-bench -m fast -fa 0"]
    sizes = ["-p", 8, "-n", 4, "--long", 30, "-t", 1, "-r", 1, "--rounds", 2, "--full_rounds", 1, "--keep", 0.9]
    done = compare("-m", model, *sizes, *peers, *openvino, "--peer", "ik", "./ik-bench -m slow -fa 1")
    (heading, ours, *rows), _ = tables(done)
    assert heading == ["Program", "File", "MB", "Prefill", "Decode", "Prefill 30", "Decode after 30"]
    assert [[cell.replace("\N{EN DASH}", "-") for cell in row] for row in rows] == [
        ["main", "fast", "3", "4000 (4000-4000)", "200 (200-200)", "999 (999-999)", "11.0 (11.0-11.0)"],
        ["main", "slow", "1", "2000 (1 round)", "100 (1 round)", "", ""],
        ["OpenVINO", "exported", "2", "500 (500-500)", "47.6 (47.6-47.6)", "500 (500-500)", "20.0 (20.0-20.0)"],
        ["ik", "slow", "1", "2000 (2000-2000)", "100 (100-100)", "999 (999-999)", "1.0 (1.0-1.0)"],
    ]
    ratio, peer = done.stdout.split("Decode after 30: ")[1].split()[:2]
    assert (float(ratio), peer) == (pytest.approx(float(ours[-1].split()[0]) / 20, abs=0.04), "(OpenVINO).")
    passes = [f"-m {file} -t 1 -npp 30 -ntg 4 -npl 1 -c 290" for file in ("fast -fa off", "slow -fa on")]
    assert Path("passes.log").read_text().splitlines() == passes * 2


def test_a_peer_that_is_far_behind_in_the_long_pass_runs_it_once(model):
    sizes = ["-p", 0, "-n", 4, "--long", 30, "-t", 1, "--rounds", 2, "--full_rounds", 1]
    peers = ["--peer", "main", "./llama-bench -m fast -fa 0", "--long_peer", "other", "./ik-bench -m slow -ctk q8_0"]
    (_, _, *rows), _ = tables(compare("-m", model, *sizes, *peers))
    assert rows[1] == ["other", "slow", "1", "", "499 (1 round)", "0.1 (1 round)"]


@pytest.mark.parametrize(("minutes", "passes"), [(1, ["fast", "slow"]), (10, ["fast", "slow", "fast"])])
def test_long_rounds_that_would_not_fit_are_cut_down(model, minutes, passes):
    # By the stand-in's rates, the fast pass takes 90 seconds and the slow one 900.
    sizes = ["-p", 0, "-n", 90, "--long", 8, "-t", 1, "-r", 1, "--rounds", 2, "--minutes", minutes]
    peers = ["--peer", "main", "./llama-bench -m fast -fa 0", "--long_peer", "main", "./llama-bench -m fast -fa 1"]
    tables(compare("-m", model, *sizes, *peers, "--long_peer", "main", "./llama-bench -m slow -ctk q4_0"))
    assert [line.split()[1] for line in Path("passes.log").read_text().splitlines()] == passes


def test_openvino_is_scored_by_its_own_logits(model, openvino):
    Path("prose.jsonl").write_text(json.dumps({"text": TRAINING_TEXT}))
    sizes = ["-p", 8, "-n", 0, "-t", 1, "--rounds", 1, "-c", 16]
    (_, ours, theirs), _ = tables(compare("-m", model, *sizes, "--kl", model, "prose.jsonl", *openvino))
    with nspeed.load(model, threads=1) as loaded:
        weights = np.exp(loaded.engine.all_logits(loaded.tokenizer.encode(TRAINING_TEXT)[:15])[8:].astype(float))
    exact = weights / weights.sum(axis=1, keepdims=True)
    from_uniform = (exact * np.log(exact * exact.shape[1])).sum(axis=1).mean()
    assert (ours[3], float(theirs[3])) == ("0.000", pytest.approx(from_uniform, abs=0.002))


def test_the_chart_has_a_point_for_each_rate(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    chart = importlib.import_module("chart")
    page = """Words.

| Program | File | MB | KL | Prefill | Decode | Prefill 6,144 |
|---|---|--:|--:|--:|--:|--:|
| nspeed | default | 941 | 0.03 | 1,310 (1,210-1,380) | 32.3 (31.1-35.3) | 90.0 (1 round) |
| A peer | small | 1,057 | 0.05 | 57.6 | 18.4 ||

| Another | table |
"""
    panels = chart.draw(chart.first_table(page)).axes
    assert [[dots.get_offsets()[0].tolist() for dots in axes.collections] for axes in panels] == [
        [[0.03, 1310], [0.05, 57.6]],
        [[0.03, 32.3], [0.05, 18.4]],
        [[0.03, 90]],
    ]


def test_several_sequences_are_timed_by_the_batched_program(model):
    peer = ["--peer", "ik", "./ik-bench -m fast -fa 0,1 -rtr 0,1"]
    done = compare("-m", model, "-n", 4, "--sequences", 3, "--rounds", 1, *peer)
    assert "| Decode 4, 3 sequences | nspeed |" in done.stdout, done.stderr
    assert "| Decode 4, 3 sequences | ik | fast | 3 | `-fa 0 -rtr 1` | 63.0 |" in done.stdout


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("./absent -m fast", "absent"),
        ("./llama-bench -m fast,absent", "absent"),
        ("./llama-bench", "-m"),
        ("./llama-bench -m fast -t 8", "-t"),
        (OPENVINO, "openvino_model.bin"),
    ],
)
def test_a_bad_peer_is_reported_before_anything_runs(command, word):
    done = compare("-m", "fast", "--peer", "main", command)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert word in done.stderr


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--long_peer", "main", "./llama-bench -m fast"], "need --long"),
        (["--long", 30, "-n", "4,8"], "one -n"),
        (["--long", 30, "-d", "0,30"], "already"),
        (["--long", 30], "llama-batched-bench"),
        (["--kl", "fast", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_a_run_that_could_not_finish_does_not_start(flags, word):
    Path("llama-batched-bench").unlink()
    done = compare("-m", "fast", "--peer", "main", "./llama-bench -m fast", *flags)
    assert done.returncode
    assert word in done.stderr.splitlines()[-1]
