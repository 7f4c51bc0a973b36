import itertools
import json
import shutil
from pathlib import Path

import matplotlib.image
import pytest

import nspeed
from nspeed.runtime.cache.cache_type import CACHE_TYPES
from nspeed.tools.perplexity_plot import draw
from support.commands import assert_refused, ns_json, ns_ok
from support.models.checkpoints import TRAINING_TEXT

QUICK = ["--dataset", "text.txt", "-t", 1]


@pytest.fixture(autouse=True)
def text_file(empty_current_folder):
    Path("text.txt").write_text(TRAINING_TEXT * 3)


def test_json_has_a_result_for_every_combination(f32_file, int4_file):
    report = ns_json("perplexity", "-m", f32_file, int4_file, "--ctx_size", 16, 32, "--ctx-size=8,16", *QUICK)
    found = [(row["model"], row["ctx_size"]) for row in report["results"]]
    assert found == list(itertools.product([str(f32_file), str(int4_file)], [16, 32, 8]))
    (alone,) = nspeed.perplexity(int4_file, "text.txt", ctx_size=8, threads=1)
    expected = {"tokens": alone.tokens, "perplexity": alone.perplexity, "stderr": alone.stderr, "kl": None}
    assert expected.items() <= report["results"][-1].items()


def test_a_text_in_a_named_encoding_scores_as_in_utf_8(f32_file):
    for encoding in ("utf-8", "cp1251"):
        Path(f"{encoding}.txt").write_text("Привет, мир. " * 4, encoding=encoding)
    args = ["perplexity", "-m", f32_file, "-c", 16, "-t", 1, "--dataset"]
    assert ns_json(*args, "cp1251.txt", "--encoding", "cp1251")["results"] == ns_json(*args, "utf-8.txt")["results"]


def test_a_coarser_cache_moves_further_from_the_reference(f32_file):
    flags = ["--reference", f32_file, "-c", 64, "--memory-dtype", *CACHE_TYPES, "auto,BFloat16"]
    rows = ns_json("perplexity", "-m", f32_file, *flags, *QUICK)["results"]
    assert tuple(row["memory_dtype"] for row in rows) == CACHE_TYPES
    kl = {row["memory_dtype"]: row["kl"] for row in rows}
    assert 0 == kl["f32"] < kl["f16"] < kl["bf16"] < kl["fp8_e5m2"]
    assert kl["f16"] < kl["int8"] < kl["fp8_e5m2"]


def test_neural_speeds_flags_are_accepted(int4_file):
    old = ["--quantized_weight_path", int4_file, "--dataset_name", "text.txt", "--n_threads", 1, "--model_name", "a/b"]
    assert ns_json("perplexity", *old, "-c", 16) == ns_json("perplexity", "-m", int4_file, "-c", 16, *QUICK)


def test_the_table_shows_the_distance_from_a_reference(checkpoint, int4_file):
    args = ["perplexity", "-m", int4_file, "--reference", checkpoint, "-c", 16, *QUICK]
    (row,) = ns_json(*args)["results"]
    cells = ns_ok(*args).stdout.splitlines()[-1].split()
    assert cells[:5] == [str(int4_file), row["memory_dtype"], "16", str(row["tokens"]), f"{row['perplexity']:.4f}"]
    assert cells[-2:] == [f"{row['kl']:#.4g}", f"{row['top1_agreement']:.2%}"]


def test_out_gets_the_data_and_a_plot_with_names_as_typed(f32_file, int4_file):
    name = r"$\broken{$ [red].gguf"
    shutil.copy(int4_file, name)
    report = ns_json("perplexity", "-m", name, f32_file, "--reference", f32_file, "-c", "8,16", "--out", "a/b", *QUICK)
    assert json.loads(Path("a/b/ppl_data.json").read_text()) == report
    assert matplotlib.image.imread("a/b/ppl.png").std() > 0
    perplexity, kl, _ = draw(report).axes
    assert [label.get_text() for label in perplexity.get_yticklabels()] == [name, f32_file.name]
    assert list(kl.containers[1][0].get_xdata()) == [row["kl"] for row in report["results"] if row["ctx_size"] == 16]


def test_one_token_has_no_standard_error(f32_file):
    (row,) = ns_json("perplexity", "-m", f32_file, "-c", 2, "--chunks", 1, "--out", ".", *QUICK)["results"]
    assert (row["tokens"], row["stderr"]) == (1, None)


def test_a_text_with_fewer_windows_than_asked_gets_a_warning(f32_file):
    assert "of the 99 windows" in ns_ok("perplexity", "-m", f32_file, "-c", 64, "--chunks", 99, *QUICK).stderr


@pytest.mark.parametrize(
    ("flags", "exit_code", "word"),
    [
        (["-c", "8,x"], 2, "'x'"),
        (["-c", 1], 2, "ctx_size"),
        (["-c", 2, "--score", "second_half"], 2, "ctx_size"),
        (["--chunks", 0], 2, "--chunks"),
        (["--memory_dtype", "int3"], 2, "int3"),
        (["--split", "test"], 2, "hub data set"),
        (["-c", 513], 1, "context is 512"),
        (["-c", 512], 1, "too short"),
        (["-m", "absent.gguf"], 1, "absent.gguf"),
        (["--dataset", "absent.txt"], 1, "absent.txt"),
        (["--out", "text.txt/plots"], 1, "not a folder"),
    ],
)
def test_bad_requests_write_nothing(f32_file, flags, exit_code, word):
    assert_refused(["perplexity", "-m", f32_file, "--out", "plots", *QUICK, *flags], exit_code, word)


def test_a_model_is_required():
    assert_refused(["perplexity", *QUICK], 2, "-m")
