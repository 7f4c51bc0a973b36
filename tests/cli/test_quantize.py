import os
import re
import shutil
from pathlib import Path

import gguf
import pytest

import nspeed
from nspeed.formats.model_file import ModelFile
from support.commands import assert_refused, ns_ok


def test_with_no_model_it_takes_the_newest_unquantized_file(f32_file, int4_file):
    for time, (name, source) in enumerate([("z.gguf", f32_file), ("b-f32.gguf", f32_file), ("c.gguf", int4_file)]):
        os.utime(shutil.copy(source, name), (time, time))
    Path("damaged.gguf").write_text("no model")
    result = ns_ok("quantize")
    assert "Using b-f32.gguf" in result.stderr
    assert "Skipping damaged.gguf" in result.stderr
    assert Path("b-int4-g128.gguf").read_bytes() == int4_file.read_bytes()


def test_it_ends_with_both_sizes_and_the_bits_per_weight(f32_file):
    summary = ns_ok("quantize", f32_file, "--out_file", "a.gguf").stdout
    before, after, bits = map(float, re.search(r"([\d.]+) kB -> ([\d.]+) kB, ([\d.]+) bits", summary).groups())
    assert before == pytest.approx(f32_file.stat().st_size / 1e3, abs=0.06)
    assert after == pytest.approx(Path("a.gguf").stat().st_size / 1e3, abs=0.06)
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader("a.gguf").tensors)
    count = sum(tensor.n_elements for tensor in gguf.GGUFReader(f32_file).tensors)
    assert bits == pytest.approx(8 * stored / count, abs=0.006)


def test_both_spellings_and_any_case_give_the_same_file(f32_file):
    flags = "--weight_dtype int8 --group_size 32 --alg asym --scale_dtype fp32 --compute_dtype int8 --out_file a.gguf"
    ns_ok("quantize", "--model_file", f32_file, *flags.split())
    flags = "--weight-dtype INT8 --group-size 32 --alg asym --scale-dtype float32 --lowp_mode INT8 --out-file b.gguf"
    ns_ok("quantize", "--model-file", f32_file, "--nthread", 1, *flags.split())
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()
    with ModelFile("a.gguf") as file:
        assert file.weights["blk.0.ffn_up.weight"].format.label.startswith("int8 g32 asym")


def test_group_minus_one_is_per_channel(f32_file):
    ns_ok("quantize", f32_file, "--group_size", -1, "--out_file", "a.gguf")
    assert Path("a.gguf").read_bytes() == nspeed.quantize_model(f32_file, "b.gguf", group_size=-1).read_bytes()


def test_a_checkpoint_is_quantized_with_no_f32_copy(checkpoint, int4_file, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", "cache")
    ns_ok("quantize", checkpoint)
    assert list(Path().iterdir()) == [Path("tiny-1.5M-int4-g128.gguf")]
    direct, through_f32 = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
        for path in ("tiny-1.5M-int4-g128.gguf", int4_file)
    )
    assert direct == through_f32


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--weight_dtype", "int44"),
        ("--group_size", "7"),
        ("--group_size", "many"),
        ("--alg", "other"),
        ("--scale_dtype", "fp64"),
        ("--lowp-mode", "int1"),
        ("--nthread", "0"),
    ],
)
def test_a_bad_flag_is_reported_before_any_file_is_read(flag, value):
    assert_refused(["quantize", flag, value], 2, value)
    assert_refused(["quantize", "absent.gguf", flag, value], 2, value)


def test_bad_inputs_keep_the_existing_output(f32_file, int4_file):
    assert_refused(["quantize"], 1, "ns-convert")
    Path("kept.gguf").write_text("precious")
    Path("cut.gguf").write_bytes(f32_file.read_bytes()[:-1000])
    for model, word in [(int4_file, "already quantized"), ("cut.gguf", "cut"), ("absent.gguf", "does not exist")]:
        assert_refused(["quantize", model, "--out_file", "kept.gguf"], 1, word)
    assert_refused(["quantize", "kept.gguf", "--model_file", f32_file], 2, "once")


@pytest.mark.parametrize("output", ["a.gguf", "./a.gguf", "soft.gguf", "hard.gguf"])
def test_the_input_is_never_the_output(f32_file, output):
    shutil.copy(f32_file, "a.gguf")
    Path("soft.gguf").symlink_to("a.gguf")
    Path("hard.gguf").hardlink_to("a.gguf")
    assert_refused(["quantize", "a.gguf", "--out_file", output], 1, "overwrite")
