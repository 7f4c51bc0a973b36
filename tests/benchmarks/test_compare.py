"""benchmarks/compare.py, against stand-ins that take the flags of the two llama-bench programs."""

import subprocess
import sys
from pathlib import Path

import pytest

import nspeed
from support.models.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.slow

COMPARE = Path(__file__).parents[2] / "benchmarks" / "compare.py"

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
    print(args.t, args.m, args.fa, file=log)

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

FAKE_BATCHED_BENCH = """
import sys

print("|  B | S_PP t/s | S_TG t/s |\\n|---|---|---|")
for count in sys.argv[sys.argv.index("-npl") + 1].split(","):
    print(f"| {count} | 999 | {int(count) * (1 + 10 * ('-rtr' in sys.argv) + 10 * ('off' in sys.argv))} |")
"""


@pytest.fixture(autouse=True)
def programs_and_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("llama-bench", "ik-bench"):
        Path(name).write_text(f"#!{sys.executable}{FAKE_BENCH}")
        Path(name).chmod(0o755)
    Path("fast").write_bytes(bytes(3_000_000))
    Path("slow").write_bytes(bytes(1_000_000))


def compare(*args):
    return subprocess.run([sys.executable, COMPARE, *map(str, args)], capture_output=True, text=True)


def test_each_file_counts_with_its_best_settings(tmp_path):
    model = nspeed.convert_model(tiny_checkpoint(tmp_path / "tiny"))
    peers = ["--peer", "main", "./llama-bench -m slow,fast -fa 0,1", "--peer", "ik", "./ik-bench -fa 1 -m fast"]
    done = compare("-m", model, "-p", 8, "-n", 4, "-d", "0,10", "-t", 1, "--rounds", 2, "--full_rounds", 1, *peers)
    assert done.returncode == 0, done.stderr
    rows = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][1:]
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
        assert float(row[7].strip("*")) == pytest.approx(float(ours[row[0]][5]) / float(row[5]), abs=0.006)
    assert ours["Decode 4"][8].endswith("%")
    contenders = ["1 fast 0", "1 fast 1", "1 fast 1"]
    assert Path("calls.log").read_text().splitlines() == ["1 slow 0", "1 slow 1", *contenders, *contenders]


def test_several_sequences_are_timed_by_the_batched_program(tmp_path):
    Path("llama-batched-bench").write_text(f"#!{sys.executable}{FAKE_BATCHED_BENCH}")
    Path("llama-batched-bench").chmod(0o755)
    model = nspeed.convert_model(tiny_checkpoint(tmp_path / "tiny"))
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
    ],
)
def test_a_bad_peer_is_reported_before_anything_runs(command, word):
    done = compare("-m", "fast", "--peer", "main", command)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert word in done.stderr
